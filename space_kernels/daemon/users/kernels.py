"""One user's kernels and snapshots. No other user's are within its reach."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from space_kernels.base.paths import Paths
from space_kernels.base.programs import Progress
from space_kernels.base.tasks import Job, explain
from space_kernels.config.settings import Config, Profile
from space_kernels.config.source import ConfigSource
from space_kernels.daemon.cluster.discovery import Cluster
from space_kernels.daemon.kernel.kernel import Attachment, Kernel
from space_kernels.daemon.kernel.lifecycle import Event, State
from space_kernels.daemon.kernel.ownership import Ownership
from space_kernels.daemon.kernel.services import Services
from space_kernels.daemon.kernel.work import require_worker
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage.cleanup import Cleanup
from space_kernels.daemon.storage.formats import AGENT, Record, RunningVm, VmSpec
from space_kernels.daemon.storage.user_storage import DRAFT, UserStorage, resolve_snapshot
from space_kernels.daemon.templates.pool import Pools
from space_kernels.daemon.templates.templates import Template
from space_kernels.daemon.users import folders, naming, permissions, profile_change
from space_kernels.daemon.users.drafts import Drafts, Work
from space_kernels.daemon.users.memory_budget import MemoryBudget
from space_kernels.daemon.users.permissions import Caller
from space_kernels.daemon.users.quotas import Quotas
from space_kernels.daemon.vm.pager import PageServers
from space_kernels.daemon.vm.restore import Restorable, restorable
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.workspace.local import LocalWorkspaces
from space_kernels.daemon.workspace.remote import RemoteWorkspaces
from space_kernels.egress.decisions import Remedy
from space_kernels.egress.dialer import site_of
from space_kernels.errors import BadInput, NotFound, SpaceKernelsError
from space_kernels.images.library import Library
from space_kernels.protocol import calls
from space_kernels.snapshots.store import Summary
from space_kernels.vmm.process import identity
from space_kernels.workspace.host import off_limits

_OUTLAST_THE_VM = ("share", "mounts", "ceiling", "configured", "limits", "undo", "settings")
log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Shared:
    """What all of a daemon's users have in common."""

    paths: Paths
    config: ConfigSource
    pools: Pools
    networks: Networks
    memory: MemoryBudget
    page_servers: PageServers
    on_event: Callable[[str | None, str, str], None]  # a user, a kernel and an action


def resolve_id(prefix: str, ids: Iterable[str]) -> str:
    matches = sorted({each for each in ids if prefix and each.startswith(prefix)})
    if prefix in matches or len(matches) == 1:
        return matches[0]
    if matches:
        raise BadInput(
            f"{prefix!r} matches {len(matches)} kernels.", f"Give more of the id: {matches}."
        )
    raise NotFound(
        f"No kernel's id starts with {prefix!r}, and none is called so.", "See: space-kernels ps"
    )


def _spec(template: Template, profile: Profile, **rest: Any) -> VmSpec:
    vmm, kernel, network, key = template.vmm, template.kernel, template.network, template.key
    spec = VmSpec(profile, kernel, None, vmm.name, vmm.fingerprint, {}, network, key)
    return replace(spec, agent=AGENT, image=template.image, **rest)


