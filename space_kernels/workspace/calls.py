"""The calls that the guest makes on the host's folders, and their replies.

A call is `[header, path, data, generation]`. It names its file by the guest's absolute path, and
only locks need an earlier call. `generation` is that of the server which granted the guest's
locks, or empty if it has none. A reply is `[OK, *results]`, or one part that starts with an errno.

Version 1 of the agent sends no generation. Its paths are relative: the workspace itself is `b""`,
and a file in it is `b"/a/b"`. That is also how one `Folder` is addressed.
"""

import errno
import os
import struct
from collections.abc import Callable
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
OPEN = 4  # mode: R_OK and W_OK; only checks, and truncates on RESIZE -> entry
READ = 5  # offset, size -> data
WRITE = 6  # offset, data -> entry, with DESCRIBE
CHANGE = 7  # flags choose among mode, size, and data: TIMES -> entry
SYNC = 8
READLINK = 9  # -> target
# offset, mode: the last CURSOR; size: bytes so far; data: names to omit -> records, CURSOR or b""
LIST = 10
MAKE = 11  # mode, with the file type; data: a link's target -> entry
PROBE = 12  # version 1 only. mode; fails as MAKE would if the folder will not hold such an entry
UNLINK = 13
RMDIR = 14
RENAME = 15  # data: the new path
STATFS = 16  # -> `struct fuse_kstatfs`
LINK = 17  # data: the new path -> entry
OTHER_NAME = 18  # -> the path of another hard link to the file, or b""
# For locks, data names the holder, mode is as l_type, and offset and size are the range.
LOCK = 19  # -> entry, generation, and whether others can have changed the file
TEST_LOCK = 20  # -> RANGE of a lock that is in the way
RELEASE = 21  # all of the holder's locks
PING = 22
LOST = 23  # The guest has lost its lock on this file. It fails with EIO, and tells the user.
TELL = 24  # data: one of DIFFERENCES, which only the guest can see
DIFFERENCES = (b"beside", b"directory_lock", b"long_wait", b"mapped", b"owner", b"watched")
# For STAT, READ and WRITE on an open file, mode holds these bits of its inode number.
INODE_BITS = 2**32 - 1

AGAIN = 1  # The call may have taken effect already, in an earlier epoch of the link.
EXCLUSIVE = 2
APPEND = 4
RESIZE = 8
SET_MODE = 16  # With MAKE: whatever the host's umask.
SET_ATIME = 32
SET_MTIME = 64
NOW = 128  # With SET_MTIME: by the folder's clock, which also stamps writes.
DESCRIBE = 8  # for WRITE
FLOCK = 2  # for LOCK: as flock(2), not fcntl(2)
RETAKE = 4  # for LOCK: an earlier server had granted it

OK = b""
# In place of an errno: "I did not grant your locks, so I did nothing." The call's flags follow.
OTHER_GENERATION = 254
# For version 1, in place of an errno: "I do not hold such entries; keep it on your own disk."
KEEP = 255
# With 32 hex digits after it, the one dot name that version 1 may create on the host. An entry
# waits under it while it changes sides, so that the rename is atomic for those who watch.
STAGING = b".space-kernels-"

HEADER = struct.Struct("<BBIqq")  # operation, flags, mode, offset, size
# inode, size, blocks, three times in seconds and their nanoseconds, mode, links, block size.
# The padding makes uid, gid and rdev zero.
ATTR = struct.Struct("<QQQqqqIIIII12xI4x")
FACTS = struct.Struct("<I?q")  # file type, readable, version (0: too fresh to trust)
DIRENT = struct.Struct("<QQII")  # inode, offset of the next record, name length, type
TIMES = struct.Struct("<qIqI")  # atime and mtime, as seconds and nanoseconds
CURSOR = struct.Struct("<q")  # One more byte may follow, to be sent back as the mode.
RANGE = struct.Struct("<qqI")  # offset, size (0: to the end), l_type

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


class Refusal(OSError):
    """A failure that a local kernel would not have met, so its user is told the reason."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(code, os.strerror(code))
        self.reason = reason


def reply_to(call: Message, perform: Callable[[Call], Message]) -> Message:
    """A bad call gets an errno."""
    try:
        return [OK, *perform(unpack(call))]
    except OSError as error:
        code = error.errno or errno.EIO
        return [bytes([code if code <= KEEP else errno.EIO])]
    except (OverflowError, ValueError, struct.error):
        return [bytes([errno.EINVAL])]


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
