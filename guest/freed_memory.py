"""Gives memory that the kernel has freed back to the host, and keeps it out of later snapshots.

Linux hands out what was freed last. So taking as much as was freed gets the very pages that the
host holds: first to zero them, since a snapshot stores no zeros, and then for the balloon.
"""

import contextlib
import mmap
import os
import threading
import time
from pathlib import Path

_DRIVER = Path("/sys/bus/virtio/drivers/virtio_balloon")
# Each CPU keeps freed pages for itself, by default up to an eighth of all memory between them.
_KEPT_BY_CPUS = Path("/proc/sys/vm/percpu_pagelist_high_fraction")
_UNUSED_SECONDS = 10  # memory that is used again sooner is left alone
_POLL_SECONDS = 1
_LEAST = 64 * 2**20
_RESERVE = 16 * 2**20  # with less than this free, Linux would begin to drop its caches
_BLOCK = 4 * 2**20
_BUSY_MICROSECONDS = _UNUSED_SECONDS * 10**5  # a tenth of a CPU


def _numbers(path: str | Path) -> dict[str, int]:
    lines = Path(path).read_text().splitlines()
    return {words[0]: int(words[1]) for words in map(str.split, lines)}


def _spare() -> int:
    return _numbers("/proc/meminfo")["MemFree:"] * 1024 - _RESERVE


def _in_balloon() -> int:
    events = _numbers("/proc/vmstat")
    return (events["balloon_inflate"] - events["balloon_deflate"]) * mmap.PAGESIZE


def _zero(size: int) -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    with contextlib.ExitStack() as blocks, contextlib.suppress(OSError):
        for _ in range(size // _BLOCK):
            if _spare() < _BLOCK:
                return
            blocks.enter_context(mmap.mmap(-1, _BLOCK, flags))


class FreedMemory:
    """`fd` becomes readable when the host should be told the balloon's size, from `take`."""

    def __init__(self, cgroup: Path) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._cgroup, self._peak = cgroup, os.open(cgroup / "memory.peak", os.O_RDWR)
        self._wanted = 0
        _KEPT_BY_CPUS.write_text("256")
        self._stirred = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def stir(self) -> None:
        """Something has happened. A guest in which nothing does is never woken."""
        if not self._stirred.is_set():
            self._stirred.set()

    def take(self) -> int:
        os.eventfd_read(self.fd)
        return self._wanted

    def _work(self) -> None:
        highest = cpu = 0
        while self._stirred.wait():
            time.sleep(_UNUSED_SECONDS)
            self._stirred.clear()
            recent = int(os.pread(self._peak, 32, 0))
            os.write(self._peak, b"reset")
            if highest - recent >= _LEAST:
                recent = self._used()  # what was freed since lies on top, so it goes too
                self._give_back(highest - recent)
                highest = recent
            elif _in_balloon():  # a fork or a rollback has lost the last word
                self._empty_balloon()
            highest = max(highest, recent)
            before, cpu = cpu, _numbers(self._cgroup / "cpu.stat")["usage_usec"]
            if highest - self._used() >= _LEAST or cpu - before > _BUSY_MICROSECONDS:
                self._stirred.set()

    def _used(self) -> int:
        return int((self._cgroup / "memory.current").read_text())

    def _give_back(self, size: int) -> None:
        _zero(size)
        if any(_DRIVER.glob("virtio*")):
            size, before = min(size, _spare()) // _BLOCK * _BLOCK, -1
            while before < (held := _in_balloon()) < size and _spare() > 0:
                self._ask(size)
                before = held
            self._empty_balloon()

    def _empty_balloon(self) -> None:
        self._ask(0)
        while _in_balloon():
            self._ask(0)

    def _ask(self, size: int) -> None:
        """Again and again, since the host keeps no note of it."""
        self._wanted = size
        os.eventfd_write(self.fd, 1)
        time.sleep(_POLL_SECONDS)
