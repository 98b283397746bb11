"""Finds the shared mappings of the host's files, which FUSE hears of only once they are written.

It reads /proc for as long as there are any, for at most a hundredth of one CPU's time. It has a
thread, because a process that it asks about may be waiting for the agent.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from space_kernels.workspace.locks import SHARED_MEMORY

_SHORTEST_PAUSE, _PAUSE_PER_WORK = 0.5, 100
_MOST_REFRESHED = 256
_MOUNT = re.compile(rb"^\d+ \d+ 0:(\d+) .* - fuse workspace ", re.MULTILINE)
_SHARED_MAP = re.compile(rb" .(.).s \w+ 00:(\w+) \d+ +(/.*)")


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def look(processes: Iterable[str]) -> tuple[set[bytes], set[bytes]]:
    """Gives the files that are mapped for writing, and the others, which it brings up to date."""
    devices = {int(minor) for minor in _MOUNT.findall(_read("/proc/self/mountinfo"))}
    only_read: set[bytes] = set()
    written: set[bytes] = set()
    for process in processes:
        for right, device, path in _SHARED_MAP.findall(_read(f"/proc/{process}/maps")):
            # The host keeps those files to one place at a time.
            if int(device, 16) in devices and not path.endswith((b" (deleted)", *SHARED_MEMORY)):
                (written if right == b"w" else only_read).add(path)
    for path in sorted(only_read - written)[:_MOST_REFRESHED]:
        with contextlib.suppress(OSError):
            os.stat(path)  # Linux drops the pages of a file whose time has changed
    return written, only_read


class Lookout:
    """`fd` becomes readable when there is something to `take`."""

    def __init__(self, processes: Callable[[], Iterable[str]]) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._processes = processes
        self._news: list[bytes] = []
        self._stirred = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def stir(self) -> None:
        if not self._stirred.is_set():
            self._stirred.set()

    def take(self) -> Iterator[bytes]:
        os.eventfd_read(self.fd)
        while self._news:
            yield self._news.pop()

    def _work(self) -> None:
        known: set[bytes] = set()
        pause = _SHORTEST_PAUSE
        while self._stirred.wait():
            time.sleep(pause)
            self._stirred.clear()
            began = time.thread_time()
            found, only_read = look(self._processes())
            if found or only_read:
                self._stirred.set()
            pause = max(_SHORTEST_PAUSE, _PAUSE_PER_WORK * (time.thread_time() - began))
            if found - known:
                self._news.extend(found - known)
                os.eventfd_write(self.fd, 1)
            known = found