class UserKernels:
    def __init__(self, shared: Shared, user: str | None) -> None:
        self.user, self._shared = user, shared
        self.by_id: dict[str, Kernel] = {}
        self.set_aside: dict[str, SpaceKernelsError] = {}  # those whose records are damaged
        self.unread: SpaceKernelsError | None = None  # why there may be more kernels than these
        self.watchers: list[Callable[..., object]] = []
        self.storage = UserStorage(shared.paths, shared.config.current, self._in_use, user)
        self.quotas = Quotas(shared.config, self.storage)
        self.cleanup = Cleanup(self.storage, self.quotas.snapshot_space)
        self.workspaces = LocalWorkspaces() if user is None else RemoteWorkspaces()
        self._services = Services(
            self.storage, self.cleanup, shared.networks, self.workspaces, shared.page_servers
        )
        self.cluster = Cluster(self, self._services)
        self._drafts = Drafts(self._services, self._admit)
        self._unsaved_drafts: set[str] = set()  # of kernels whose stop was refused for them
        private = off_limits.private_folders(shared.paths)
        self._folders = folders.FolderPlanner(self.workspaces, private, shared=user is not None)
        self._wanted: list[str] = []  # snapshots that a rollback or a fork is about to use
        self._ended: list[Kernel] = []  # whose end is not yet on record
        self._recording_ends = Job("Recording the end of a kernel", self._record_ends)

    def _in_use(self) -> Collection[str | None]:
        kernels = list(self.by_id.values())
        parents = (each for kernel in kernels for each in kernel.machine.snapshots_needed)
        return [*self._wanted, *parents, *(kernel.record.snapshot for kernel in kernels)]

    def find(self, prefix: str) -> Kernel:
        if (id := prefix if prefix in self.by_id else self._resolve(prefix)) not in self.by_id:
            raise self.set_aside[id]
        return self.by_id[id]

    def _called(self, wanted: str) -> str:
        labels = {id: kernel.record.labels for id, kernel in self.by_id.items()}
        return wanted if wanted in labels else naming.called(wanted, labels) or wanted

    def _resolve(self, prefix: str) -> str:
        try:
            return resolve_id(self._called(prefix), (*self.by_id, *self.set_aside))
        except NotFound as error:
            raise self.unread or error from None

    def add(
        self, record: Record, running: RunningVm | None = None, on_record: bool = False
    ) -> Kernel:
        self.by_id[record.id] = kernel = Kernel(record, self._services, self, running, on_record)
        self.set_aside.pop(record.id, None)
        if record.spec.settings and not self._shared.paths.system:
            with contextlib.suppress(SpaceKernelsError):  # it then does without its secrets
                self._shared.config.hold(record.spec.profile.name, record.spec.settings)
        return kernel

    # What a kernel calls.

    def ownership_of(self, kernel: Kernel) -> Ownership:
        return self.cluster.ownership_of(kernel)

    def announce(self, kernel: Kernel, action: str) -> None:
        for watcher in self.watchers:
            watcher(kernel=kernel.id, action=action, state=kernel.state.public)
        self._shared.on_event(self.user, kernel.id, action)

    def remedy(self, kernel: Kernel, rule: str | None) -> Remedy:
        return self.quotas.remedy(kernel.record.spec, rule)

    def obstacle_to_sharing(
        self, kernel: Kernel, folder: str, write: bool
    ) -> SpaceKernelsError | None:
        config, spec = self._shared.config.current(), kernel.record.spec
        home = spec.shares[0].home if spec.shares else ""
        return self._folders.obstacle(config, spec, folder, home, write=write)

    async def admit(self, kernel: Kernel) -> None:
        await self._admit(kernel.record.spec)

    async def _admit(self, spec: VmSpec) -> None:
        shared, profile = self._shared, spec.profile
        if shared.paths.system:
            self.quotas.profile(shared.config.current(), profile.name)  # it must still be offered
            quota = self.quotas.quota().memory
            await shared.memory.make_room(profile.memory, quota, self.by_id.values())
        shared.memory.require_open()

    async def stop_with_draft(
        self, kernel: Kernel, *, may_give_up: bool = False
    ) -> SpaceKernelsError | None:
        """Like `stop`, but a draft is kept first. Gives the warning about that."""
        warning = None
        try:
            warning = await self._drafts.keep(kernel)
        except SpaceKernelsError as error:
            if kernel.state is not State.STOPPED and not (
                may_give_up and kernel.id in self._unsaved_drafts
            ):
                self._unsaved_drafts.add(kernel.id)
                raise SpaceKernelsError(
                    f"Kernel {kernel.id} stays, since its draft was not kept: {error.cause}",
                    f"Apply the draft, or give it up with: space-kernels stop {kernel.id}",
                ) from error
        if warning:
            log.warning("%s", warning)
            self.announce(kernel, "draft_kept")
        self._unsaved_drafts.discard(kernel.id)
        await self.stop(kernel)
        return warning

    async def stop(self, kernel: Kernel) -> None:
        """End a kernel for good. Only its named snapshots remain."""
        await kernel.stop()
        if self.by_id.get(kernel.id) is kernel:
            del self.by_id[kernel.id]
            self._shared.config.release(kernel.record.spec.profile.name)
            self.announce(kernel, "stopped")
            self._ended.append(kernel)
            self.cluster.ending(kernel)
            self._recording_ends.soon()
            await self.ends_recorded()

    async def ends_recorded(self) -> None:
        await self._recording_ends.done(0)

    async def _record_ends(self) -> None:
        while self._ended:
            if (kernel := self._ended[0]).machine.on_record:
                await asyncio.to_thread(self.storage.end, kernel.record)
            if kernel.machine.on_record or kernel.output.is_open:
                self.cleanup.soon()
            await self.cluster.ended(kernel)
            del self._ended[0]

    # What the user calls.

    def open_to(self, caller: Caller, kernel: Kernel) -> None:
        """Make sure that the caller's processes can connect to it. The admin's always can."""
        if caller.user is not None and kernel.record.owner != caller.uid:
            kernel.record.owner = caller.uid
            kernel.relay.sockets.give_to(caller.uid)
        kernel.relay.sockets.advertise()

    def _new(self, id: str, key: str, spec: VmSpec, owner: int | None) -> Kernel:
        if id in self.by_id or any(id == each.id for each in self._ended):
            raise SpaceKernelsError(f"The kernel id {id!r} is taken.", "Use another.")
        self.quotas.require_another_kernel(len(self.by_id))
        # Where containers give all users one uid, the folder's name is what keeps them apart.
        folder = secrets.token_hex(12 if self._shared.paths.system else 4)
        return self.add(Record(id, key, folder, time.time(), spec, owner=owner))

    async def start(
        self,
        caller: Caller,
        config: Config,
        call: calls.Start,
        attachment: Attachment,
        progress: Progress,
    ) -> Kernel:
        limits, offered = call.limits or calls.Limits(), self.quotas.profile(config, call.profile)
        profile = permissions.narrowed(offered, limits, site_of(config.network))
        share = await self._folders.workspace(config, profile, call.launch)
        mounts = await self._folders.mounts(config, profile, call.launch)
        pool = await self._shared.pools.get(config, offered, progress)
        template, ceiling = pool.template, None if limits.allow is None else profile.allow
        spec = _spec(template, profile, share=share, mounts=mounts, ceiling=ceiling)
        undo = profile_change.wants_undo(profile, call.undo, call.launch.env)
        settings, labels = config.made_in_code.get(profile.name, ""), dict(call.labels or {})
        spec = replace(spec, configured=profile, limits=call.limits, undo=undo, settings=settings)
        if call.name is not None:
            taken = (each.record.labels for each in self.by_id.values())
            labels[calls.NAME] = naming.checked_name(call.name, taken)
        kernel = self._new(call.kernel, call.key, spec, caller.uid if self.user else None)

        async def from_pool() -> tuple[Sandbox, Template, VmSpec]:
            return await pool.take(), template, kernel.record.spec

        kernel.record.labels, kernel.record.lasting = labels, call.lasting
        kernel.machine.variables = call.variables
        kernel.record.may_have_comms = False
        kernel.attach(attachment)
        try:
            await kernel.launch(call.launch, from_pool)
        except BaseException:
            await self.stop(kernel)
            raise
        return kernel

    def _configured(self, config: Config, spec: VmSpec) -> Profile:
        """Its profile as it is now, within the limits that it was started with."""
        offered, site = self.quotas.profile(config, spec.profile.name), site_of(config.network)
        limits = permissions.fitted(spec.limits or calls.Limits(), offered, site)
        return permissions.narrowed(offered, limits, site)

    async def _follow(self, launch: calls.Launch, spec: VmSpec) -> tuple[VmSpec, str | None]:
        try:
            config = self._shared.config.checked() if self.user is None else self.storage.config()
            now = self._configured(config, spec)
            if spec.configured and spec.configured != now:
                profile = profile_change.followed(spec.profile, spec.configured, now)
                planned = await self._folders.replanned(config, spec, profile, launch)
                spec = replace(planned, configured=now)
        except SpaceKernelsError as error:
            return spec, f"This kernel has kept its profile as it was. {error}"
        behind = profile_change.left_behind(spec.profile, now)
        image = Library(self._shared.paths.images).find(now.image) if spec.image else None
        if image and image.id != spec.image and "image" not in behind:
            behind.append("its image was built again")
        return spec, profile_change.needs_new_kernel(now.name, behind) if behind else None

    async def restart(self, kernel: Kernel, call: calls.Restart) -> None:
        async def new_vm() -> tuple[Sandbox, Template, VmSpec]:
            config, old = self._shared.config.current(), kernel.record.spec
            offered = self.quotas.profile(config, old.profile.name)
            pool = await self._shared.pools.get(config, offered, lambda text: None)
            profile = profile_change.in_new_vm(old.profile, offered)
            kept = {name: getattr(old, name) for name in _OUTLAST_THE_VM}
            return await pool.take(), pool.template, _spec(pool.template, profile, **kept)

        launch: calls.Launch | None = call.launch
        if call.as_before:
            require_worker(kernel, "restart but that of its own client")
            launch = folders.as_first_launched(kernel.record.spec, call.launch)
        kernel.machine.variables |= call.variables
        follow = functools.partial(self._follow, launch) if launch else None
        await kernel.launch(call.launch, new_vm, follow, call.as_before)

    async def share(self, kernel: Kernel, call: calls.Share) -> str:
        config, spec = self._shared.config.current(), kernel.record.spec
        new = await self._folders.added(config, spec, call.folder, call.launch, write=call.write)
        await kernel.change_folders(lambda spec: folders.with_share(spec, new))
        return new.root

    async def stop_by_id(self, prefix: str) -> SpaceKernelsError | None:
        if (id := self._resolve(prefix)) in self.by_id:
            await (kernel := self.by_id[id]).ownership.fetch()
            return await self.stop_with_draft(kernel, may_give_up=True)
        await asyncio.to_thread(self.storage.table.end_damaged, id)
        self.set_aside.pop(id, None)
        self.cleanup.soon()
        return None

    async def snapshots(self, kernel: str | None) -> list[Summary]:
        found = await asyncio.to_thread(self.storage.snapshots)
        if kernel is None:
            return found
        kernel_id = resolve_id(
            self._called(kernel), [*self.by_id, *(each.kernel for each in found)]
        )
        return [each for each in found if each.kernel == kernel_id]

    @contextlib.contextmanager
    def using(self, snapshot: Summary) -> Iterator[None]:
        self._wanted.append(snapshot.id)
        try:
            yield
        finally:
            self._wanted.remove(snapshot.id)

    async def roll_back(self, kernel: Kernel, call: calls.Rollback) -> str:
        target = resolve_snapshot(call.snapshot, await self.snapshots(kernel.id))
        with self.using(target):
            return await kernel.roll_back(target, interrupt=call.interrupt)

    async def with_draft(self, prefix: str, work: Work[T]) -> T:
        try:
            kernel = self.find(prefix)
        except NotFound:
            if not (kept := [each for each in await self.snapshots(prefix) if each.name == DRAFT]):
                raise
            with self.using(kept[-1]):
                return await self._drafts.of_snapshot(kept[-1], work)
        return await self._drafts.of_kernel(kernel, work)

    async def fork(self, caller: Caller, call: calls.Fork) -> list[Kernel]:
        if call.snapshot is None:
            origin = await self.find(call.kernel).checkpoint()
        else:
            origin = resolve_snapshot(call.snapshot, await self.snapshots(call.kernel))
        parent = self.by_id.get(origin.kernel)
        cache = parent.machine.cache if parent and parent.resident else None
        owner = caller.uid if caller.user else parent.record.owner if parent else None
        # Several forks share the pages of one decrypted copy.
        servers = self._shared.page_servers if call.count == 1 else None
        with self.using(origin):
            async with restorable(self.storage, origin.id, servers, cache) as source:
                spec = self.cluster.host.localised(source.meta.spec)
                if parent and parent.record.spec.template == spec.template:
                    spec = parent.record.spec  # with the rules that hold now
                spec = permissions.as_draft(spec) if call.draft else spec
                return await self._start_forks(source, spec, origin, call, owner)

    async def _start_forks(
        self, source: Restorable, spec: VmSpec, origin: Summary, call: calls.Fork, owner: int | None
    ) -> list[Kernel]:
        forks: list[Kernel] = []
        try:
            for _ in range(call.count):
                forks.append(self._new(str(uuid.uuid4()), secrets.token_hex(16), spec, owner))
                # Until all have started nobody knows their ids, so they end with this daemon.
                forks[-1].record.client = identity(os.getpid())
                await forks[-1].start_as_fork(source, origin.created, interrupt=call.interrupt)
            lasting = [replace(fork.record, lasting=True, client="") for fork in forks]
            await asyncio.to_thread(self.storage.table.put, *lasting)
        except BaseException:
            await asyncio.gather(*map(self.stop, forks), return_exceptions=True)
            raise
        for fork in forks:
            fork.record.lasting, fork.record.client = True, ""
            fork.ownership.changed()
        return forks

    # What the daemon calls.

    async def drain(self) -> dict[str, SpaceKernelsError]:
        """Suspends every kernel. Gives those that could not be saved, which keep their VMs."""
        kernels = list(self.by_id.values())
        results = await asyncio.gather(
            *(kernel.apply(Event.DRAIN) for kernel in kernels), return_exceptions=True
        )
        return {
            kernel.id: explain(result)
            for kernel, result in zip(kernels, results, strict=True)
            if isinstance(result, Exception) and kernel.state is not State.STOPPED
        }

    async def close(self) -> None:
        """Call this after `drain`."""
        await self.cluster.close()
        await asyncio.gather(*(kernel.leave() for kernel in self.by_id.values()))
        await self.cleanup.close()
        self._recording_ends.cancel()
