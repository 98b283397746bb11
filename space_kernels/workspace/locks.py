"""Holds a guest's locks as real ones, on one descriptor for each holder in the guest."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from space_kernels.workspace import calls
from space_kernels.workspace.calls import RANGE, Call, Message, Refusal
from space_kernels.workspace.folder import Folder
from space_kernels.workspace.ranges import Range, assigned

MOST_HOLDERS = 256
MOST_RANGES = 4096  # of all holders: each costs the host's Linux memory, and time at every lock
# SQLite's and LMDB's. Their users share them as memory, which two machines cannot.
SHARED_MEMORY = (b"-shm", b"/lock.mdb", b".mdb-lock", b".lmdb-lock")
_RETAKE_SECONDS, _RETAKE_PAUSE = 2.0, 0.02  # the server that granted it may still be closing
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_FLOCK_KINDS = {
    fcntl.F_RDLCK: fcntl.LOCK_SH,
    fcntl.F_WRLCK: fcntl.LOCK_EX,
    fcntl.F_UNLCK: fcntl.LOCK_UN,
}


@dataclass(eq=False)
class _Reserved:
    """A file that is locked whole against all others. The guest's own locks go on a stand-in."""

    file: int
    stand_in: int


@dataclass
class _Holder:
    fd: int
    reserved: _Reserved | None = None
    ranges: list[Range] = field(default_factory=list)


def _fcntl(fd: int, command: int, kind: int, offset: int = 0, size: int = 0) -> bytes:
    return fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, offset, size, 0))


class Locks:
    def __init__(self) -> None:
        self.generation = os.urandom(8)
        self._holders: dict[bytes, _Holder] = {}

    def lock(self, folder: Folder, call: Call) -> Message:
        deadline = time.monotonic() + (_RETAKE_SECONDS if call.flags & calls.RETAKE else 0)
        while True:
            try:
                return self._as_holder(folder, call, self._lock)
            except OSError as error:
                if error.errno != errno.EAGAIN or time.monotonic() >= deadline:
                    raise
            time.sleep(_RETAKE_PAUSE)

    def test(self, folder: Folder, call: Call) -> Message:
        return self._as_holder(folder, call, self._test)

    def release(self, name: bytes) -> None:
        if holder := self._holders.pop(name, None):
            self._close(holder)

    def close(self) -> None:
        for name in list(self._holders):
            self.release(name)

    def _as_holder(
        self, folder: Folder, call: Call, work: Callable[[Folder, Call, _Holder], Message]
    ) -> Message:
        name = bytes(call.data)
        if call.mode not in _FLOCK_KINDS or len(name) > 16:
            raise calls.failure(errno.EINVAL)
        holder = self._holders.get(name) or self._new_holder(folder, call)
        try:
            return work(folder, call, holder)
        finally:
            if name not in self._holders:
                self._close(holder)

    def _lock(self, folder: Folder, call: Call, holder: _Holder) -> Message:
        if call.flags & calls.FLOCK:
            fcntl.flock(holder.fd, _FLOCK_KINDS[call.mode] | fcntl.LOCK_NB)
        else:
            ranges = assigned(holder.ranges, Range.sized(call.offset, call.size, call.mode))
            others = sum(len(each.ranges) for each in self._holders.values() if each is not holder)
            if others + len(ranges) > MOST_RANGES:
                raise Refusal(errno.ENOLCK, "too_many_locks")
            _fcntl(holder.fd, fcntl.F_OFD_SETLK, call.mode, call.offset, call.size)
            holder.ranges = ranges
        reserved = holder.reserved
        was_open_to_others = not (reserved and self._is_held(reserved))
        self._holders[bytes(call.data)] = holder
        entry = folder.describe(reserved.file if reserved else holder.fd)
        return [*entry, self.generation, bytes([was_open_to_others])]

    def _test(self, folder: Folder, call: Call, holder: _Holder) -> Message:
        found = _fcntl(holder.fd, fcntl.F_OFD_GETLK, call.mode, call.offset, call.size)
        kind, _, offset, size, _ = _FLOCK.unpack(found)
        return [RANGE.pack(offset, size, kind)]

    def _new_holder(self, folder: Folder, call: Call) -> _Holder:
        if len(self._holders) >= MOST_HOLDERS:
            raise Refusal(errno.ENOLCK, "too_many_locks")
        fd = folder.open_to_lock(call.path)
        if call.flags & calls.FLOCK or not call.path.endswith(SHARED_MEMORY):
            return _Holder(fd)
        try:
            reserved = self._reserve(fd)
        finally:
            os.close(fd)
        return _Holder(os.open(f"/proc/self/fd/{reserved.stand_in}", os.O_RDWR), reserved)

    def _reserve(self, fd: int) -> _Reserved:
        for holder in self._holders.values():
            if holder.reserved and os.path.sameopenfile(holder.reserved.file, fd):
                return holder.reserved
        try:
            _fcntl(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK)
        except BlockingIOError:
            raise Refusal(errno.EAGAIN, "shared_memory") from None
        except OSError as error:
            if error.errno == errno.EBADF:
                raise Refusal(errno.ENOLCK, "read_only") from None
            raise
        return _Reserved(os.dup(fd), os.memfd_create("locks"))

    def _is_held(self, reserved: _Reserved) -> bool:
        return any(holder.reserved is reserved for holder in self._holders.values())

    def _close(self, holder: _Holder) -> None:
        os.close(holder.fd)
        if (reserved := holder.reserved) and not self._is_held(reserved):
            os.close(reserved.file)
            os.close(reserved.stand_in)
