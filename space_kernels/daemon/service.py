"""The daemon's state: its kernels, pools and snapshots."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from space_kernels import off_limits
from space_kernels.config import Config, Profile, load_config
from space_kernels.daemon.archive import Archive, resolve_snapshot
from space_kernels.daemon.kernel import Kernel
from space_kernels.daemon.lifecycle import Event
from space_kernels.daemon.networks import Networks
from space_kernels.daemon.pool import Pool
from space_kernels.daemon.sandbox import Sandbox
from space_kernels.daemon.saving import Unpacked
from space_kernels.daemon.sharing import Launch, LocalWorkspaces, Share, Workspaces
from space_kernels.daemon.stored import Blueprint, Record
from space_kernels.daemon.templates import Template, TemplateSource
from space_kernels.errors import SpaceKernelsError
from space_kernels.paths import Paths, private_folder
from space_kernels.programs import Progress
from space_kernels.snapshots.store import Summary
from space_kernels.vmm.process import end_recorded_process

log = logging.getLogger(__name__)


def resolve_id(prefix: str, ids: Iterable[str]) -> str:
    matches = sorted({each for each in ids if prefix and each.startswith(prefix)})
    if prefix in matches or len(matches) == 1:
        return matches[0]
    if matches:
        raise SpaceKernelsError(
            f"{prefix!r} matches {len(matches)} kernels.", f"Give more of the id: {matches}."
        )
    raise SpaceKernelsError(f"No kernel's id starts with {prefix!r}.", "See: space-kernels ps")


def clear_vms(paths: Paths) -> None:
    """Remove the VMs that a daemon left behind when it was killed."""
    drafts = (*paths.templates.glob("draft-*"), *paths.pinned.glob("draft-*"))
    for folder in (*private_folder(paths.vms).iterdir(), *drafts):
        end_recorded_process(folder)
        shutil.rmtree(folder)


def _blueprint(template: Template, share: Share | None) -> Blueprint:
    vmm = template.vmm
    return Blueprint(
        template.profile,
        template.kernel,
        share,
        vmm.name,
        vmm.fingerprint,
        {},
        template.network,
        template.key,
    )


class Service:
    def __init__(
        self, paths: Paths, templates: Callable[[Paths, Networks], TemplateSource]
    ) -> None:
        self.paths, self.networks = paths, Networks(paths)
        self.templates = templates(paths, self.networks)
        self.kernels: dict[str, Kernel] = {}
        self.pools: dict[str, Pool] = {}
        self.archive = Archive(paths, self._snapshots_in_use)
        self.workspaces: Workspaces = LocalWorkspaces()
        self.closing = False
        self._wanted: list[str] = []  # snapshots that a rollback or a fork is about to use

    def _snapshots_in_use(self) -> Collection[str | None]:
        bodies = [kernel.body for kernel in list(self.kernels.values())]
        parents = [sandbox.parent for body in bodies if (sandbox := body.sandbox)]
        return [*self._wanted, *parents, *(body.record.snapshot for body in bodies)]

    def recover(self) -> None:
        """Take on the kernels of the last daemon, all suspended."""
        clear_vms(self.paths)
        records = [record for record in self.archive.records.all() if not record.ended]
        kept = [record for record in records if record.snapshot]
        for folder in private_folder(self.paths.sockets).glob("*/"):
            if folder.name not in {record.folder for record in kept}:
                shutil.rmtree(folder)
        for record in records:
            if record not in kept:
                self.archive.end(record)
                continue
            kernel = self.kernels[record.id] = Kernel(
                record, self.archive, self.networks, self.workspaces
            )
            if not record.exact:
                kernel.fell_back("Its daemon or its host stopped")
        self.archive.tidy_soon()

    def find(self, prefix: str) -> Kernel:
        return self.kernels[resolve_id(prefix, self.kernels)]

    async def _pool(self, config: Config, profile: Profile, progress: Progress) -> Pool:
        template = await self.templates.get(config, profile, progress)
        old = self.pools.get(profile.name)
        if old and (old.template.key, old.size) == (template.key, profile.pool):
            old.template = template  # the same VM, perhaps under other settings
            return old
        pool = self.pools[profile.name] = Pool(template, profile.pool)
        stale = [self.pools.pop(name) for name in self.pools.keys() - config.profiles.keys()]
        for each in filter(None, (old, *stale)):
            await each.close()
        users = [each.template for each in self.pools.values()]
        users += filter(None, (kernel.body.template for kernel in self.kernels.values()))
        self.templates.sweep(config, {each.key for each in users})
        return pool

    async def prepare(self, profile_name: str, progress: Progress) -> None:
        """Build the profile's template if need be, and fill its pool."""
        config = load_config(self.paths.config_file)
        await (await self._pool(config, config.profile(profile_name), progress)).fill()

    async def start(
        self, kernel_id: str, key: str, profile_name: str, launch: Launch, progress: Progress
    ) -> Kernel:
        config = load_config(self.paths.config_file)
        profile = config.profile(profile_name)
        private = [*off_limits.private_folders(self.paths), *config.private_paths]
        share = await self.workspaces.plan(profile, launch, private)
        pool = await self._pool(config, profile, progress)
        if kernel_id in self.kernels:
            raise SpaceKernelsError(f"The kernel id {kernel_id!r} is taken.", "Use another.")
        template = pool.template

        async def from_pool() -> tuple[Sandbox, Template]:
            return await pool.take(), template

        kernel = self._add(kernel_id, key, _blueprint(template, share))
        try:
            await kernel.launch(launch, from_pool)
        except BaseException:
            await self.stop(kernel)
            raise
        return kernel

    async def restart(self, kernel: Kernel, launch: Launch) -> None:
        async def new_vm() -> tuple[Sandbox, Template]:
            kernel.record.snapshot = None
            config = load_config(self.paths.config_file)
            profile = config.profile(kernel.record.blueprint.profile.name)
            pool = await self._pool(config, profile, lambda text: None)
            old, new = (
                kernel.record.blueprint,
                _blueprint(pool.template, kernel.record.blueprint.share),
            )
            rules = dataclasses.replace(new.profile, allow=old.profile.allow, deny=old.profile.deny)
            kernel.record.blueprint = msgspec.structs.replace(new, profile=rules)
            return await pool.take(), pool.template

        await kernel.launch(launch, new_vm)

    def _add(self, kernel_id: str, key: str, blueprint: Blueprint) -> Kernel:
        if self.closing:
            raise SpaceKernelsError("The daemon is stopping.", "Try again.")
        record = Record(kernel_id, key, secrets.token_hex(4), time.time(), blueprint)
        kernel = self.kernels[kernel_id] = Kernel(
            record, self.archive, self.networks, self.workspaces
        )
        return kernel

    async def stop(self, kernel: Kernel) -> None:
        """End a kernel for good. Only its named snapshots remain."""
        await kernel.stop()
        if self.kernels.get(kernel.id) is kernel:
            del self.kernels[kernel.id]
            if kernel.body.on_record:
                await asyncio.to_thread(self.archive.end, kernel.record)
                self.archive.tidy_soon()

    async def release(self, kernel: Kernel) -> None:
        """The kernel's client has gone."""
        kernel.on_exit = None
        if kernel.record.lasting and kernel.record.snapshot:
            kernel.exit_code = None if kernel.asleep else kernel.exit_code
        elif not self.closing:
            await self.stop(kernel)

    async def snapshots(self, kernel: str | None) -> list[Summary]:
        found = await asyncio.to_thread(self.archive.snapshots)
        if kernel is None:
            return found
        kernel_id = resolve_id(kernel, [*self.kernels, *(each.kernel for each in found)])
        return [each for each in found if each.kernel == kernel_id]

    @contextlib.contextmanager
    def _using(self, snapshot: Summary) -> Iterator[None]:
        self._wanted.append(snapshot.id)
        try:
            yield
        finally:
            self._wanted.remove(snapshot.id)

    async def roll_back(self, kernel: Kernel, snapshot: str) -> str:
        target = resolve_snapshot(snapshot, await self.snapshots(kernel.id))
        with self._using(target):
            return await kernel.roll_back(target)

    async def fork(self, kernel: str, snapshot: str | None, count: int) -> list[str]:
        if snapshot is None:
            origin = await self.find(kernel).apply(Event.CHECKPOINT)
            assert origin
        else:
            origin = resolve_snapshot(snapshot, await self.snapshots(kernel))
        forks: list[Kernel] = []
        with self._using(origin):
            source = await asyncio.to_thread(Unpacked, self.archive, origin.id)
            blueprint = source.moment.blueprint
            parent = self.kernels.get(origin.kernel)
            if parent and parent.record.blueprint.template == blueprint.template:
                blueprint = parent.record.blueprint  # with the rules that hold now
            try:
                for _ in range(count):
                    forks.append(self._add(str(uuid.uuid4()), secrets.token_hex(16), blueprint))
                    forks[-1].record.lasting = True
                    await forks[-1].start_as_fork(source, origin.created)
            except BaseException:
                await asyncio.gather(*map(self.stop, forks))
                raise
            finally:
                source.close()
        return [fork.id for fork in forks]

    async def suspend_all(self) -> None:
        """Raises if any kernel could not be saved. That one keeps running."""
        alive = [kernel for kernel in self.kernels.values() if kernel.exit_code is None]
        results = await asyncio.gather(
            *(k.apply(Event.SUSPEND) for k in alive), return_exceptions=True
        )
        for kernel, result in zip(alive, results, strict=True):
            if isinstance(result, SpaceKernelsError) and kernel.exit_code is None:
                raise SpaceKernelsError(
                    f"Kernel {kernel.id} could not be suspended. {result.cause}",
                    f"{result.fix} Or give it up: space-kernels stop {kernel.id}",
                )

    async def close(self) -> None:
        self.closing = True
        for kernel in self.kernels.values():
            kernel.closing = True
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))
        try:
            await self.suspend_all()
        except SpaceKernelsError as error:
            log.error("%s", error)
        for kernel in list(self.kernels.values()):
            if kernel.record.snapshot and kernel.exit_code is None:
                await kernel.stop(keep=True)
            else:
                await self.stop(kernel)
        await self.networks.close()
        await self.archive.tidied()
