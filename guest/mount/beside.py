"""Hears of writes to directories of the guest's own disk that a user could take for the host's."""

import ctypes
import os
import struct
from collections.abc import Iterator

_CLOSE_WRITE, _MOVED_TO, _CREATE, _ONLY_DIRECTORY, _DONT_FOLLOW = 8, 0x80, 0x100, 1 << 24, 1 << 25
_EVENTS = _CLOSE_WRITE | _MOVED_TO | _CREATE | _ONLY_DIRECTORY | _DONT_FOLLOW
_EVENT = struct.Struct("=i8xI")  # watch, length of the name
_libc = ctypes.CDLL(None)


class Beside:
    """`fd` becomes readable when there is something to `take`. Paths are relative to `root`."""

    def __init__(self, root: str) -> None:
        self.fd: int = _libc.inotify_init1(os.O_CLOEXEC)
        self._root = root
        self._directories: dict[int, str] = {}

    def watch(self, directory: str) -> None:
        path = os.fsencode(self._root + directory)
        if (watch := _libc.inotify_add_watch(self.fd, path, _EVENTS)) >= 0:
            self._directories[watch] = directory

    def take(self) -> Iterator[str]:
        """Dot names are left out: programs keep their own state under them."""
        events, at = os.read(self.fd, 4096), 0
        while at < len(events):
            watch, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
            if name and not name.startswith("."):
                yield f"{self._directories[watch]}/{name}"
