"""The part of the FUSE kernel protocol that we speak. <linux/fuse.h> defines it."""

import enum
import struct

from space_kernels.workspace.calls import MAX_DATA

ROOT = 1

LOOKUP = 1
FORGET = 2
GETATTR = 3
SETATTR = 4
READLINK = 5
SYMLINK = 6
MKNOD = 8
MKDIR = 9
UNLINK = 10
RMDIR = 11
RENAME = 12
LINK = 13
OPEN = 14
READ = 15
WRITE = 16
STATFS = 17
RELEASE = 18
FSYNC = 20
FLUSH = 25
INIT = 26
OPENDIR = 27
READDIR = 28
RELEASEDIR = 29
FSYNCDIR = 30
GETLK = 31
SETLK = 32
SETLKW = 33
ACCESS = 34
CREATE = 35
INTERRUPT = 36
IOCTL = 39
BATCH_FORGET = 42
NOTIFY_INVAL_INODE = 2

IN_HEADER = struct.Struct("<4xIQQ16x")  # opcode, unique, node
OUT_HEADER = struct.Struct("<IiQ")  # length, negated errno, unique
U32 = struct.Struct("<I")
U64 = struct.Struct("<Q")
FORGET_ONE = struct.Struct("<QQ")  # node, lookups
ENTRY_OUT = struct.Struct("<Q8xQ12xI")  # node, seconds for the name, nanoseconds for the attributes
ATTR_OUT = struct.Struct("<8xI4x")  # nanoseconds for the attributes
OPEN_OUT = struct.Struct("<QI4x")  # handle, flags
CREATE_IN = struct.Struct("<III4x")  # flags, mode, umask
MKDIR_IN = struct.Struct("<II")  # mode, umask
MKNOD_IN = struct.Struct("<I4xI4x")  # mode, umask
READ_IN = struct.Struct("<QQI")  # handle, offset, size
WRITE_IN = struct.Struct("<8xQ4xI8xI4x")  # offset, write flags, open flags
WRITE_OUT = struct.Struct("<I4x")
# valid, size, atime, mtime, their nanoseconds, mode
SETATTR_IN = struct.Struct("<I12xQ8xqq8xII4xI")
OWNER_IN = struct.Struct("<76xII")  # of a SETATTR: uid and gid, or 0 if they are not to change
LOCK_IN = struct.Struct("<QQQQI4xI")  # handle, owner, first byte, last byte, type, flags
FILE_LOCK = struct.Struct("<QQI4x")  # first byte, last byte, type
FLUSH_IN = struct.Struct("<16xQ")  # owner
INVALIDATE_OUT = struct.Struct("<Q16x")  # node

FATTR_MODE = 1 << 0
FATTR_SIZE = 1 << 3
FATTR_ATIME = 1 << 4
FATTR_MTIME = 1 << 5
FATTR_ATIME_NOW = 1 << 7
FATTR_MTIME_NOW = 1 << 8
FOPEN_DIRECT_IO = 1 << 0
FOPEN_KEEP_CACHE = 1 << 1
WRITE_CACHE = 1 << 0
LOCK_FLOCK = 1 << 0


# Left out on purpose: the writeback cache, which would ignore the host's sizes and times; and
# READDIRPLUS, which only pays where files' names are cached.
class _Feature(enum.IntFlag):
    ASYNC_READ = 1 << 0
    POSIX_LOCKS = 1 << 1
    ATOMIC_O_TRUNC = 1 << 3
    BIG_WRITES = 1 << 5
    FLOCK_LOCKS = 1 << 10
    AUTO_INVAL_DATA = 1 << 12
    ASYNC_DIO = 1 << 15
    PARALLEL_DIROPS = 1 << 18
    MAX_PAGES = 1 << 22
    HANDLE_KILLPRIV_V2 = 1 << 28


_VERSION = (7, 33)
_BACKGROUND_REQUESTS = 32
READAHEAD = 4 * MAX_DATA


def init_reply(request: bytes) -> bytes:
    (offered,) = U32.unpack_from(request, 12)
    return struct.pack(
        "<IIIIHHIIH34x",
        *(*_VERSION, READAHEAD, offered & sum(_Feature)),
        *(_BACKGROUND_REQUESTS, _BACKGROUND_REQUESTS),
        *(MAX_DATA, 1, MAX_DATA // 4096),
    )
