"""Clones that are restored and waiting. A clone that was taken never comes back."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable

from space_kernels.base.programs import Progress
from space_kernels.base.tasks import Job
from space_kernels.base.threads import run_to_its_end
from space_kernels.config.settings import Config, Profile
from space_kernels.daemon.network import Networks
from space_kernels.daemon.templates.templates import Template, TemplateSource, VmTemplate
from space_kernels.daemon.vm.kernel_setup import KernelSetup
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.vmm import host
from space_kernels.vmm.base import MEMORY
from space_kernels.vmm.working_set import WorkingSet

# A restore would compete with the first cell of the kernel that emptied the place. Where making
# a clone is slow, so is that cell, and the refill waits as long as the last clone took.
_LEAST_REFILL_DELAY = 0.5
_MOST_DELAYS = 4  # it waits again while less than half a CPU is free
_COLD_SECONDS = 30  # after which a clone may have lost pages
_LONGEST_RETRY_SECONDS = 3600


async def fresh_clone(template: Template, *, rehearse: bool = False) -> Sandbox:
    sandbox = await template.clone()
    try:
        setup = KernelSetup(sandbox, template.kernel, template.profile)
        with sandbox.vm.process.in_background() if rehearse else contextlib.nullcontext():
            await setup.individualise()
            if rehearse:
                await setup.rehearse()
    except BaseException:
        await sandbox.destroy()
        raise
    return sandbox


class Pool:
    def __init__(self, template: Template, size: int) -> None:
        self.template, self.size = template, size
        self.ready: deque[Sandbox] = deque()
        self._refill = Job("Refilling a pool", self._add_clones, _LONGEST_RETRY_SECONDS)
        self._filling = asyncio.Lock()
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
                if not sandbox.failure and sandbox.exit_code is None:
                    return sandbox
                await sandbox.destroy()
            return await self._clone(rehearse=False)
        finally:
            if not self._closed:
                self._awaited.clear()
                self._refill.soon()

    async def _clone(self, *, rehearse: bool) -> Sandbox:
        began = time.monotonic()
        sandbox = await fresh_clone(self.template, rehearse=rehearse)
        self._clone_seconds = time.monotonic() - began
        return sandbox

    async def fill(self) -> None:
        self._awaited.set()
        async with self._filling:
            while not self._closed:
                if networks := self._networks:
                    await networks.make_spare()
                if len(self.ready) >= self.size:
                    break
                self.ready.append(clone := await self._clone(rehearse=True))
                await self._keep_pages_of(clone.vm.process.pid)

    @property
    def _networks(self) -> Networks | None:
        template = self.template
        return template.networks if isinstance(template, VmTemplate) and template.network else None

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
        if self._networks or len(self.ready) < self.size:
            await self._give_way()
            await self.fill()

    async def _keep_pages_of(self, pid: int) -> None:
        if not self._working_set and isinstance(self.template, VmTemplate):
            memory = self.template.folder / MEMORY
            with contextlib.suppress(OSError):  # the clone has ended: the next will do
                self._working_set = await run_to_its_end(
                    lambda: WorkingSet(pid, memory), WorkingSet.close
                )

    async def close(self) -> None:
        self._closed = True
        self._refill.cancel()
        async with self._filling:
            while self.ready:
                await self.ready.pop().destroy()
        if self._working_set:
            self._working_set.close()
            self._working_set = None


class Pools:
    """One for each profile that has been asked for."""

    def __init__(self, templates: TemplateSource, in_use: Callable[[], Iterable[str]]) -> None:
        """`in_use` gives the templates of the kernels that have a VM."""
        self.templates, self._in_use = templates, in_use
        self.by_profile: dict[str, Pool] = {}

    async def get(self, config: Config, profile: Profile, progress: Progress) -> Pool:
        template, pools = await self.templates.get(config, profile, progress), self.by_profile
        old = pools.get(profile.name)
        if old and (old.template.key, old.size) == (template.key, profile.pool):
            old.template = template  # the same VM, perhaps under other settings
            return old
        pool = pools[profile.name] = Pool(template, profile.pool)
        stale = [pools.pop(name) for name in pools.keys() - config.profiles.keys()]
        await asyncio.gather(*(each.close() for each in (old, *stale) if each))
        pooled = (each.template.key for each in pools.values())
        await self.templates.sweep(config, {*pooled, *self._in_use()})
        return pool

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.by_profile.values()))
