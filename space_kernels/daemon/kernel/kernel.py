"""A user's kernel: addresses and a key that stay, in front of a process and a VM that may not.

Work on its VM takes turns. An exit or a stop does not wait for one, so a turn that ends looks its
event up again, under the state that it then finds.
"""

import asyncio
import contextlib
import functools
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from space_kernels.base.tasks import Job, explain, spawn
from space_kernels.daemon.kernel import activity, lifecycle, notices
from space_kernels.daemon.kernel.clients import Clients
from space_kernels.daemon.kernel.kept_output import KeptOutput
from space_kernels.daemon.kernel.lifecycle import AUTOMATIC, Event, Facts, State, Step
from space_kernels.daemon.kernel.machine import Machine
from space_kernels.daemon.kernel.ownership import Need, Ownership
from space_kernels.daemon.kernel.services import Services
from space_kernels.daemon.kernel.timers import Timers
from space_kernels.daemon.kernel.undo import Undo
from space_kernels.daemon.storage.formats import Record, Rewinding, RunningVm, VmSpec
from space_kernels.daemon.storage.user_storage import UNDO
from space_kernels.daemon.templates.templates import Template
from space_kernels.daemon.vm.restore import Restorable
from space_kernels.daemon.vm.sandbox import GuestCrashed, Sandbox
from space_kernels.egress.decisions import FAILED, WARNED, Decision, Remedy
from space_kernels.egress.inbound import Join
from space_kernels.egress.rules import Rule
from space_kernels.errors import SpaceKernelsError
from space_kernels.history.events import Cause
from space_kernels.history.rewind import Report
from space_kernels.link.jupyter import Message
from space_kernels.link.streams import Stream
from space_kernels.protocol.calls import ROLLBACK, SERVER, Launch
from space_kernels.relay.lost_requests import is_idle
from space_kernels.snapshots.store import Summary
from space_kernels.vmm.process import identity

NewVm = Callable[[], Awaitable[tuple[Sandbox, Template, VmSpec]]]
# Gives a restarting kernel's spec under today's profile, and what its user should know of that.
Follow = Callable[[VmSpec], Awaitable[tuple[VmSpec, str | None]]]
_NEEDS = {Event.RESUME: Need.RUN, Event.CHECKPOINT: Need.RECORD}
_EXITED = "The kernel has exited.", "Restart it, or roll it back."
log = logging.getLogger(__name__)


class Owner(Protocol):
    """The one maker of kernels."""

    def ownership_of(self, kernel: "Kernel") -> Ownership: ...

    def announce(self, kernel: "Kernel", action: str) -> None: ...

    def remedy(self, kernel: "Kernel", rule: str | None) -> Remedy: ...

    def obstacle_to_sharing(
        self, kernel: "Kernel", folder: str, write: bool
    ) -> SpaceKernelsError | None: ...

    async def admit(self, kernel: "Kernel") -> None:
        """Returns once there is room for its VM, or raises."""

    async def stop_with_draft(self, kernel: "Kernel") -> object: ...


@dataclass(eq=False)
class Attachment:
    """The client that a kernel ends with, or suspends without if it is lasting."""

    pid: int  # 0 if it is out of sight
    # Told a process's number and its exit code, or None if a rollback brought it back.
    # Without this, it is the last daemon's client, which has yet to call this one.
    report: Callable[[int, int | None], None] | None = None


