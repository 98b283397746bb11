"""The VMMs of one kernel, and how long they may run."""

import functools
from pathlib import Path

from space_kernels.leases.fence import Fence
from space_kernels.leases.lease import now
from space_kernels.vmm.process import Process

_fence = functools.cache(Fence)


class Deadline:
    def __init__(self) -> None:
        self._processes: dict[int, Process] = {}
        self._deadline: float | None = None

    @property
    def has_run_out(self) -> bool:
        return self._deadline is not None and now() >= self._deadline

    def add(self, process: Process) -> None:
        if process.pid not in self._processes and not process.exited.done():
            self._processes[process.pid] = process
            process.exited.add_done_callback(lambda _: self._remove(process.pid))
            if self._deadline is not None:
                _fence().allow(process.pid, self._deadline)

    def add_stray(self, folder: Path) -> None:
        """The VMM that an earlier daemon left there."""
        if process := Process.adopt(folder):
            self.add(process)

    def _remove(self, pid: int) -> None:
        del self._processes[pid]
        _fence().lift(pid)

    def allow_until(self, deadline: float) -> None:
        if deadline != self._deadline:
            self._deadline = deadline
            for pid in self._processes:
                _fence().allow(pid, deadline)

    def lift(self) -> None:
        """Only while no guest runs."""
        self._deadline = None
        for pid in self._processes:
            _fence().lift(pid)

    async def kill(self) -> None:
        for process in list(self._processes.values()):
            await process.kill()
