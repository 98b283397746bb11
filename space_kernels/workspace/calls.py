"""The calls that the guest makes on a folder, and their replies.

A call is `[header, path, data]`. It names its file by path and needs no earlier call, so any
server for the folder can answer it. The folder itself is `b""`, and a file in it is `b"/a/b"`.

A reply is `[OK, *results]`, or one part of one byte: an errno, or KEEP.
"""

import errno
import os
import struct
from typing import NamedTuple

MAX_DATA = 1 << 20
MAX_PATH = 4096
MAX_NAME = 255
# A file up to this size travels with its LOOKUP, which saves the round trip of reading it.
MAX_INLINE = 32 << 10

# An "entry" is two results: a `struct fuse_attr`, and FACTS.
LOOKUP = 1  # -> entry, and the content of a small file
STAT = 2  # -> entry
ACCESS = 3  # mode: as for access(2)
OPEN = 4  # mode: R_OK and W_OK; only checks, and truncates on RESIZE
READ = 5  # offset, size -> data
WRITE = 6  # offset, data
CHANGE = 7  # flags choose among mode, size, and data: TIMES -> entry
SYNC = 8
READLINK = 9  # -> target
LIST = 10  # offset: cursor; size: bytes so far; data: names to omit -> records, CURSOR or b""
MAKE = 11  # mode, with the file type; data: a link's target -> entry
PROBE = 12  # mode; fails as MAKE would if the folder will not hold such an entry
UNLINK = 13
RMDIR = 14
RENAME = 15  # data: the new path
STATFS = 16  # -> `struct fuse_kstatfs`

AGAIN = 1  # The call may have taken effect already, in an earlier epoch of the link.
EXCLUSIVE = 2
APPEND = 4
RESIZE = 8
SET_MODE = 16
SET_ATIME = 32
SET_MTIME = 64
NOW = 128  # With SET_MTIME: by the folder's clock, which also stamps writes.

OK = b""
# In place of an errno: "I do not hold such entries; keep it on your own disk."
KEEP = 255
# With 32 hex digits after it, the one dot name that a guest may create on the host. An entry
# waits under it while it changes sides, so that the rename is atomic for those who watch.
STAGING = b".space-kernels-"

HEADER = struct.Struct("<BBIqq")  # operation, flags, mode, offset, size
# inode, size, blocks, three times in seconds and their nanoseconds, mode, links, block size.
# The padding makes uid, gid and rdev zero.
ATTR = struct.Struct("<QQQqqqIIIII12xI4x")
FACTS = struct.Struct("<I?q")  # file type, readable, version (0: too fresh to trust)
DIRENT = struct.Struct("<QQII")  # inode, offset of the next record, name length, type
TIMES = struct.Struct("<qIqI")  # atime and mtime, as seconds and nanoseconds
CURSOR = struct.Struct("<q")

Message = list[bytes]


class Call(NamedTuple):
    operation: int
    flags: int
    mode: int
    offset: int
    size: int
    path: bytes
    data: bytes


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def pack(
    operation: int,
    path: bytes,
    data: bytes = b"",
    flags: int = 0,
    mode: int = 0,
    offset: int = 0,
    size: int = 0,
) -> Message:
    return [HEADER.pack(operation, flags, mode, offset, size), path, data]


def repeated(call: Message) -> Message:
    header = bytearray(call[0])
    header[1] |= AGAIN
    return [bytes(header), *call[1:]]


def unpack(message: Message) -> Call:
    if len(message) != 3 or len(message[0]) != HEADER.size or len(message[2]) > MAX_DATA:
        raise failure(errno.EINVAL)
    operation, flags, mode, offset, size = HEADER.unpack(message[0])
    if offset < 0 or size < 0:
        raise failure(errno.EINVAL)
    return Call(operation, flags, mode, offset, size, bytes(message[1]), message[2])


def split(path: bytes) -> list[bytes]:
    """Returns the names in a path, none of which can lead anywhere but down."""
    if len(path) > MAX_PATH:
        raise failure(errno.ENAMETOOLONG)
    start, *names = path.split(b"/")
    if start or b"\0" in path or b"" in names or b"." in names or b".." in names:
        raise failure(errno.EINVAL)
    if names and max(map(len, names)) > MAX_NAME:
        raise failure(errno.ENAMETOOLONG)
    return names
