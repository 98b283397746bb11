"""A kernel's VM through its life: made, restarted, frozen, stored and brought back.

Only one of these methods may run at a time. `Kernel` sees to that, and decides which.
"""

import asyncio
import contextlib
import functools
import logging
import signal
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from space_kernels.base.tasks import explain
from space_kernels.daemon.kernel.activity import Reading
from space_kernels.daemon.kernel.egress import Egress
from space_kernels.daemon.kernel.services import Services
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import Record, Rewinding, RunningVm, SnapshotMeta, VmSpec
from space_kernels.daemon.templates.templates import Template
from space_kernels.daemon.vm import adoption
from space_kernels.daemon.vm.kernel_setup import (
    HOME,
    KernelSetup,
    guest_key,
    in_zone,
    passed_environment,
    place_in,
    showing,
)
from space_kernels.daemon.vm.memory_cache import MemoryCache
from space_kernels.daemon.vm.pager import Pager
from space_kernels.daemon.vm.restore import Restorable, loads_on_demand, restorable
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.vm.snapshot import Capture, Chain, copy_snapshot
from space_kernels.daemon.vm.time_zone import guest_zone
from space_kernels.daemon.workspace.local import Tell, unless_abandoned
from space_kernels.egress.decisions import OnBlocked
from space_kernels.errors import SpaceKernelsError
from space_kernels.history.history import History
from space_kernels.history.recorder import Recorder
from space_kernels.protocol.calls import Launch
from space_kernels.snapshots.store import Summary
from space_kernels.vmm import choice
from space_kernels.vmm.base import Vmm
from space_kernels.vmm.process import Process

_KILL_SECONDS = 60
_BRIEF_SECONDS = 30
log = logging.getLogger(__name__)


