"""Hears from Linux's tracing of the uses of a shared folder that FUSE is never told of."""

import contextlib
import os
import re
from typing import NamedTuple

from guest.mounting import TRACING

# Every inotify and fanotify watch passes this function. The offsets are path->mnt->mnt_sb->s_dev.
_WATCH = "p:space/watch security_path_notify s_dev=+16(+8(+0($arg1))):u32"
_MAP = "p:space/map fuse_file_mmap"
# A lock on a file goes to FUSE instead, so the second is only for directories.
_BY_DEVICE = ("space/watch", "filelock/flock_lock_inode")
_LOCKED = re.compile(rb"^flock_lock_inode: .* ino=(\w+)", re.MULTILINE)
_SETTINGS = {
    "buffer_size_kb": "8",
    "buffer_percent": "0",  # wake the reader at the first event
    "kprobe_events": f"{_WATCH}\n{_MAP}\n",
    "events/space/map/enable": "1",
}


class Uses(NamedTuple):
    has_watched: bool
    has_mapped: bool
    locked_directories: set[int]  # their inodes


def _set(name: str, value: str) -> None:
    (TRACING / name).write_text(value)


class Traces:
    """`fd` becomes readable when there is something to `take`."""

    def __init__(self) -> None:
        for name, value in _SETTINGS.items():
            _set(name, value)
        self.fd = os.open(TRACING / "trace_pipe", os.O_RDONLY | os.O_NONBLOCK)
        self._devices: list[int] = []

    def follow(self, device: int) -> None:
        """Takes a mount's minor number. Its major one is 0."""
        self._devices.append(device)
        for event in _BY_DEVICE:
            _set(f"events/{event}/filter", " || ".join(f"s_dev == {n}" for n in self._devices))
            _set(f"events/{event}/enable", "1")

    def take(self) -> Uses:
        lines = b""
        with contextlib.suppress(BlockingIOError):
            lines = os.read(self.fd, 1 << 16)
        locked = {int(inode, 16) for inode in _LOCKED.findall(lines)}
        return Uses(b"watch: " in lines, b"map: " in lines, locked)
