"""One user's kernels and snapshots. No other user's are within its reach."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from space_kernels.base.programs import Progress
from space_kernels.config.settings import Profile
from space_kernels.daemon.cluster.discovery import Roaming
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import Event
from space_kernels.daemon.storage.formats import Record, VmSpec
from space_kernels.daemon.storage.user_storage import Archive, resolve_snapshot
from space_kernels.daemon.templates.templates import Template
from space_kernels.daemon.users import permissions
from space_kernels.daemon.users.permissions import Limits
from space_kernels.daemon.users.quotas import Allowance
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.vm.snapshot import Unpacked, unpacked
from space_kernels.daemon.workspace.local import Launch, LocalWorkspaces, Share, Workspaces
from space_kernels.daemon.workspace.remote import Porters
from space_kernels.egress.dialer import site_of
from space_kernels.errors import BadInput, NotFound, SpaceKernelsError
from space_kernels.snapshots.store import Summary
from space_kernels.workspace.host import off_limits

if TYPE_CHECKING:
    from space_kernels.daemon.daemon import Host

log = logging.getLogger(__name__)


def resolve_id(prefix: str, ids: Iterable[str]) -> str:
    matches = sorted({each for each in ids if prefix and each.startswith(prefix)})
    if prefix in matches or len(matches) == 1:
        return matches[0]
    if matches:
        raise BadInput(
            f"{prefix!r} matches {len(matches)} kernels.", f"Give more of the id: {matches}."
        )
    raise NotFound(f"No kernel's id starts with {prefix!r}.", "See: space-kernels ps")


def _blueprint(
    template: Template, profile: Profile, share: Share | None, ceiling: tuple[str, ...] | None
) -> VmSpec:
    vmm = template.vmm
    return VmSpec(
        profile,
        template.kernel,
        share,
        vmm.name,
        vmm.fingerprint,
        {},
        template.network,
        template.key,
        ceiling,
    )


class Service:
    def __init__(self, host: "Host", user: str | None) -> None:
        self.user, self._host = user, host
        self.paths, self.networks = host.paths, host.networks
        self.allowance = Allowance(host, self)
        self.kernels: dict[str, Kernel] = {}
        self.archive = Archive(host.paths, self._snapshots_in_use, user)
        self.archive.quota = lambda: self.allowance.quota(host.config()).snapshots or 0
        self.roaming = Roaming(self)
        self.workspaces: Workspaces = LocalWorkspaces() if user is None else Porters()
        self.watchers: list[Callable[..., object]] = []
        self._wanted: list[str] = []  # snapshots that a rollback or a fork is about to use

    def _snapshots_in_use(self) -> Collection[str | None]:
        bodies = [kernel.body for kernel in list(self.kernels.values())]
        parents = [sandbox.parent for body in bodies if (sandbox := body.sandbox)]
        return [*self._wanted, *parents, *(body.record.snapshot for body in bodies)]

    async def clear_up_after(self, kernel: Kernel) -> None:
        if kernel.exit_code and kernel.record.snapshot:
            await kernel.return_to_snapshot()
        elif not kernel.on_exit:
            await self.stop(kernel)

    def find(self, prefix: str) -> Kernel:
        return self.kernels.get(prefix) or self.kernels[resolve_id(prefix, self.kernels)]

    def show_to_caller(self, kernel: Kernel) -> None:
        """Make sure that the user's processes can connect to it."""
        caller = self.allowance.caller
        if self.user is not None and caller and kernel.record.owner != caller.uid:
            kernel.record.owner = caller.uid
            kernel.relay.sockets.give_to(caller.uid)
        kernel.relay.sockets.advertise()

    def announce(self, kernel: Kernel, action: str) -> None:
        for watcher in self.watchers:
            watcher(kernel=kernel.id, action=action, state=kernel.state)
        if self._host.oversight:
            self._host.oversight.happened(self.user, kernel.id, action)

    async def start(
        self,
        kernel_id: str,
        key: str,
        profile_name: str,
        launch: Launch,
        progress: Progress,
        limits: Limits,
        labels: dict[str, str],
    ) -> Kernel:
        config = self._host.config()
        offered = self.allowance.profile(config, profile_name)
        profile = permissions.narrowed(offered, limits, site_of(config.network))
        private = [*off_limits.private_folders(self.paths), *config.private_paths]
        share = await self.workspaces.plan(profile, launch, private)
        pool = await self._host.pool(config, offered, progress)
        if kernel_id in self.kernels:
            raise SpaceKernelsError(f"The kernel id {kernel_id!r} is taken.", "Use another.")
        template = pool.template

        async def from_pool() -> tuple[Sandbox, Template]:
            return await pool.take(), template

        ceiling = None if limits.allow is None else profile.allow
        kernel = self._add(kernel_id, key, _blueprint(template, profile, share, ceiling))
        kernel.record.labels = labels
        try:
            await kernel.launch(launch, from_pool)
        except BaseException:
            await self.stop(kernel)
            raise
        return kernel

    async def restart(self, kernel: Kernel, launch: Launch) -> None:
        async def new_vm() -> tuple[Sandbox, Template]:
            kernel.record.snapshot = None
            config, old = self._host.config(), kernel.record.blueprint
            profile = self.allowance.profile(config, old.profile.name)
            pool = await self._host.pool(config, profile, lambda text: None)
            profile = dataclasses.replace(
                profile,
                allow=old.profile.allow,
                deny=old.profile.deny,
                package_index=profile.package_index and old.profile.package_index,
            )
            kernel.record.blueprint = _blueprint(pool.template, profile, old.share, old.ceiling)
            return await pool.take(), pool.template

        await kernel.launch(launch, new_vm)

    def _add(self, kernel_id: str, key: str, blueprint: VmSpec) -> Kernel:
        if self._host.closing:
            raise SpaceKernelsError("The daemon is stopping.", "Try again.")
        self.allowance.require_another_kernel()
        # Where containers give all users one uid, the folder's name is what keeps them apart.
        folder = secrets.token_hex(12 if self.paths.system else 4)
        record = Record(kernel_id, key, folder, time.time(), blueprint)
        kernel = self.kernels[kernel_id] = Kernel(record, self)
        self.show_to_caller(kernel)
        return kernel

    async def stop(self, kernel: Kernel) -> None:
        """End a kernel for good. Only its named snapshots remain."""
        await kernel.stop()
        if self.kernels.get(kernel.id) is kernel:
            del self.kernels[kernel.id]
            self.announce(kernel, "stopped")
            async with self.roaming.ending(kernel):
                if kernel.body.on_record:
                    await asyncio.to_thread(self.archive.end, kernel.record)
                    self.archive.tidy_soon()

    async def release(self, kernel: Kernel) -> None:
        """The kernel's client has gone."""
        kernel.on_exit = kernel.client = None
        kernel.keeper.changed()
        if kernel.record.lasting and kernel.record.snapshot and kernel.asleep:
            kernel.exit_code = None  # a shutdown or a restart was cut short
        if self._host.closing:
            return
        if kernel.record.lasting and kernel.exit_code is None and not kernel.stopped.is_set():
            kernel.caretaker.left_alone()
        else:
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
        parent = self.kernels.get(origin.kernel)
        shelf = parent.body.shelf if parent and parent.resident else None
        with self._using(origin):
            async with unpacked(self.archive, origin.id, shelf) as source:
                blueprint = self.roaming.for_this_host(source.moment.blueprint)
                if parent and parent.record.blueprint.template == blueprint.template:
                    blueprint = parent.record.blueprint  # with the rules that hold now
                return await self._start_forks(source, blueprint, origin.created, count)

    async def _start_forks(
        self, source: Unpacked, blueprint: VmSpec, saved: float, count: int
    ) -> list[str]:
        forks: list[Kernel] = []
        try:
            for _ in range(count):
                forks.append(self._add(str(uuid.uuid4()), secrets.token_hex(16), blueprint))
                forks[-1].record.lasting = True
                await forks[-1].start_as_fork(source, saved)
        except BaseException:
            await asyncio.gather(*map(self.stop, forks))
            raise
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
        try:
            await self.suspend_all()
        except SpaceKernelsError as error:
            log.error("%s", error)
        for kernel in list(self.kernels.values()):
            if kernel.record.snapshot and kernel.exit_code is None:
                await kernel.stop(keep=True)
            else:
                await self.stop(kernel)
        await self.roaming.close()
        await self.archive.tidied()