class Machine:
    def __init__(
        self,
        record: Record,
        services: Services,
        on_blocked: OnBlocked,
        on_notice: Tell,
        warn: Callable[[str], None],
        on_vm: Callable[[Process], None],
        history: Callable[[], History | None],
        left_running: RunningVm | None,
        on_record: bool,
    ) -> None:
        self._record, self._services, self._on_vm = record, services, on_vm
        self._storage, self._on_notice, self._warn = services.storage, on_notice, warn
        self.egress = Egress(record, self._storage, services.networks, on_blocked)
        self.cache, self._history = MemoryCache(), history
        self._is_outdated = False  # its record has gone back to a snapshot, and the VM is to follow
        self.sandbox: Sandbox | None = None
        self.to_adopt = left_running
        self.warning: str | None = None  # about its VMM
        self.on_record = on_record
        self.frozen_for = 0.0  # the last freeze, in seconds
        self._frozen_at: float | None = None
        self._chain: Chain | None = None
        self._captured: Capture | None = None
        self._vmm: Vmm | None = None
        self._template: Path | None = None  # unless the VM came from a snapshot
        self.variables: dict[str, str] = {}  # its starter's. They are kept out of its record.
        self._note = adoption.NoteFile(self._storage.paths, record)

    @property
    def has_vm(self) -> bool:
        return bool(self.sandbox or self.to_adopt)

    @property
    def is_frozen(self) -> bool:
        return self._frozen_at is not None

    @property
    def exit_code(self) -> int | None:
        """As the guest itself has reported it."""
        return self.sandbox.exit_code if self.sandbox else self._record.exit_code

    @property
    def snapshots_needed(self) -> tuple[str | None, ...]:
        return chain.parent if (chain := self._chain) else None, self._loading

    @property
    def _loading(self) -> str | None:
        if (sandbox := self.sandbox) and sandbox.pager:
            return sandbox.pager.snapshot
        return note.loading if (note := self.to_adopt) else None

    @property
    def _live(self) -> Sandbox:
        if not self.sandbox or self.sandbox.failure:
            raise SpaceKernelsError("The kernel's VM is gone.", "Restart the kernel.")
        return self.sandbox

    def cpu_reading(self) -> Reading:
        now = asyncio.get_running_loop().time()
        if not self.sandbox or self.sandbox.failure:
            return Reading(now, 0, 0.0)
        return Reading(now, self.sandbox.vm.process.pid, self.sandbox.vm.process.cpu_seconds())

    async def runs_commands(self) -> bool:
        if self.sandbox and not self.is_frozen and self._record.spec.agent >= 2:
            with contextlib.suppress(SpaceKernelsError):
                answer, _ = await self.sandbox.work({"op": "count"}, seconds=_BRIEF_SECONDS)
                return bool(answer.get("running"))
        return False

    def _setup(self, sandbox: Sandbox) -> KernelSetup:
        return KernelSetup(sandbox, self._record.spec.kernel, self._record.spec.profile)

    # What the next daemon will find.

    def put_on_record(self) -> None:
        self._storage.table.put(self._record)
        self.on_record = True

    def write_note(self, *, paused: bool, client: int | None) -> None:
        if self.to_adopt:
            self._note.write(replace(self.to_adopt, record=self._record, client=client))
        elif self.sandbox and self._vmm and not self._is_outdated:
            user, vm = self._storage.user, self.sandbox.vm.process.folder.name
            program, names = str(self._vmm.program), self.egress.names
            note = RunningVm(self._record, user, vm, program, paused, client, names, self._loading)
            self._note.write(note)

    def remove_note(self) -> None:
        self._note.remove()

    # Getting a VM, and a process in it.

    def _use(self, chain: Chain, vmm: Vmm, template: Path | None) -> None:
        self.sandbox, self._chain, self._vmm, self._template = chain.sandbox, chain, vmm, template
        self._on_vm(chain.sandbox.vm.process)

    async def _serve_files(self, sandbox: Sandbox) -> None:
        spec, files = self._record.spec, None
        if spec.shares:
            serve = self._services.workspaces.serve
            wrap = functools.partial(Recorder, history=self._history) if spec.undo else None
            files = await serve(spec.shares, spec.agent, sandbox.connection, self._on_notice, wrap)
        await sandbox.serve_files(files)

    async def _connect(self, names: bytes = b"") -> None:
        await self._serve_files(self._live)
        await self.egress.switch_to(await self.egress.prepare(self._live, names))

    async def use_clone(self, sandbox: Sandbox, template: Template, spec: VmSpec) -> None:
        self._use(Chain(sandbox, template.folder), template.vmm, template.folder)
        self.warning, self._record.spec, self._record.snapshot = template.warning, spec, None
        self._record.exact, self._record.exit_code = False, None
        if self.on_record:
            await asyncio.to_thread(self.put_on_record)
        await self._connect()

    async def adopt(self) -> bool:
        """False if the last daemon's VM is gone. After a failure this can be called again."""
        paths, spec, note = self._storage.paths, self._record.spec, self.to_adopt
        assert note
        if not (sandbox := self.sandbox):
            vmm = await asyncio.to_thread(choice.open_vmm, spec.vmm, Path(note.program))
            if not (sandbox := await self._take_over(note, vmm)):
                return False
            template = paths.templates / spec.template
            self._use(Chain(sandbox, template), vmm, template)
        await self.thaw()  # after a suspend that failed
        if not sandbox.failure and await sandbox.vm.is_paused():
            await sandbox.vm.resume()
        with contextlib.suppress(SpaceKernelsError):  # a guest that is slow still holds its work
            await sandbox.greet(_KILL_SECONDS)
        if sandbox.failure:
            return False
        await self._connect(note.names)
        self.egress.reset_lost_connections(sandbox)
        self.to_adopt = None
        return True

    async def _take_over(self, note: RunningVm, vmm: Vmm) -> Sandbox | None:
        spec, services, pager = self._record.spec, self._services, None
        folder = self._storage.paths.vms / note.vm
        async with contextlib.AsyncExitStack() as undo:
            if note.loading:  # first, since the VMM may be waiting for a page
                pager = Pager(services.page_servers, self._storage.store, note.loading, self._warn)
                undo.push_async_callback(pager.close)
                if not await pager.adopt(folder):
                    return None
            if not (found := await adoption.adopt_vm(folder, vmm, spec.shape, services.networks)):
                return None
            undo.pop_all()
        sandbox = Sandbox.adopted(*found, guest_key(spec.kernel), self._record.session)
        sandbox.pager = pager
        return sandbox

    async def replace_process(self) -> bool:
        """False if the VM is past that, in which case it is gone."""
        if not (sandbox := self.sandbox):
            return False
        try:
            await sandbox.order("signal", number=signal.SIGKILL, seconds=_KILL_SECONDS)
            await sandbox.until(lambda: not sandbox.has_process or None, _KILL_SECONDS)
            if sandbox.failure:
                raise sandbox.failure
        except SpaceKernelsError as error:
            log.warning("Kernel %s gets a new VM: %s", self._record.id, error.cause)
            await self.discard()
            return False
        await self._setup(sandbox).restart()
        return True

    async def claim(self, launch: Launch, *, first: bool, as_before: bool) -> None:
        """`as_before` keeps the folder and the variables of the last claim, if the VM had one."""
        spec, sandbox = self._record.spec, self._live
        provided = await self.egress.variables()
        env = {name: value for name, value in provided.items() if name not in spec.profile.env}
        if as_before and (place := await place_in(sandbox)):
            wanted, zone, env = place.cwd, None, place.env | env | self.variables
        else:
            variables, zone = guest_zone(spec, launch.env.get("TZ"), launch.zone)
            env |= {**passed_environment(spec.profile, launch.env), **variables, **self.variables}
            wanted = launch.cwd
        cwd = await self._services.workspaces.cwd(spec.share, wanted) if spec.share else HOME
        riders = in_zone(zone)
        if spec.agent >= 2:
            riders |= {"place": {"cwd": cwd, "env": env}, **showing(spec.shares)}
        # Only a folder further down can turn out to be hidden, which should fail the start itself.
        setup, is_sure = (
            self._setup(sandbox),
            first and cwd == (spec.share.root if spec.share else HOME),
        )
        claim = (setup.claim_ahead if is_sure else setup.claim)(cwd, env, riders)
        await unless_abandoned(claim, sandbox.files)
        info, self._record.session = formats.checked_info(sandbox.kernel_info), sandbox.session
        self._record.spec = replace(self._record.spec, kernel_info=info)

    async def take_spec(self, spec: VmSpec) -> None:
        """With other folders or other settings, but for the same VM."""
        old, self._record.spec = self._record.spec, spec
        if self.on_record:
            await asyncio.to_thread(self.put_on_record)
        if self.sandbox and spec.shares != old.shares:
            await self._serve_files(self.sandbox)

    async def show_folders(self, spec: VmSpec) -> None:
        """After a failure the kernel has the folders that it had."""
        old = self._record.spec
        try:
            await self._live.order("nothing", **showing(spec.shares))
            await self.take_spec(replace(self._record.spec, mounts=spec.mounts))
        except SpaceKernelsError:
            await self.take_spec(replace(self._record.spec, mounts=old.mounts))
            await self._live.order("nothing", **showing(old.shares))
            raise

    # Snapshots.

    async def prepare_to_save(self, *, last: bool) -> None:
        """The slow parts of a snapshot that need no frozen VM."""
        if not self.sandbox:
            return
        await asyncio.to_thread(self._keep_images)
        if self._vmm and loads_on_demand(self._vmm):
            self._services.page_servers.prepare()
        if self._chain and not self.is_frozen:
            await self._chain.disk.prepare(last=last)

    def _keep_images(self) -> None:
        self._storage.store(writing=True)
        if (template := self._template) and self._vmm and self._chain:
            self.put_on_record()  # first, so that no image is ever kept without a record
            self._storage.images.keep(template, self._vmm)
            self._chain.build_on(self._storage.base_of)

    async def freeze(self) -> None:
        if self.sandbox and not self.is_frozen:
            with contextlib.suppress(SpaceKernelsError):
                await self._live.catch_up(_BRIEF_SECONDS)
            began = time.monotonic()
            if self._chain:
                await self._chain.disk.settle()
            self._frozen_at = began
            self._live.connection.close()  # a snapshot resets vsock without telling this end
            await self._live.vm.pause()

    async def thaw(self) -> None:
        if (frozen_at := self._frozen_at) is not None:
            await self._live.vm.resume()
            self._frozen_at, self.frozen_for = None, time.monotonic() - frozen_at
            self._live.connection.open(self._live.vm.dial)
            with contextlib.suppress(SpaceKernelsError):  # a stuck guest must not hold up a stop
                await self._live.order("nothing", set_clock=True, seconds=_BRIEF_SECONDS)

    async def capture(self, *, busy: bool, last: bool) -> float | None:
        """Gives the time of it, unless there is no VM."""
        if not self._chain:
            return None
        names = self.to_adopt.names if self.to_adopt else self.egress.names
        meta = SnapshotMeta(self._record.spec, busy, names)
        self._captured = captured = await self._chain.capture(meta, last=last)
        return captured.taken

    async def store(self, name: str | None) -> Summary:
        async with self._storage.saving:
            return await asyncio.to_thread(self._store, name)

    def _store(self, name: str | None) -> Summary:
        record, store = self._record, self._storage.store(writing=True)
        captured, self._captured = self._captured, None
        if not (captured and self._chain):
            if not record.snapshot:
                raise SpaceKernelsError("The kernel's VM is gone.", "Fork the snapshot instead.")
            return copy_snapshot(store, record.snapshot, record.id, name)
        summary = self._chain.save(store, captured, record.id, name)
        record.snapshot, record.saved = summary.id, summary.created
        record.exit_code = captured.exit_code
        # Exact only once that is on record: after a failure, the VM will run on.
        self._storage.table.put(replace(record, exact=bool(captured.meta.epoch)))
        record.exact, self.on_record = bool(captured.meta.epoch), True
        return summary

    async def commit_to(self, target: Summary, rewinding: Rewinding) -> None:
        """From here on the kernel is at that snapshot, whatever becomes of the daemon."""
        if self.sandbox and self.sandbox.files:
            await self.sandbox.files.drain()
        changes = {"snapshot": target.id, "saved": target.created, "exact": False}
        changes |= {"exit_code": None, "rewinding": rewinding}
        self._is_outdated = True
        try:
            self.remove_note()
            await asyncio.to_thread(self._storage.table.put, replace(self._record, **changes))
        except BaseException:
            self._is_outdated = False
            raise
        for name, value in changes.items():
            setattr(self._record, name, value)

    def open(self, snapshot: str) -> contextlib.AbstractAsyncContextManager[Restorable]:
        return restorable(self._storage, snapshot, self._services.page_servers, self.cache)

    def require_same_template(self, source: Restorable) -> None:
        if source.meta.spec.template != self._record.spec.template:
            raise SpaceKernelsError(
                "That snapshot is of an earlier kernel with this id.", "Fork it instead."
            )

    async def restore(
        self,
        source: Restorable,
        saved: float,
        *,
        exact: bool,
        fork: bool = False,
        interrupt: bool = False,
    ) -> Sandbox:
        """Replace the VM, if there is one. It is lost only once the new one answers."""
        record = self._record
        self.require_same_template(source)
        async with contextlib.AsyncExitStack() as undo:
            frozen = self.sandbox.vm.process if self.sandbox and self.is_frozen else None
            sandbox = await source.start(
                self._services.networks, record.session, self._warn, exact=exact, frozen=frozen
            )
            undo.push_async_callback(sandbox.destroy)
            self._on_vm(sandbox.vm.process)
            if gateway := await self.egress.prepare(sandbox, source.meta.names):
                undo.push_async_callback(gateway.close)
            if interrupt and source.meta.busy:  # before it can get at any file
                await sandbox.order("signal", number=signal.SIGINT)
            await self._serve_files(sandbox)
            await sandbox.greet()
            self.egress.reset_lost_connections(sandbox)
            if showing(source.meta.spec.shares) != showing(record.spec.shares):
                await sandbox.order("nothing", **showing(record.spec.shares))
            if fork:
                await self._setup(sandbox).individualise()
            changes = {"snapshot": source.snapshot, "saved": saved, "exact": False}
            changes |= {"session": sandbox.session, "exit_code": sandbox.exit_code}
            self.remove_note()  # or the next daemon could take the old VM for the new snapshot's
            await asyncio.to_thread(self._storage.table.put, replace(record, **changes))
            undo.pop_all()
        for name, value in changes.items():
            setattr(record, name, value)
        await self.discard()
        self.on_record = True
        template = self._storage.paths.templates / record.spec.template
        self._use(Chain(sandbox, template, source.snapshot), source.vmm, None)
        await self.egress.switch_to(gateway)
        return sandbox

    # Parting with it.

    async def discard(self) -> None:
        """Never fails: whatever is left, the kernel no longer has it."""
        sandbox, note = self.sandbox, self.to_adopt
        self.sandbox = self.to_adopt = self._chain = self._captured = self._frozen_at = None
        self._is_outdated = False
        self.remove_note()
        self.cache.clear()
        try:
            async with contextlib.AsyncExitStack() as stack:
                if sandbox:
                    stack.push_async_callback(sandbox.destroy)
                elif note:
                    folder = self._storage.paths.vms / note.vm
                    stack.push_async_callback(asyncio.to_thread, adoption.clear, folder)
                await self.egress.switch_to(None)
        except Exception as error:
            log.warning("Kernel %s left part of its VM: %s", self._record.id, explain(error))

    async def leave(self) -> None:
        """The VM runs on, for the next daemon to adopt."""
        self.cache.clear()
        if self.sandbox:
            self.sandbox.let_go()
            if self.sandbox.pager:
                await self.sandbox.pager.close()
        await self.egress.switch_to(None)
