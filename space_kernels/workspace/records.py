"""Packs what the guest's kernel wants to know in FUSE's own layout, so the guest only copies it."""

import ctypes
import os
import stat
import struct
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


def space(usage: os.statvfs_result) -> bytes:
    return _STATFS.pack(
        *(usage.f_blocks, usage.f_bfree, usage.f_bavail, usage.f_files, usage.f_ffree),
        *(usage.f_bsize, usage.f_namemax, usage.f_frsize),
    )


def listing(
    fd: int, cursor: int, position: int, inode_mark: int, wanted: Callable[[bytes, int], bool]
) -> Message:
    """Returns one page of a directory, and the next page's cursor unless this is the last.

    Each record's offset is the byte position of the next in the whole listing, so the guest
    answers READDIR with a slice.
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
            if wanted(name, mode):
                padded = name + bytes(-len(name) % 8)
                end = position + len(records) + DIRENT.size + len(padded)
                records += DIRENT.pack(inode ^ inode_mark, end, len(name), mode >> 12) + padded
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
