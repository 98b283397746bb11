"""Clones that are restored and waiting. A clone that was taken never comes back."""

import asyncio
import contextlib
import logging
import time
from collections import deque

from space_kernels.base.threads import run_to_its_end
from space_kernels.daemon.templates.templates import Template, VmTemplate
from space_kernels.daemon.vm.kernel_setup import Startup
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.vmm import host
from space_kernels.vmm.base import MEMORY
from space_kernels.vmm.working_set import WorkingSet

# A restore would compete with the first cell of the kernel that emptied the place. Where making
# a clone is slow, so is that cell, and the refill waits as long as the last clone took.
_LEAST_REFILL_DELAY = 0.5
_MOST_DELAYS = 4  # it waits again while less than half a CPU is free
_COLD_SECONDS = 30  # after which a clone may have lost pages
log = logging.getLogger(__name__)


async def fresh_clone(template: Template, *, rehearse: bool = False) -> Sandbox:
    sandbox = await template.clone()
    try:
        startup = Startup(sandbox, template.kernel, template.profile)
        with sandbox.vm.process.in_background() if rehearse else contextlib.nullcontext():
            await startup.individualise()
            if rehearse:
                await startup.rehearse()
    except BaseException:
        await sandbox.destroy()
        raise
    return sandbox


def _log_failure(refill: asyncio.Task[None]) -> None:
    # Not retried: the next start tries again, and shows the error to someone who can act on it.
    if not refill.cancelled() and refill.exception():
        log.warning("A pool could not be refilled: %s", refill.exception())


class Pool:
    def __init__(self, template: Template, size: int) -> None:
        self.template, self.size = template, size
        self.ready: deque[Sandbox] = deque()
        self._refill: asyncio.Task[None] | None = None
        self._awaited = asyncio.Event()  # ends the refill's delay
        self._clone_seconds = 0.0
        self._closed = False
        self._working_set: WorkingSet | None = None
        self._last_taken = time.monotonic()

    async def take(self) -> Sandbox:
        before, self._last_taken = self._last_taken, (began := time.monotonic())
        if (pages := self._working_set) and pages.unlocked and began - before > _COLD_SECONDS:
            asyncio.get_running_loop().run_in_executor(None, pages.read_ahead)
        try:
            while self.ready:
                sandbox = self.ready.popleft()
                if not (sandbox.failure or sandbox.exit):
                    return sandbox
                await sandbox.destroy()
            return await self._clone(rehearse=False)
        finally:
            self._start_refill()

    async def _clone(self, *, rehearse: bool) -> Sandbox:
        began = time.monotonic()
        sandbox = await fresh_clone(self.template, rehearse=rehearse)
        self._clone_seconds = time.monotonic() - began
        return sandbox

    async def fill(self) -> None:
        if refill := self._start_refill():
            self._awaited.set()
            await asyncio.wait([refill])
            if not refill.cancelled():
                refill.result()

    def _start_refill(self) -> asyncio.Task[None] | None:
        if not self._closed and (not self._refill or self._refill.done()):
            self._awaited.clear()
            self._refill = asyncio.create_task(self._add_clones())
            self._refill.add_done_callback(_log_failure)
        return self._refill

    async def _give_way(self) -> None:
        delay = max(_LEAST_REFILL_DELAY, self._clone_seconds)
        for _ in range(_MOST_DELAYS):
            before = host.idle_seconds()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._awaited.wait()
            if self._awaited.is_set() or host.idle_seconds() - before > delay / 2:
                return

    async def _add_clones(self) -> None:
        template = self.template
        networks = (
            template.networks if isinstance(template, VmTemplate) and template.network else None
        )
        if networks or len(self.ready) < self.size:
            await self._give_way()
        while True:
            if networks:
                await networks.make_spare()
            if len(self.ready) >= self.size:
                return
            self.ready.append(clone := await self._clone(rehearse=True))
            await self._keep_pages_of(clone.vm.process.pid)

    async def _keep_pages_of(self, pid: int) -> None:
        if not self._working_set and isinstance(self.template, VmTemplate):
            memory = self.template.folder / MEMORY
            with contextlib.suppress(OSError):  # the clone has ended: the next will do
                self._working_set = await run_to_its_end(
                    lambda: WorkingSet(pid, memory), WorkingSet.close
                )

    async def close(self) -> None:
        self._closed = True
        if self._refill:
            self._refill.cancel()
            await asyncio.wait([self._refill])
        while self.ready:
            await self.ready.pop().destroy()
        if self._working_set:
            self._working_set.close()
            self._working_set = None
