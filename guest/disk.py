"""Tells the host which pages of the writable disk have changed, since no VMM here does.

Linux traces each write as it completes. Its own count of the sectors written shows whether the
trace has missed any.
"""

import contextlib
import functools
import os
import re
import threading
import time
from pathlib import Path
from typing import Any

from guest.loop import Loop
from guest.mounting import TRACING, libc
from space_kernels.link.extents import MOST_EXTENTS, Extent, merged, to_edges

_DEVICE = Path("/sys/block/vdc")
_REQUEST = re.compile(rb"\) (\d+) \+ (\d+) ")
_SECTORS_IN_PAGE = 8
_RING_KIB = 512  # for each CPU. It holds about 10,000 writes.
_MOST_READS = 256  # enough to empty a ring, and a bound if it fills as fast
_HOLD_SECONDS = 10  # in case the daemon is killed


def _start_trace() -> list[int]:
    """Gives a pipe for each CPU, which becomes readable when its ring is half full."""
    (trace := TRACING / "instances/disk").mkdir()
    major, minor = map(int, (_DEVICE / "dev").read_text().split(":"))
    writes = f'dev == {major << 20 | minor} && nr_sector > 0 && !(rwbs ~ "R*")'
    settings = {
        "buffer_size_kb": _RING_KIB,
        "events/block/block_rq_complete/filter": writes,
        "events/block/block_rq_complete/enable": 1,
    }
    for name, value in settings.items():
        (trace / name).write_text(str(value))
    pipes = trace.glob("per_cpu/*/trace_pipe")
    return [os.open(pipe, os.O_RDONLY | os.O_NONBLOCK) for pipe in pipes]


def _counters() -> tuple[int, int]:
    """The sectors ever written or discarded, and the requests in flight."""
    fields = (_DEVICE / "stat").read_text().split()
    return int(fields[6]) + int(fields[13]), int(fields[8])


class Disk:
    def __init__(self, mount_point: str, cgroup: Path) -> None:
        self._root, self._freezer = os.open(mount_point, os.O_RDONLY), cgroup / "cgroup.freeze"
        self._pipes = _start_trace()
        self._sectors = _counters()[0]  # that are accounted for
        self._written: list[Extent] = []  # since the last report
        # The last report is part of the next, unless the host says that it has seen it.
        self._number, self._reported, self._lost = 0, list[Extent](), False
        self._held_until: float | None = None

    def watch(self, loop: Loop) -> None:
        for pipe in self._pipes:
            loop.watch(pipe, functools.partial(self._read, pipe))

    def _read(self, *pipes: int) -> None:
        for pipe in pipes:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_MOST_READS):
                    for match in _REQUEST.findall(os.read(pipe, 2**16)):
                        first, count = map(int, match)
                        self._sectors += count
                        end = -(-(first + count) // _SECTORS_IN_PAGE)
                        self._written.append((first // _SECTORS_IN_PAGE, end))
        if len(self._written) > 2 * MOST_EXTENTS:
            self._written = merged(self._written)

    def flush(self) -> None:
        """In a thread, because one flush can write more than the rings hold."""
        syncing = threading.Thread(target=libc.syncfs, args=[self._root])
        syncing.start()
        while syncing.is_alive():
            syncing.join(0.02)
            self._read(*self._pipes)

    def report(self) -> dict[str, Any]:
        sectors, in_flight = before = _counters()
        self._read(*self._pipes)
        if sectors > self._sectors:
            self._sectors, self._lost = sectors, True
        quiet = not in_flight and _counters() == before
        self._number += 1
        self._reported, self._written = merged(self._reported + self._written), []
        edges = to_edges(self._reported)
        return {"number": self._number, "edges": edges, "lost": self._lost, "quiet": quiet}

    def forget(self, number: int) -> None:
        if number == self._number:
            self._reported, self._lost = [], False

    def hold(self) -> None:
        """Stop the kernel's processes, so that nothing is written between a report and a pause.

        Freezing the file system instead could block the agent, which writes to it too.
        """
        self._freezer.write_text("1")
        try:
            self.flush()
        finally:
            self._held_until = time.monotonic() + _HOLD_SECONDS

    def release(self) -> None:
        if self._held_until:
            self._held_until = None
            self._freezer.write_text("0")

    def tend(self) -> float | None:
        """Gives the seconds until it must be called again."""
        if self._held_until and (left := self._held_until - time.monotonic()) > 0:
            return left
        self.release()
        return None
