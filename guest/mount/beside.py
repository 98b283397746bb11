"""Hears of writes to directories of the guest's own disk that a user could take for the host's."""

import contextlib
import ctypes
import os
import re
import struct
from collections.abc import Iterator

_CLOSE_WRITE, _MOVED_TO, _CREATE, _ONLY_DIRECTORY, _DONT_FOLLOW = 8, 0x80, 0x100, 1 << 24, 1 << 25
_EVENTS = _CLOSE_WRITE | _MOVED_TO | _CREATE | _ONLY_DIRECTORY | _DONT_FOLLOW
_EVENT = struct.Struct("=i8xI")  # watch, length of the name
_libc = ctypes.CDLL(None)
# Programs write here as a matter of course, and nobody takes them for the host's.
_SYSTEM = re.compile(
    r"/(boot|dev|etc|proc|root|run|sys|tmp|opt/space)"
    r"|(/usr|/usr/local)?/(s?bin|etc|include|lib(32|64|exec)?|man|share)"
    r"|/var/(backups|cache|lib|lock|log|mail|run|spool|tmp)"
)
_SOFTWARE = frozenset({"conda-meta", "pyvenv.cfg"})
_MOST_DIRECTORIES = 1024


def data_directories(root: str) -> list[str]:
    """The image's directories that hold neither its system nor an environment, shallow first."""
    found, pending = [], [""]
    for directory in pending:
        with contextlib.suppress(OSError), os.scandir(root + directory) as listing:
            entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in listing}
            if _SOFTWARE.isdisjoint(entries):
                found.append(directory)
                paths = (f"{directory}/{n}" for n in entries if entries[n] and not _is_state(n))
                pending += (path for path in paths if not _SYSTEM.fullmatch(path))
                del pending[_MOST_DIRECTORIES:]
    return found


def _is_state(name: str) -> bool:
    """Programs keep their own under such names."""
    return name.startswith(".") or name in ("__pycache__", "node_modules")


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
        events, at = os.read(self.fd, 4096), 0
        while at < len(events):
            watch, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
            if name and not _is_state(name):
                yield f"{self._directories[watch]}/{name}"