class Kernel:
    def __init__(
        self,
        record: Record,
        services: Services,
        owner: Owner,
        running: RunningVm | None,
        on_record: bool,
    ) -> None:
        self.record, self.id, self._services, self._owner = record, record.id, services, owner
        self.state = lifecycle.first_state(record.snapshot, record.exit_code, bool(running))
        self.run = 0  # counts the processes, so that news of an old one is not taken for the new
        self.stopped = asyncio.Event()
        self._cause: Event | None = None  # of its state
        self._exit_code = record.exit_code or 0
        self._attachment: Attachment | None = None
        self._lock = asyncio.Lock()
        self._admitted = False  # it has been promised memory, until the end of this turn
        self._signals: list[int] = []  # for when it has woken
        self._waking = Job(f"Waking kernel {self.id}", self._wake)
        self._timers = Timers(
            record.spec.profile, self.save_unasked, self._runs_a_cell, self._cpu_at_work
        )
        self.ownership = ownership = owner.ownership_of(self)
        self.machine = Machine(
            record,
            services,
            self._blocked,
            lambda notice: self.clients.file_differs(notice),
            lambda text: self.clients.tell(notices.MEMORY, text),
            ownership.vm_started,
            lambda: self.undo.history,
            running,
            on_record,
        )
        sockets, asleep = services.storage.paths.sockets, self.state is not State.STARTING
        self.clients = Clients(record, sockets, self, asleep=asleep)
        self.relay = self.clients.relay
        self.undo: Undo = Undo(
            record,
            services,
            self.machine.egress,
            self._point_between_requests,
            functools.partial(self.clients.tell, notices.UNDO),
        )
        histories = services.storage.histories
        histories.living.add(record.folder)
        self.output = KeptOutput(
            record, histories, functools.partial(self.clients.tell, notices.OUTPUT)
        )
        if asleep:
            self.output.carry_on()

    @property
    def exit_code(self) -> int | None:
        return self._exit_code if self.state in (State.EXITED, State.STOPPED) else None

    @property
    def attached(self) -> bool:
        return bool(self._attachment and self._attachment.report)

    @property
    def busy(self) -> bool:
        sandbox = self.machine.sandbox
        return self.relay.has_work or bool(sandbox and sandbox.runs_rewound_cell)

    @property
    def _is_at_work(self) -> bool:
        return self.busy or self.clients.requests > 0

    @property
    def drained(self) -> bool:
        """Whether a daemon, and not its user, suspended it in the middle of a cell."""
        return self.state is State.SUSPENDED and self._cause in (None, Event.DRAIN) and self.busy

    @property
    def resident(self) -> bool:
        """Whether it has a VM, or has been promised the memory for one."""
        return self._admitted or self.machine.has_vm

    @property
    def is_stored(self) -> bool:
        """Whether its snapshot is all that there is of it."""
        return self.state in (State.SUSPENDED, State.EXITED) and not self.resident

    @property
    def idle_since(self) -> float | None:
        is_settled = self.state in (State.RUNNING, State.PAUSED) and not self._is_at_work
        is_idle = (is_settled or self.state is State.EXITED) and not self._admitted
        return self._timers.last_used if is_idle else None

    async def has_background_job(self) -> bool:
        """Whether it runs a command or uses the CPU, with no cell. This can take two seconds."""
        if self.state is not State.RUNNING or self.busy:
            return False
        has_command = self.clients.requests > 0 or await self.machine.runs_commands()
        return has_command or await activity.keeps_working(self.machine.cpu_reading)

    # The state machine.

    def _advance(self, event: Event) -> bool:
        """The only place where the state changes. False if the event means nothing in this one."""
        known_as = AUTOMATIC.get(event, event)
        if not (transition := lifecycle.TRANSITIONS.get((self.state, known_as))):
            return False
        before, self.state = self.state, transition.state
        is_news = self.state is not before
        if (is_news or known_as is Event.CHECKPOINT) and known_as in lifecycle.ACTIONS:
            self._owner.announce(self, lifecycle.ACTIONS[known_as])
        if is_news:
            self._cause = event
            self._enter(before)
        return True

    def _enter(self, before: State) -> None:
        self._timers.cancel_refusal()
        if State.EXITED in (before, self.state) and self.state is not State.STARTING:
            self._report()
        sandbox = self.machine.sandbox
        if self.state is State.STARTING:
            self.machine.remove_note()
            if sandbox:
                sandbox.report_to(None)
            self.clients.forget_process()
        elif self.state in (State.RUNNING, State.PAUSED):
            assert sandbox
            self._timers.start(self.record.spec.profile)
            if self.state is State.RUNNING:
                self.machine.egress.point_pip_at_index(sandbox)
                self.clients.serve(sandbox)
            if self.busy or (before in (State.STARTING, State.ADOPTING) and self.record.snapshot):
                self.worked()
            sandbox.report_to(self)
            self.undo.point_soon()
        else:
            self._timers.stop()
            self.undo.cancel()
            self.worked()

    @contextlib.asynccontextmanager
    async def _turn(self, need: Need, *, adopted: bool = True) -> AsyncIterator[None]:
        async with self.ownership.holding(need), self._lock:
            try:
                if adopted and self.state is State.ADOPTING:
                    await self._adopt()
                self.ownership.confirm(need)
                if self.record.rewinding and adopted and need is not Need.NOTHING:
                    self._tell_of_rewind(await self._rewind_files())
                yield
            except SpaceKernelsError:
                raise
            except Exception as error:
                failure = explain(error)
                cause = f"The kernel's VM could not be saved or restored: {failure.cause}"
                raise SpaceKernelsError(cause, failure.fix) from error
            finally:
                self._admitted = False
                self.write_note()

    def _require(self, *, process: bool = False) -> None:
        if self.state is State.STOPPED:
            raise SpaceKernelsError("The kernel has exited.", "Start a new one.")
        if process and self.state is State.EXITED:
            raise SpaceKernelsError(*_EXITED)

    async def apply(self, event: Event, name: str | None = None) -> Summary | None:
        async with self._turn(_NEEDS.get(event, Need.NOTHING)):
            if event not in AUTOMATIC:
                self._require(process=True)
            return await self._apply(event, name)

    def _plan(self, event: Event) -> lifecycle.Transition | None:
        if event is Event.POINT and not self.undo.needs_point:
            return None
        files = self.machine.sandbox.files if self.machine.sandbox else None
        waits = self.clients.awaits_input or bool(files and files.waiting)
        # Only a cell puts off a point, since only a cell's end asks for it again.
        busy = self._has_cell() if event is Event.POINT else self._is_at_work
        facts = Facts(self.machine.has_vm, busy, self.attached, waits)
        return lifecycle.plan(self.state, event, facts)

    async def _apply(self, event: Event, name: str | None = None) -> Summary | None:
        machine, summary, taken = self.machine, None, None
        if (transition := self._plan(event)) and Step.CAPTURE in transition.steps:
            await machine.prepare_to_save(last=Step.DISCARD in transition.steps)
            await self.undo.open()
            if event not in AUTOMATIC:
                self._require(process=event is not Event.SET_ASIDE)
        if not (transition := self._plan(event)):  # a cell or an exit may have come meanwhile
            return None
        try:
            for step in transition.steps:
                match step:
                    case Step.HOLD_CLIENTS:
                        self.clients.hold(asleep=True)
                    case Step.DELAY_CLIENTS:
                        self.clients.hold(asleep=False)
                    case Step.SERVE_CLIENTS:
                        self._serve_clients()
                    case Step.FREEZE:
                        await machine.freeze()
                    case Step.CAPTURE:
                        taken = await self._capture(event, last=Step.DISCARD in transition.steps)
                    case Step.THAW:
                        await machine.thaw()
                    case Step.STORE:
                        summary = await machine.store(name)
                        if not taken:
                            await self.undo.snapshot_copied(summary.created)
                    case Step.DISCARD:
                        if machine.sandbox:
                            machine.sandbox.was_stored = True
                        await machine.discard()
                    case Step.RESTORE:
                        await self._restore_latest()
        except Exception:
            await self._carry_on()
            raise
        self._advance(event)
        if summary:
            self.ownership.saved()
            self._services.cleanup.saved(summary)
        return summary

    async def _capture(self, event: Event, *, last: bool) -> float | None:
        runs_cell = self._has_cell()
        is_quiet = not runs_cell and self.machine.exit_code is None
        busy = runs_cell if event is Event.POINT else self.busy
        if taken := await self.machine.capture(busy=busy, last=last):
            await self.undo.snapshot_taken(taken, is_quiet=is_quiet)
        return taken

    def _has_cell(self) -> bool:
        sandbox = self.machine.sandbox
        return self.relay.has_sent_cell or bool(sandbox and sandbox.runs_rewound_cell)

    def _serve_clients(self) -> None:
        if self.state is State.RUNNING and self.machine.sandbox and not self.relay.is_attached:
            self.clients.serve(self.machine.sandbox)

    async def _carry_on(self) -> None:
        """Undo a change of state that failed part of the way."""
        sandbox = self.machine.sandbox
        if not sandbox or sandbox.failure:  # a lost VM is dealt with in a turn of its own
            return
        if self.state is State.RUNNING:
            with contextlib.suppress(Exception):  # then it is paused, and gets one more try
                await self.machine.thaw()
            if not self.machine.is_frozen:
                self._serve_clients()
            elif self._advance(Event.STALL):
                self.clients.hold(asleep=True)
                await self._resume_or_refuse()

    async def _resume_or_refuse(self) -> None:
        """For a kernel that only a failure has left paused. No cell may wait for it."""
        try:
            await self._apply(Event.RESUME)
        except Exception as error:
            if (sandbox := self.machine.sandbox) and await sandbox.is_lost():
                return  # a lost VM is dealt with in a turn of its own
            log.warning("Kernel %s did not carry on: %s", self.id, failure := explain(error))
            self.clients.refuse_all("KernelUnavailable", f"The kernel is paused. {failure}")

    async def _admit(self) -> None:
        if not self.resident:
            await self._owner.admit(self)
            self._admitted = True

    async def _restore_latest(self) -> None:
        if self.machine.sandbox or not (snapshot := self.record.snapshot):
            return
        await self._admit()
        try:
            async with self.machine.open(snapshot) as source:
                await self._restore(source, self.record.saved, exact=self.record.exact)
        except GuestCrashed as error:  # it was stored as it crashed, so it always will
            await self._restore_the_one_before(error)

    async def _restore_the_one_before(self, error: GuestCrashed) -> None:
        stored = await asyncio.to_thread(self._services.storage.points, self.id)
        if not (earlier := [taken for taken in stored if taken < self.record.saved]):
            self.clients.refuse_all("KernelUnavailable", str(error))
            raise error
        async with self.machine.open(stored[taken := max(earlier)].id) as source:
            await self._restore(source, taken, exact=False)
        self.rewound("Its VM was crashing as its last snapshot was taken.")

    async def _restore(
        self, source: Restorable, saved: float, cause: Cause = Cause.RECOVERY, **how: bool
    ) -> None:
        await self.undo.open()
        sandbox = await self.machine.restore(source, saved, **how)
        is_quiet = not source.meta.busy and sandbox.exit_code is None
        await self.undo.restored(saved, cause, is_exact=how["exact"], is_quiet=is_quiet)
        # No client waits for that cell here, yet the kernel is busy with it.
        if source.meta.busy and not (how["exact"] and self.relay.has_sent):
            sandbox.await_rewound_cell()

    def _exit(self, code: int, reason: str) -> None:
        if self.exit_code is None:
            self._exit_code = code
            self.relay.detach()
            self.relay.fail_sent("KernelDied", reason)
            if self._advance(Event.EXIT) and not self._attachment:
                spawn(f"Clearing up after kernel {self.id}", self._end_unattended(code == 0))

    async def _lose_vm(self, cause: str) -> None:
        self.clients.hold(asleep=True)
        await self.machine.discard()
        if not self.record.snapshot or self.record.exit_code is not None:
            disk = "an older" if self.record.snapshot else "an empty"
            self._exit(1, f"{cause} A restart gives a new VM with {disk} disk.")
        elif self._advance(Event.LOSE_VM):
            self.rewound(cause)

    def rewound(self, cause: str, kind: str = notices.REWOUND, name: str | None = None) -> None:
        """Tell the clients that all since the kernel's snapshot is undone."""
        files = notices.DRAFT_WENT_BACK if self.record.spec.has_draft else notices.FILES_STAYED
        files = notices.FILES_WENT_BACK if self.record.rewinding else files
        text = notices.rewound(cause, self.record.saved, name, files)
        self.relay.fail_sent("KernelRewound", text)
        self.clients.tell_next_cell(kind, text)
        if self.relay.has_held:
            self.wanted()

    def write_note(self) -> None:
        if self.state not in (State.STARTING, State.STOPPED):
            paused = self.state is State.PAUSED and not self.ownership.paused_it
            client = self._attachment.pid if self._attachment else None
            self.machine.write_note(paused=paused, client=client)

    # Starting.

    async def launch(
        self, launch: Launch, new_vm: NewVm, follow: Follow | None = None, as_before: bool = False
    ) -> None:
        """Start the kernel, or restart it: a new process in the same VM, so the disk is kept.

        `as_before` is for a caller other than its client, to which the new process is the old.
        """
        async with self._turn(Need.RUN):
            self._require()
            is_first = self.state is State.STARTING
            try:
                await self._new_process(launch, new_vm, follow, as_before)
            except Exception:
                self.record.lasting |= bool(self.record.snapshot)  # its client will give up
                if self.state is State.STARTING and not is_first:
                    await self._lose_vm("A restart failed.")
                if self.machine.on_record:
                    await asyncio.to_thread(self.machine.put_on_record)
                raise

    async def _new_process(
        self, launch: Launch, new_vm: NewVm, follow: Follow | None, as_before: bool
    ) -> None:
        machine, record, is_first = self.machine, self.record, self.state is State.STARTING
        kept_disk = machine.has_vm or record.exact
        if as_before:
            self.relay.fail_sent("KernelDied", notices.RESTARTED)
        await self._apply(Event.RESTART)
        spec, news = await follow(record.spec) if follow else (record.spec, None)
        if spec != record.spec:
            await machine.take_spec(spec)
        if not (replaced := await machine.replace_process()):
            kept_disk = False
            await self._restore_latest()  # an older disk is better than none
            if not (replaced := await machine.replace_process()):
                await self._admit()
                await machine.use_clone(*await new_vm())
        if replaced:
            await machine.egress.follow_profile()
        await machine.claim(launch, first=not replaced, as_before=as_before)
        self._require(process=True)
        if news and replaced:
            self.clients.tell_next_cell(notices.PROFILE, news)
        if not (kept_disk or is_first):
            text = notices.older_disk(record.saved if replaced else None, has_draft=spec.has_draft)
            self.clients.tell_next_cell(notices.REWOUND, text)
        elif as_before and SERVER in record.labels:
            self.clients.tell_next_cell(notices.REWOUND, notices.RESTARTED)
        self.run += not as_before
        self.undo.moved_on()
        self.relay.sockets.advertise()
        self.relay.forget_shutdown_requests()
        self._advance(Event.START)
        if as_before:
            self._report()

    async def start_as_fork(self, source: Restorable, saved: float, *, interrupt: bool) -> None:
        async with self._turn(Need.RUN):
            self._require()
            await self._admit()
            await self._restore(source, saved, exact=False, fork=True, interrupt=interrupt)
            self.undo.moved_on()  # that snapshot is its parent's, so it needs a point of its own
            self._advance(Event.START)

    async def adopt(self) -> None:
        async with self._turn(Need.NOTHING):
            pass  # any turn begins with it

    async def _adopt(self) -> None:
        """After a failure the VM runs on, and the next turn tries again."""
        note = self.machine.to_adopt
        assert note
        await self.ownership.regain(note.vm)
        if self.record.snapshot:
            await self.undo.open()
        try:
            adopted = await self.machine.adopt()
        except Exception as error:
            failure = explain(error)
            self.clients.refuse_all("KernelUnavailable", str(failure))
            if not self.machine.sandbox:
                fix = f"{failure.fix} Or give it up: space-kernels stop {self.id}"
                raise SpaceKernelsError(
                    f"Its VM was not taken over: {failure.cause}", fix
                ) from None
            log.warning("Kernel %s is suspended instead of adopted: %s", self.id, failure)
            await self._apply(Event.SUSPEND)
            return
        if not adopted:
            await self._lose_vm("Its daemon or its host stopped.")
        elif note.paused:
            await self._apply(Event.PAUSE)
        else:
            await self.relay.clients_reconnected()
            self._advance(Event.ADOPT)
            self.worked()  # it may have changed since its last snapshot

    # Its client.

    def _report(self) -> None:
        if self._attachment and self._attachment.report:
            self._attachment.report(self.run, self.exit_code)

    def attach(self, attachment: Attachment) -> None:
        self._attachment = attachment
        if attachment.report:
            self.record.client = ""
            with contextlib.suppress(OSError):  # it is out of sight, or has just gone
                self.record.client = identity(attachment.pid)
            if self.drained:  # its client may be waiting for that cell
                self.wanted()
        self._timers.attended()
        self.write_note()

    async def detach(self, attachment: Attachment | None) -> None:
        if self._attachment is not attachment or self.state is State.STOPPED:
            return
        self._attachment = None
        self.ownership.changed()
        if not self.record.lasting:
            await self._owner.stop_with_draft(self)
        elif self.state is State.EXITED:
            # An exit that the guest never heard of was a restart or a shutdown, cut short.
            await self._end_unattended(self.machine.exit_code == 0)
        elif self.resident or self._lock.locked():
            self._timers.left_alone()
            self.write_note()

    async def _end_unattended(self, meant: bool) -> None:
        """It has exited, and no client will restart it."""
        async with self._turn(Need.NOTHING):
            if self.state is not State.EXITED or self._attachment:
                return
            if self.record.snapshot and not meant:
                if self.machine.is_frozen:  # its process is still there
                    await self._apply(Event.DRAIN)
                self.clients.hold(asleep=True)
                await self.machine.discard()
                revived = self.record.exit_code is None and self._advance(Event.REVIVE)
                if revived and not self.record.exact:
                    self.rewound(f"It exited with status {self._exit_code}.")
                return
        if not meant:
            log.warning("Kernel %s exited with status %s, unsaved.", self.id, self._exit_code)
        await self._owner.stop_with_draft(self)

    def signal(self, number: int, *, leaving: bool) -> None:
        asleep = self.clients.asleep
        if self.exit_code is not None:
            return
        if number == signal.SIGKILL or (asleep and number == signal.SIGTERM):
            self.relay.fail_sent("KernelDied", "The kernel was killed.", quietly=True)
            self._exit(-number, "")  # the outcome is certain, so nobody need wait for the guest
        if not asleep:
            self._signal_guest(number)
        elif self.busy and not leaving and self.exit_code is None:
            self._signals = [*self._signals[-8:], number]
            self.wanted()

    def _signal_guest(self, number: int) -> None:
        if not (sandbox := self.machine.sandbox):
            return
        if number == signal.SIGINT and self.record.spec.kernel.interrupt_mode == "message":
            sandbox.tell(Stream.CONTROL, "interrupt_request")
        else:
            sandbox.post("signal", number=number)

    # What its user asks.

    async def checkpoint(self, name: str | None = None) -> Summary:
        if not (summary := await self.apply(Event.CHECKPOINT, name)):
            raise SpaceKernelsError("The kernel is still starting.", "Try again.")
        return summary

    async def roll_back(self, target: Summary, *, interrupt: bool = False) -> str:
        """Returns the snapshot that undoes it."""
        async with self._turn(Need.RUN):
            async with self._going_back(target) as (source, present):
                how = {"exact": False, "interrupt": interrupt}
                await self._restore(source, target.created, Cause.ROLLBACK, **how)
            self.rewound("A rollback was asked for.", ROLLBACK, target.name or target.id)
            self._advance(Event.ROLL_BACK)
            return present.id

    async def rewind(
        self, target: Summary, segment: int, cause: Cause, *, interrupt: bool = False
    ) -> tuple[str, Report]:
        """A rollback in which files go back too, to the start of that segment of its history."""
        async with self._turn(Need.RUN):
            async with self._going_back(target) as (source, present):
                now = (await self.undo.outlines())[-1].number
                await self.machine.commit_to(target, Rewinding(segment, now, cause))
                try:
                    report = await self._rewind_files()
                    await self._restore(source, target.created, exact=False, interrupt=interrupt)
                except Exception:
                    await self._lose_vm("A rollback with files was asked for.")
                    raise
            name = target.name or target.id
            text = notices.rewound(
                "That was asked for", target.created, name, notices.FILES_WENT_BACK
            )
            self.relay.fail_sent("KernelRewound", text)
            if cause is Cause.ROLLBACK_WITH_FILES:
                self.clients.tell_next_cell(ROLLBACK, text)
            self._advance(Event.ROLL_BACK)
            return present.id, report

    @contextlib.asynccontextmanager
    async def _going_back(self, target: Summary) -> AsyncIterator[tuple[Restorable, Summary]]:
        """Sets the present aside. The block replaces the VM, and the caller then advances."""
        self._require()
        await self._admit()
        async with self.machine.open(target.id) as source:
            self.machine.require_same_template(source)
            was_running = self.state is State.RUNNING
            if not (present := await self._apply(Event.SET_ASIDE, UNDO)):
                raise SpaceKernelsError("The kernel is starting or stopping.", "Try again.")
            set_aside_as = self.state
            try:
                yield source, present
            except Exception:
                if was_running and self.machine.sandbox:
                    await self._resume_or_refuse()
                raise
        self._require(process=self.state is not set_aside_as)

    async def _rewind_files(self) -> Report:
        report = await self.undo.rewind_files()
        await asyncio.to_thread(
            self._services.storage.table.put, replace(self.record, rewinding=None)
        )
        self.record.rewinding = None
        return report

    def _tell_of_rewind(self, report: Report) -> None:
        if texts := notices.about_rewind(report, ()):
            self.clients.tell_next_cell(notices.UNDO, "\n".join(texts))

    async def finish_rewind(self) -> None:
        """For one that the last daemon had begun."""
        if self.record.rewinding and self.state is not State.STOPPED:
            async with self._turn(Need.RECORD):
                pass  # any such turn begins with it

    @contextlib.asynccontextmanager
    async def awake(self) -> AsyncIterator[Sandbox]:
        """For orders to its agent, whether or not its process lives."""
        async with self._turn(Need.RUN):
            self._require()
            await self._apply(Event.RESUME)
            if self.state is State.EXITED:
                await self.machine.thaw()
                await self._restore_latest()
            if not (sandbox := self.machine.sandbox):
                raise SpaceKernelsError("The kernel's VM is gone.", "Restart the kernel.")
            yield sandbox

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """For the length of a request to its worker."""
        self.clients.requests += 1
        self._timers.worked()
        try:
            yield
        finally:
            self.clients.requests -= 1
            self.worked()

    async def _point_between_requests(self) -> None:
        if not self.clients.requests:  # the end of the last one asks again
            await self.save_unasked(Event.POINT)

    async def set_aside(self, name: str) -> Summary | None:
        """For a kernel that is about to be stopped. After a failure it carries on."""
        async with self._turn(Need.RECORD):
            return await self._apply(Event.SET_ASIDE, name)

    async def update(self, **changes: Any) -> None:
        """Change its record, and make all changes to that last."""
        async with self._turn(Need.RECORD, adopted=False):
            self._require()
            for name, value in changes.items():
                setattr(self.record, name, value)
            if self.machine.on_record:
                await asyncio.to_thread(self.machine.put_on_record)

    async def add_rule(self, rule: Rule, *, allow: bool) -> None:
        await self.machine.egress.prepare_for(rule)
        async with self.ownership.holding(Need.RECORD):
            self.machine.egress.add_rule(rule, allow=allow)  # at once, even during a snapshot
            if self.state is State.RUNNING and self.machine.sandbox:
                self.machine.egress.point_pip_at_index(self.machine.sandbox)
            await self.update()

    async def follow_move(self, old: str, new: str) -> None:
        """The host renamed a folder, which may be one of the kernel's or above it."""

        def moved() -> VmSpec:
            return self.record.spec.with_shares(lambda share: share.moved(old, new))

        if moved() != self.record.spec:
            async with self._turn(Need.RECORD, adopted=False):
                if self.state is not State.STOPPED:
                    await self.machine.take_spec(moved())

    async def change_folders(self, change: Callable[[VmSpec], VmSpec]) -> None:
        async with self._turn(Need.RUN):
            self._require(process=True)
            if (spec := change(self.record.spec)) != self.record.spec:
                await self._apply(Event.RESUME)
                await self.machine.show_folders(spec)
                self._owner.announce(self, "shared")

    async def forward(self, guest_port: int, host_port: int) -> int:
        await self.machine.egress.require_network()
        async with self._turn(Need.RUN):
            self._require(process=True)
            await self._apply(Event.RESUME)
            return await self.machine.egress.forward(guest_port, host_port)

    async def dial(self, port: int) -> Join:
        """What the caller then sends counts as use, or a dashboard would freeze under its user."""
        await self.machine.egress.require_network()
        self._require(process=True)
        if (state := self.state.public) != "running":
            raise SpaceKernelsError(f"The kernel is {state}.", "Resume it, or run a cell.")
        return await self.machine.egress.dial(port, self._timers.worked)

    # Moving between hosts, and ending.

    def take_record(self, theirs: Record, *, durably: bool) -> None:
        """Follow what another host has made of it. `durably` makes it this host's, and blocks."""
        for name in set(Record.__struct_fields__) - {"folder", "owner", "client"}:
            setattr(self.record, name, getattr(theirs, name))
        if durably:
            self.machine.put_on_record()

    async def hand_over(self, name: str, *, even_if_suspended: bool) -> Summary | None:
        """Another host has the kernel. Gives the snapshot of what was only here, if anything."""
        async with self._turn(Need.NOTHING):
            sandbox, saved = self.machine.sandbox, None
            if sandbox and sandbox.failure:
                await self.machine.discard()
            elif sandbox:
                await self._apply(Event.PAUSE)  # for good, even if the snapshot fails
            if self.machine.sandbox or (even_if_suspended and self.record.snapshot):
                saved = await self._apply(Event.SET_ASIDE, name)
            self.clients.hold(asleep=True)
            await self.machine.discard()
            self._advance(Event.HAND_OVER)
            return saved

    async def stop(self) -> None:
        is_starting, sandbox = self.state is State.STARTING, self.machine.sandbox
        if self.exit_code is None:
            self._exit_code = -signal.SIGKILL
        if self._advance(Event.STOP):
            self._report()
            self.relay.detach()
            self.clients.refuse_all("KernelDied", "The kernel was stopped.")
        if is_starting and sandbox:
            sandbox.let_go()  # ends the launch that has the turn
        await self._finish(self.machine.discard, keep=False)

    async def leave(self) -> None:
        """For the next daemon, with its VM if it has one. Clients are told nothing."""
        self.write_note()
        self._attachment = None
        if self._advance(Event.STOP):
            self.clients.hold(asleep=False)
            await self._finish(self.machine.leave, keep=True)

    async def _finish(self, part: Callable[[], Awaitable[None]], *, keep: bool) -> None:
        async with self._lock:
            if not self.stopped.is_set():
                await part()
                self.relay.close(keep=keep)
                self.output.close()
                self._services.storage.histories.release(self.record.folder, keep=keep)
                self.stopped.set()

    # What its clients, its timers, its VM and its network tell it.

    def worked(self) -> None:
        self._timers.worked()
        if self.state is State.RUNNING:
            self.undo.point_soon()
        if self.state is State.EXITED:
            self._timers.refuse_later(lambda: self.relay.fail_held("KernelDied", " ".join(_EXITED)))

    def wanted(self) -> None:
        if self.exit_code is None:
            self._waking.soon()

    async def _wake(self) -> None:
        await self.relay.clients_reconnected()
        signals, self._signals = self._signals, []
        try:
            if signals or self.relay.has_held or (self.attached and self.drained):
                await self.apply(Event.RESUME)
        except Exception as error:
            if self.clients.asleep:
                self.clients.refuse_all("KernelUnavailable", str(explain(error)))
        for number in signals if self.state is State.RUNNING else ():
            self._signal_guest(number)

    def shut_down_asleep(self) -> None:
        self._exit(0, "The kernel was shut down.")

    def record_changed(self) -> None:
        self.write_note()

    def obstacle_to_sharing(self, folder: str, write: bool) -> SpaceKernelsError | None:
        return self._owner.obstacle_to_sharing(self, folder, write)

    def folder_wanted(self) -> None:
        self._owner.announce(self, "folder_wanted")

    def signs_for(self, key_id: str) -> bool:
        return self.machine.egress.signs_for(key_id)

    def _runs_a_cell(self) -> bool:
        return self.state is State.RUNNING and self._is_at_work

    def _cpu_at_work(self) -> activity.Reading:
        """`input()` polls, which on a slow host takes as much of a CPU as a job does."""
        reading = self.machine.cpu_reading()
        return reading._replace(cpu_seconds=0.0, pid=0) if self.clients.awaits_input else reading

    async def save_unasked(self, event: Event) -> bool:
        try:
            if event in (Event.IDLE, Event.LEFT) and await self.machine.runs_commands():
                if event is Event.IDLE:
                    self._timers.worked()
                return True
            await self.apply(event)
        except Exception as error:
            if self.exit_code is None:
                text = f"A snapshot of this kernel failed. {explain(error)}"
                log.warning("Kernel %s: %s It will be tried again.", self.id, text)
                self.clients.tell_next_cell(notices.NOT_SAVED, text)
            return False
        return True

    def cell_asked_for(self, request: Message) -> None:
        self.undo.client_said(request)
        self.output.client_said(request)

    def published(self, message: Message) -> None:
        self.output.published(message)
        if not self.record.spec.undo:
            return
        if message.type == "execute_input" and self.relay.owes(message.parent_id):
            self.undo.cell_began(message.parent_id, message.execution_count)
        elif message.parent.get("msg_type") == "execute_request" and is_idle(message):
            self.undo.cell_ended(message.parent_id)

    def messages_arrived(self) -> None:
        self.relay.pump_soon()

    def out_of_memory(self) -> None:
        self.clients.tell_now(notices.out_of_memory(self.record.spec.profile))

    def kernel_exited(self, code: int) -> None:
        self._exit(code, f"The kernel exited with status {code}.")

    def vm_failed(self, error: SpaceKernelsError) -> None:
        async def recover() -> None:
            async with self._lock:
                if (sandbox := self.machine.sandbox) and sandbox.failure is error:
                    log.warning("Kernel %s lost its VM: %s", self.id, error)
                    await self._lose_vm(error.cause)
            self.ownership.changed()

        spawn(f"Recovering kernel {self.id}", recover())

    def _blocked(self, decision: Decision) -> None:
        if decision.outcome == WARNED:
            self.clients.tell_now(f"{decision.what} {decision.reason}")
            return
        what, reason = decision.what, decision.reason
        remedy = self._owner.remedy(self, decision.remedy)
        if decision.outcome == FAILED:
            self.clients.tell_now(notices.failed(what, reason, remedy, self.id))
        else:
            self.clients.tell_now(notices.blocked(f"{what} ({reason})", remedy, self.id))
        if decision.outcome != FAILED or remedy.rule:
            self._owner.announce(self, "blocked")
