"""A kernel's VM through its life: made, restarted, frozen, stored and brought back.

Only one of these methods may run at a time. `Kernel` sees to that, and decides which.
"""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from space_kernels.daemon.kernel.egress import Uplink
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage.formats import Record, RunningVm, SnapshotMeta
from space_kernels.daemon.storage.user_storage import Archive
from space_kernels.daemon.templates.templates import Template
from space_kernels.daemon.vm import adoption, snapshot
from space_kernels.daemon.vm.kernel_setup import HOME, Startup, guest_key, passed_environment
from space_kernels.daemon.vm.memory_cache import Shelf
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.vm.snapshot import Capture, Unpacked
from space_kernels.daemon.workspace.local import Workspaces, unless_abandoned
from space_kernels.egress.decisions import OnBlocked
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.store import Summary
from space_kernels.vmm.base import Vmm
from space_kernels.vmm.process import Process

NewSandbox = Callable[[], Awaitable[tuple[Sandbox, Template]]]
_KILL_SECONDS = 60
_BRIEF_SECONDS = 30
log = logging.getLogger(__name__)


class Body:
    def __init__(
        self,
        record: Record,
        archive: Archive,
        networks: Networks,
        workspaces: Workspaces,
        on_blocked: OnBlocked,
    ) -> None:
        self.record, self._archive, self._networks = record, archive, networks
        self._workspaces = workspaces
        self.uplink = Uplink(record, archive, networks, on_blocked)
        self.sandbox: Sandbox | None = None
        self.template: Template | None = None  # while the VM is the clone that it began as
        self.shelf = Shelf()
        self.program = ""  # that runs the VM
        self.on_vmm: Callable[[Process], None] = lambda process: None  # before it serves anyone
        self.has_moved = False  # from another host, whose relay knew of any running cell
        self.on_record = record.snapshot is not None
        self.frozen_for = 0.0  # the last freeze, in seconds
        self._frozen_at: float | None = None
        self._captured: Capture | None = None
        self._adopted_on: Vmm | None = None

    @property
    def live(self) -> Sandbox:
        if not self.sandbox or self.sandbox.failure:
            raise SpaceKernelsError("The kernel's VM is gone.", "Restart the kernel.")
        return self.sandbox

    def _startup(self, sandbox: Sandbox) -> Startup:
        return Startup(sandbox, self.record.blueprint.kernel, self.record.blueprint.profile)

    async def _serve_files(self, sandbox: Sandbox) -> None:
        if share := self.record.blueprint.share:
            files = await self._workspaces.serve(share, sandbox.connection)
            if old := sandbox.files:
                old.close()
                await old.drain()
            sandbox.files = files
            if sandbox.failure:
                files.close()
            files.pump()

    async def follow_move(self, old: str, new: str) -> None:
        """The host renamed a folder, which may be the workspace or above it."""
        blueprint = self.record.blueprint
        if not blueprint.share or (share := blueprint.share.moved(old, new)) == blueprint.share:
            return
        self.record.blueprint = msgspec.structs.replace(blueprint, share=share)
        if self.on_record:
            await asyncio.to_thread(self.put_on_record)
        if self.sandbox:
            await self._serve_files(self.sandbox)

    async def adopt_clone(self, sandbox: Sandbox, template: Template) -> None:
        self.sandbox, self.template, self.program = sandbox, template, str(template.vmm.program)
        self.on_vmm(sandbox.vm.process)
        await self._serve_files(sandbox)
        await self.uplink.switch_to(await self.uplink.prepare(sandbox))

    async def take_over(self, note: RunningVm) -> None:
        """Carry on with the VM that the last daemon left running."""
        paths, blueprint = self._archive.paths, self.record.blueprint
        try:
            vmm = await asyncio.to_thread(adoption.open_vmm, note)
            self.sandbox = sandbox = await adoption.take_over(note, vmm, paths, self._networks)
        except BaseException:
            await asyncio.to_thread(adoption.clear, paths.vms / note.vm)
            raise
        self.program, self._adopted_on = note.program, vmm
        sandbox.session, sandbox.key = self.record.session, guest_key(blueprint.kernel)
        await self._serve_files(sandbox)
        await self.uplink.switch_to(await self.uplink.prepare(sandbox, note.names))

    async def replace_process(self) -> bool:
        """False if the VM is past that, in which case it is gone."""
        if not (sandbox := self.sandbox):
            return False
        sandbox.owner = None
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    sandbox.order("signal", number=signal.SIGKILL), _KILL_SECONDS
                )
            await sandbox.until(lambda: not sandbox.has_process or None, _KILL_SECONDS)
            if sandbox.failure:
                raise sandbox.failure
        except SpaceKernelsError as error:
            log.warning("Kernel %s gets a new VM: %s", self.record.id, error.cause)
            await self.discard()
            return False
        await self._startup(sandbox).start()
        await self._startup(sandbox).individualise()
        return True

    async def claim(self, cwd: str, client_env: Mapping[str, str], *, first: bool) -> None:
        blueprint, sandbox = self.record.blueprint, self.live
        cwd = await self._workspaces.cwd(blueprint.share, cwd) if blueprint.share else HOME
        provided = await self.uplink.variables()
        env = {name: value for name, value in provided.items() if name not in blueprint.profile.env}
        env |= passed_environment(blueprint.profile, client_env)
        share = blueprint.share.root if blueprint.share and first else None
        # Only a folder further down can turn out to be hidden, which should fail the start itself.
        startup, is_sure = self._startup(sandbox), first and cwd == (share or HOME)
        claim = startup.claim_ahead(env, share) if is_sure else startup.claim(cwd, env, share)
        await unless_abandoned(claim, sandbox.files)
        self.record.session = sandbox.session
        blueprint.kernel_info.update(sandbox.kernel_info)

    async def prepare_to_save(self) -> None:
        """The slow parts of a snapshot that need no frozen VM."""
        sandbox = self.live
        await asyncio.to_thread(self._pin, sandbox)
        if self._frozen_at is None:
            # Not needed to resume, but it makes the disk whole on its own, for export.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(sandbox.order("flush"), _BRIEF_SECONDS)

    def _pin(self, sandbox: Sandbox) -> None:
        self._archive.store(writing=True)
        if template := self.template:
            self.put_on_record()  # first, so that no pin is ever without a record
            self._archive.pins.pin(template.folder, template.vmm)
            if not sandbox.parent and sandbox.vm.writes_diffs:
                sandbox.parent = self._archive.base_of(template.folder)
        elif vmm := self._adopted_on:
            self.put_on_record()
            templates = self._archive.paths.templates
            self._archive.pins.pin(templates / self.record.blueprint.template, vmm)

    def put_on_record(self) -> None:
        self._archive.records.put(self.record)
        self.on_record = True

    async def freeze(self) -> None:
        with contextlib.suppress(SpaceKernelsError):
            await self.live.catch_up(_BRIEF_SECONDS)
        self._frozen_at = time.monotonic()
        self.live.connection.close()  # a snapshot resets vsock without telling this end
        await self.live.vm.pause()

    async def thaw(self) -> None:
        if (frozen_at := self._frozen_at) is not None:
            await self.live.vm.resume()
            self._frozen_at, self.frozen_for = None, time.monotonic() - frozen_at
            self.live.connection.open(self.live.vm.dial)

    async def set_clock(self) -> None:
        with contextlib.suppress(TimeoutError):  # a stuck guest must not hold up a stop
            await asyncio.wait_for(self.live.order("nothing", set_clock=True), _BRIEF_SECONDS)

    async def capture(self, *, busy: bool, last: bool) -> None:
        moment = SnapshotMeta(self.record.blueprint, busy, self.uplink.names)
        self._captured = await snapshot.capture(self.live, moment, last=last)

    async def store(self, name: str | None) -> Summary:
        summary = await asyncio.to_thread(self._store, name)
        self._archive.saved(summary, self._archive.quota())
        return summary

    def _store(self, name: str | None) -> Summary:
        record, store = self.record, self._archive.store(writing=True)
        captured, self._captured = self._captured, None
        if not (captured and self.sandbox):
            assert record.snapshot
            return snapshot.copy_snapshot(store, record.snapshot, record.id, name)
        summary = snapshot.save(store, self.sandbox, captured, record.id, name)
        record.snapshot, record.saved = summary.id, summary.created
        record.exact = bool(captured.moment.epoch)
        try:
            self.put_on_record()
        except SpaceKernelsError:
            record.exact = False  # the VM will run on
            raise
        return summary

    async def discard(self) -> None:
        sandbox, self.sandbox, self.template, self._frozen_at = self.sandbox, None, None, None
        self._adopted_on = None
        self.shelf.clear()
        await self.uplink.switch_to(None)
        if sandbox:
            await sandbox.destroy()

    async def restore(
        self, source: Unpacked, saved: float, *, exact: bool, fork: bool = False
    ) -> None:
        """Replace the VM, if there is one. It is lost only once the new one answers."""
        record = self.record
        if source.moment.blueprint.template != record.blueprint.template:
            raise SpaceKernelsError(
                "That snapshot is of an earlier kernel with this id.", "Fork it instead."
            )
        sandbox = await source.start(self._networks, exact=exact)
        gateway, before = None, (record.snapshot, record.saved, record.exact)
        try:
            self.on_vmm(sandbox.vm.process)
            gateway = await self.uplink.prepare(sandbox, source.moment.names)
            sandbox.session, sandbox.key = record.session, guest_key(record.blueprint.kernel)
            sandbox.has_process = sandbox.keeps_messages = True
            await self._serve_files(sandbox)
            await sandbox.order("nothing", set_clock=True)
            if fork:
                await self._startup(sandbox).individualise()
                record.session = sandbox.session
            record.snapshot, record.saved, record.exact = source.snapshot, saved, False
            await asyncio.to_thread(self.put_on_record)
        except BaseException:
            record.snapshot, record.saved, record.exact = before
            if gateway:
                await gateway.close()
            await sandbox.destroy()
            raise
        await self.discard()
        self.sandbox, self.program = sandbox, str(source.vmm.program)
        await self.uplink.switch_to(gateway)
        if source.moment.busy and (self.has_moved or not exact):
            sandbox.await_rewound_cell()
        self.has_moved = False
