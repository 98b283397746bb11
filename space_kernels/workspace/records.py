"""Packs what the guest's kernel wants to know in FUSE's own layout, so the guest only copies it."""

import ctypes
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator

from space_kernels.workspace.calls import ATTR, CURSOR, DIRENT, FACTS, Message, failure

# Programs size their buffers by it, so a large one means few round trips.
_BLOCK_SIZE = 128 << 10
# Within one tick of a file system's clock, a file can change without a new ctime.
_SETTLED_NS = 3 * 10**9
_PAGE = 256 << 10
_LINUX_DIRENT = struct.Struct("=QqHB")
_STATFS = struct.Struct("<QQQQQIII28x")

_getdents = ctypes.CDLL(None, use_errno=True).getdents64
_getdents.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
_getdents.restype = ctypes.c_ssize_t


def entry(status: os.stat_result, *, readable: bool, inode_mark: int, now_ns: int) -> Message:
    atime, atime_ns = divmod(status.st_atime_ns, 10**9)
    mtime, mtime_ns = divmod(status.st_mtime_ns, 10**9)
    ctime, ctime_ns = divmod(status.st_ctime_ns, 10**9)
    attr = ATTR.pack(
        *(status.st_ino ^ inode_mark, status.st_size, status.st_blocks),
        *(atime, mtime, ctime, atime_ns, mtime_ns, ctime_ns),
        *(status.st_mode, status.st_nlink, _BLOCK_SIZE),
    )
    settled = now_ns - status.st_ctime_ns > _SETTLED_NS
    version = hash((status.st_ino, status.st_ctime_ns, status.st_size)) if settled else 0
    return [attr, FACTS.pack(stat.S_IFMT(status.st_mode), readable, version)]


NO_SPACE = _STATFS.pack(*[0] * 5, 4096, 255, 4096)


def space(usage: os.statvfs_result) -> bytes:
    return _STATFS.pack(
        *(usage.f_blocks, usage.f_bfree, usage.f_bavail, usage.f_files, usage.f_ffree),
        *(usage.f_bsize, usage.f_namemax, usage.f_frsize),
    )


def record(position: int, inode: int, name: bytes, mode: int) -> bytes:
    """Its offset is the byte position of the next, so the guest answers READDIR with a slice."""
    padded = name + bytes(-len(name) % 8)
    return DIRENT.pack(inode, position + DIRENT.size + len(padded), len(name), mode >> 12) + padded


def retyped(described: Message, mode: int, size: int) -> Message:
    """An entry for something that a plain file stands in for."""
    fields = list(ATTR.unpack(described[0]))
    fields[1], fields[9] = size, mode
    return [ATTR.pack(*fields), FACTS.pack(stat.S_IFMT(mode), True, 0)]


def empty_directory(path: bytes) -> Message:
    """An entry for a directory that is on no disk."""
    attr = ATTR.pack(1 << 61 | zlib.crc32(path), *[0] * 8, stat.S_IFDIR | 0o555, 2, _BLOCK_SIZE)
    return [attr, FACTS.pack(stat.S_IFDIR, True, 0)]


def listing(
    fd: int,
    cursor: int,
    position: int,
    inode_mark: int,
    shown: Callable[[bytes, int], tuple[bytes, int] | None],
) -> Message:
    """Returns one page of a directory, and the next page's cursor unless this is the last.

    `shown` gives the name and type under which an entry appears, if it does.
    """
    os.lseek(fd, cursor, os.SEEK_SET)
    records = bytearray()
    scanned = 0
    while scanned < _PAGE:
        batch = _read_batch(fd)
        if not batch:
            return [bytes(records), b""]
        scanned += len(batch)
        for inode, following, mode, name in _parse(batch):
            cursor = following
            if appears := shown(name, mode):
                records += record(position + len(records), inode ^ inode_mark, *appears)
    return [bytes(records), CURSOR.pack(cursor)]


def _read_batch(fd: int) -> bytes:
    # os.scandir cannot resume from a cursor, and starting over for each page is quadratic.
    buffer = ctypes.create_string_buffer(64 << 10)
    size = _getdents(fd, buffer, len(buffer))
    if size < 0:
        raise failure(ctypes.get_errno())
    return ctypes.string_at(buffer, size)


def _parse(batch: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    at = 0
    while at < len(batch):
        inode, following, length, kind = _LINUX_DIRENT.unpack_from(batch, at)
        start = at + _LINUX_DIRENT.size
        yield inode, following, kind << 12, batch[start : batch.index(0, start)]
        at += length
