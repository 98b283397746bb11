"""A user's kernel: addresses and a key that stay, in front of a process and a VM that may not."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol

from space_kernels.daemon.cluster.ownership import Keeper, Need
from space_kernels.daemon.kernel import notices
from space_kernels.daemon.kernel.clients import Front
from space_kernels.daemon.kernel.lifecycle import Event, State, Step, plan
from space_kernels.daemon.kernel.machine import Body, NewSandbox
from space_kernels.daemon.kernel.reactions import Reactions
from space_kernels.daemon.kernel.timers import Caretaker
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage.formats import Record, RunningVm
from space_kernels.daemon.storage.user_storage import UNDO, Archive
from space_kernels.daemon.vm.adoption import NoteFile
from space_kernels.daemon.vm.snapshot import Unpacked, unpacked
from space_kernels.daemon.workspace.local import Launch, Workspaces
from space_kernels.egress.rules import Rule
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.store import Summary

if TYPE_CHECKING:
    from space_kernels.daemon.cluster.discovery import Roaming
    from space_kernels.daemon.users.quotas import Allowance

_NEEDS = {Event.RESUME: Need.RUN, Event.CHECKPOINT: Need.RECORD}
_ARRIVALS = {State.RUNNING: "resumed", State.PAUSED: "paused", State.SUSPENDED: "suspended"}
log = logging.getLogger(__name__)


class Home(Protocol):
    user: str | None
    archive: Archive
    networks: Networks
    workspaces: Workspaces
    roaming: "Roaming"
    allowance: "Allowance"

    def announce(self, kernel: "Kernel", action: str) -> None: ...

    async def clear_up_after(self, kernel: "Kernel") -> None:
        """It has exited, with no client to restart it."""


class Kernel:
    def __init__(self, record: Record, home: Home) -> None:
        self.record, self.id, self._home = record, record.id, home
        self.reactions = reactions = Reactions(self)
        self.body = Body(record, home.archive, home.networks, home.workspaces, reactions.blocked)
        self.front = Front(record, home.archive.paths.sockets, reactions)
        self.relay = self.front.relay
        self.state = State.SUSPENDED if record.snapshot else State.RUNNING
        self.asleep = self.state is State.SUSPENDED  # its clients' messages are being held
        self.run = 0  # counts the processes, so that news of an old one is not taken for the new
        self.exit_code: int | None = None
        self.on_exit: Callable[[int, int], None] | None = None  # set while a client has the lease
        self.client: int | None = None  # that client's pid
        self.closing = False  # the daemon is closing, so nothing may wake it
        self.stopped = asyncio.Event()
        self.caretaker = Caretaker(self)
        self.keeper = Keeper(self, home.roaming)
        self.body.on_vmm = self.keeper.leash.add
        self.is_starting = not record.snapshot
        self._note = NoteFile(home.archive.paths, record)
        self._lock = asyncio.Lock()
        self._launching = self._admitted = self.is_stopping = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        sandbox = self.body.sandbox
        return self.relay.has_work or bool(sandbox and sandbox.runs_rewound_cell)

    @property
    def needs_its_client(self) -> bool:
        """Whether its cell waits for input, or for files that went with the client."""
        files = self.body.sandbox.files if self.body.sandbox else None
        return self.front.awaits_input or bool(files and files.waiting)

    @property
    def resident(self) -> bool:
        """Whether it has a VM, or has been promised the memory for one."""
        return self._admitted or self.body.sandbox is not None

    @property
    def idle_since(self) -> float | None:
        return None if self.busy or self._admitted else self.caretaker.last_used

    async def _admit(self) -> None:
        if not self.resident:
            await self._home.allowance.admit(self)
            self._admitted = True  # until the end of this turn

    @contextlib.asynccontextmanager
    async def _turn(
        self, need: Need = Need.RUN, *, alive: bool = True, note: bool = True
    ) -> AsyncIterator[None]:
        async with self.keeper.holding(need), self._lock:
            if alive or self.stopped.is_set():
                self._require_alive()
            self.keeper.confirm(need)
            try:
                yield
            except (OSError, EOFError) as error:
                raise SpaceKernelsError(
                    f"The kernel's VM could not be saved or restored: {error}.",
                    "Check the free disk space and memory, and run `space-kernels doctor`.",
                ) from error
            finally:
                self._admitted = False
                if note:
                    self.update_note()

    def update_note(self) -> None:
        sandbox, body = self.body.sandbox, self.body
        if not sandbox or not sandbox.has_process or self.exit_code is not None or self._launching:
            self._note.remove()
            return
        paused = self.state is State.PAUSED and not self.keeper.paused_it
        vm = sandbox.vm.process.folder.name
        user, names = self._home.user, body.uplink.names
        self._note.write(RunningVm(self.record, user, vm, body.program, paused, self.client, names))

    def may_be_allowed(self, rule: str | None) -> bool:
        try:
            return self._home.allowance.standing_of(self, rule)["allowable"]
        except SpaceKernelsError:  # the config is broken
            return False

    def announce(self, action: str) -> None:
        self._home.announce(self, action)

    def _require_alive(self) -> None:
        if self.stopped.is_set() or self.exit_code is not None:
            raise SpaceKernelsError("The kernel has exited.", "Restart it, or start a new one.")

    def in_background(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def launch(self, launch: Launch, new_sandbox: NewSandbox) -> None:
        """Start the kernel, or restart it: a new process in the same VM, so the disk is kept."""
        # The note of a new kernel waits for its lease, which would only write it again.
        async with self._turn(alive=False, note=not self.is_starting):
            try:
                await self._apply(Event.RESUME, serve=False)
                await self._new_process(launch, new_sandbox)
            except Exception:
                if self.record.snapshot:  # the client will give up, which must not delete it
                    self.record.lasting = True
                    await self._drop_to_snapshot()
                raise
            self.run, self.exit_code = self.run + 1, None
            self.relay.sockets.advertise()
            self.relay.forget_shutdown_requests()
            self._serve_clients()
            if self.record.snapshot:
                self.reactions.worked()
            self._started()

    def _started(self) -> None:
        self.is_starting = False
        self.announce("started")

    async def _new_process(self, launch: Launch, new_sandbox: NewSandbox) -> None:
        self._hold_clients(asleep=False)
        self.relay.forget_unanswered()
        self.front.forget_notices()
        self._launching = True
        self._note.remove()
        try:
            replaced = await self.body.replace_process()
            if not replaced and self.record.snapshot:  # an older disk is better than none
                await self._restore_latest()
                replaced = await self.body.replace_process()
            if not replaced:
                await self._admit()
                await self.body.adopt_clone(*await new_sandbox())
            await self.body.claim(launch.cwd, launch.env, first=not replaced)
        finally:
            self._launching = False

    async def _drop_to_snapshot(self) -> None:
        self.caretaker.rest()
        self._hold_clients(asleep=True)
        await self.body.discard()
        self.state = State.SUSPENDED
        self.announce("suspended")

    def plan(self, event: Event) -> tuple[tuple[Step, ...], State]:
        return plan(self.state, event, busy=self.busy, needs_its_client=self.needs_its_client)

    async def apply(self, event: Event, name: str | None = None) -> Summary | None:
        async with self._turn(_NEEDS.get(event, Need.NOTHING)):
            return await self._apply(event, name)

    async def _apply(
        self, event: Event, name: str | None = None, *, serve: bool = True
    ) -> Summary | None:
        if Step.CAPTURE in self.plan(event)[0]:
            await self.body.prepare_to_save()
            self._require_alive()
        steps, state = self.plan(event)  # a cell may have come meanwhile
        summary = None
        try:
            for step in steps:
                match step:
                    case Step.HOLD_CLIENTS:
                        self._hold_clients(asleep=True)
                    case Step.FREEZE:
                        await self.body.freeze()
                    case Step.CAPTURE:
                        await self.body.capture(busy=self.busy, last=state is State.SUSPENDED)
                    case Step.THAW:
                        await self.body.thaw()
                        await self.body.set_clock()
                    case Step.STORE:
                        summary = await self.body.store(name)
                        self.keeper.saved()
                    case Step.DISCARD:
                        self.caretaker.rest()
                        await self.body.discard()
                    case Step.RESTORE:
                        await self._restore_latest()
                    case Step.SERVE_CLIENTS if serve:
                        self._serve_clients()
        except Exception:
            await self._carry_on()
            raise
        before, self.state = self.state, state
        if event is Event.CHECKPOINT:
            self.announce("checkpointed")
        elif state is not before and event is not Event.SET_ASIDE:
            self.announce(_ARRIVALS[state])
        return summary

    async def _carry_on(self) -> None:
        """Undo a change of state that failed part of the way."""
        if self.state is State.RUNNING:
            with contextlib.suppress(SpaceKernelsError, OSError, EOFError):  # the VM itself died
                await self.body.thaw()
                self._serve_clients()
                await self.body.set_clock()

    async def _restore_latest(self) -> None:
        record = self.record
        assert record.snapshot
        await self._admit()
        async with unpacked(self._home.archive, record.snapshot) as source:
            await self.body.restore(source, record.saved, exact=record.exact)

    def _hold_clients(self, *, asleep: bool) -> None:
        self.relay.detach()
        self.asleep = asleep

    def _serve_clients(self) -> None:
        sandbox, self.asleep = self.body.live, False
        sandbox.owner = self.reactions
        self.relay.attach(sandbox)
        self.caretaker.restart_idle_time()
        if self.busy:
            self.reactions.worked()
        if sandbox.exit:
            self.reactions.kernel_exited(sandbox.exit.code)

    async def roll_back(self, target: Summary) -> str:
        """Returns the snapshot that undoes it."""
        async with self._turn():
            await self._admit()
            async with unpacked(self._home.archive, target.id, self.body.shelf) as source:
                was_running = self.state is State.RUNNING
                present = await self._apply(Event.SET_ASIDE, UNDO)
                assert present
                try:
                    await self.body.restore(source, target.created, exact=False)
                except Exception:
                    if was_running:
                        await self._apply(Event.RESUME)
                    raise
            self.state = State.RUNNING
            self.fell_back("A rollback was asked for")
            self._serve_clients()
            self.announce("rolled_back")
            return present.id

    async def start_as_fork(self, source: Unpacked, saved: float) -> None:
        async with self._turn():
            await self._admit()
            await self.body.restore(source, saved, exact=False, fork=True)
            self._serve_clients()
            self._started()

    def adopt(self, note: RunningVm) -> "asyncio.Task[None]":
        self.state, self.asleep, self.is_starting = State.RUNNING, False, False
        self._admitted, self.client = True, note.client
        return self.in_background(self._adopt(note))

    async def _adopt(self, note: RunningVm) -> None:
        async with self._turn(Need.NOTHING):
            try:
                await self.keeper.regain(note.vm)
                await self.body.take_over(note)
                if note.paused:
                    await self._apply(Event.PAUSE)
                else:
                    await self.relay.clients_reconnected()
                    self._serve_clients()
                    self.reactions.worked()
            except (SpaceKernelsError, OSError, EOFError) as error:
                log.warning("Kernel %s was not adopted: %s", self.id, error)
                await self._lose_vm("Its daemon or its host stopped.")

    async def add_rule(self, rule: Rule, *, allow: bool) -> None:
        await self.body.uplink.require_network()
        async with self.keeper.holding(Need.RECORD):
            self.body.uplink.add_rule(rule, allow=allow)  # at once, even during a snapshot
            await self.remember()

    async def remember(self) -> None:
        """Make a change to the record last."""
        async with self._turn(Need.RECORD, alive=False):
            if self.body.on_record:
                await asyncio.to_thread(self.body.put_on_record)

    async def follow_move(self, old: str, new: str) -> None:
        share = self.record.blueprint.share
        need = Need.RECORD if share and share.moved(old, new) != share else Need.NOTHING
        async with self._turn(need, alive=False):
            await self.body.follow_move(old, new)

    async def forward(self, guest_port: int, host_port: int) -> int:
        await self.body.uplink.require_network()
        async with self._turn():
            await self._apply(Event.RESUME)
            return await self.body.uplink.forward(guest_port, host_port)

    async def stop(self, *, keep: bool = False) -> None:
        """With `keep`, the next daemon carries on with it, and clients are told nothing."""
        self.is_stopping = True
        if not keep:
            self.ended(-signal.SIGKILL, "The kernel was stopped.")
        if self._launching and self.body.sandbox:
            await self.body.sandbox.destroy()  # ends the launch that holds the lock
        async with self._lock:
            self.caretaker.rest()
            await self.body.discard()
            self._note.remove()
            if not self.stopped.is_set():
                self.relay.close(keep=keep)
                self.stopped.set()

    def ended(self, code: int, reason: str) -> None:
        if self.exit_code is None:
            self.exit_code = code
            self.caretaker.rest()
            self.relay.detach()
            self.relay.fail_sent("KernelDied", reason)
            self._note.remove()
            if self.on_exit:
                self.on_exit(self.run, code)
            elif not (self.is_starting or self.is_stopping):
                self.in_background(self._home.clear_up_after(self))

    def fell_back(self, cause: str) -> None:
        """Tell the clients that all since the kernel's snapshot is undone."""
        text = notices.rewound(cause, self.record.saved)
        self.relay.fail_sent("KernelRewound", text)
        self.front.tell_next_cell(text)

    async def recover_from(self, error: SpaceKernelsError) -> None:
        async with self._lock:
            if not (self.body.sandbox and self.body.sandbox.failure is error):
                return
            log.warning("Kernel %s lost its VM: %s", self.id, error)
            await self._lose_vm(error.cause)

    async def _lose_vm(self, cause: str) -> None:
        self._note.remove()
        if not self.record.snapshot:
            self.ended(1, f"{cause} A restart gives a new VM with an empty disk.")
            await self.body.discard()
            self.state, self.asleep = State.RUNNING, False
            return
        await self._drop_to_snapshot()
        self.fell_back(cause.rstrip("."))
        if self.relay.has_held:
            self.reactions.wanted()

    async def give_up(self, name: str, *, even_if_suspended: bool) -> str | None:
        """Another host has the kernel. Gives the snapshot of what was only here, if anything."""
        async with self._lock:
            if self.body.sandbox and (self.body.sandbox.failure or self.exit_code is not None):
                await self._drop_to_snapshot()
            saved = None
            if self.body.sandbox or (even_if_suspended and self.record.snapshot):
                saved = await self._apply(Event.SET_ASIDE, name)
            await self._drop_to_snapshot()
            self._note.remove()
            return saved.id if saved else None

    async def return_to_snapshot(self) -> None:
        """After a crash that no client is there to see."""
        async with self._lock:
            if self.exit_code is not None and not (self.on_exit or self.is_stopping):
                code, self.exit_code = self.exit_code, None
                await self._lose_vm(f"It exited with status {code}.")
