"""Looks after one kernel's lease, so that it never runs on two hosts."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import msgspec

from space_kernels.base.tasks import Job, explain, spawn
from space_kernels.daemon.cluster.deadline import Deadline
from space_kernels.daemon.cluster.this_host import ThisHost
from space_kernels.daemon.cluster.uploads import Uploads
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import Event, State
from space_kernels.daemon.kernel.ownership import Need, Ownership
from space_kernels.daemon.storage import formats
from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.leases.claim import Claim, Move
from space_kernels.leases.lease import Lease, Phase, now
from space_kernels.snapshots.bucket import Outage
from space_kernels.vmm.process import Process

# Parts of a lease, counted from when its last renewal was sent.
_RENEW, _PAUSE, _FENCE = 1 / 6, 0.6, 0.8
_POLL_SECONDS = 0.5
_HAND_OVER_SECONDS = 1800
_CUT_OFF = (
    "This host cannot reach the snapshot store, so the kernel is paused in case another host takes "
    "it over. It carries on when the store is back."
)
_MOVED = "The kernel went on with this request on another host."
log = logging.getLogger(__name__)


class LeasedOwnership(Ownership):
    def __init__(
        self,
        kernel: Kernel,
        host: ThisHost,
        uploads: Uploads,
        stop: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        """`stop` ends the kernel here, when it has been stopped on another host."""
        self._kernel, self._host, self._uploads, self._stop = kernel, host, uploads, stop
        self._deadline = Deadline()
        self._opened: Lease | None = None
        self._users = 0
        self._leaving = self._closed = False
        self._published: tuple[bytes, str] | None = None
        self._held_snapshot: str | None = None
        self._changing, self._taking = asyncio.Lock(), asyncio.Lock()
        self._renewing = Job(f"Renewing the lease of kernel {kernel.id}", self._renew)
        self._publishing = Job(f"Uploading kernel {kernel.id}", self._publish)
        self._yielding = Job(f"Handing over kernel {kernel.id}", self._yield)
        self._timers: list[asyncio.TimerHandle] = []
        asyncio.get_running_loop().call_soon(self._start)

    def _start(self) -> None:
        with contextlib.suppress(SpaceKernelsError):  # then nothing can wake it either
            if self._lease and self._lease.is_ours:
                self._renewing.soon()
            self.changed()

    @property
    def _lease(self) -> Lease | None:
        if not self._opened and (holder := self._host.holder):
            self._opened = Lease(holder, self._kernel.id, self._kernel.record.created)
        return self._opened

    def _within(self, part: float) -> bool:
        assert self._opened
        return now() < self._opened.renewed + part * self._opened.seconds

    @property
    def elsewhere(self) -> tuple[str, str] | None:
        lease = self._opened
        if lease and lease.phase is Phase.AWAY and lease.claim and lease.claim.holder:
            return lease.claim.host, lease.claim.state
        return None

    # What the kernel calls.

    @contextlib.asynccontextmanager
    async def holding(self, need: Need) -> AsyncIterator[None]:
        self._users += 1
        try:
            if need and not self._closed and (lease := self._lease):
                await self._get(lease, need)
            yield
        finally:
            self._users -= 1
            self.changed()

    def confirm(self, need: Need) -> None:
        lease = self._opened
        if not need or not lease or lease.phase is Phase.NEW:
            return
        if not lease.is_ours or (need is Need.RUN and not self._within(_PAUSE)):
            raise self._not_held()
        if need is Need.RUN:
            self.paused_it = self._leaving = False
            self._let_run(lease)

    def _not_held(self) -> SpaceKernelsError:
        return Outage(f"This host has no valid lease on kernel {self._kernel.id}.", "Try again.")

    async def for_a_client(self) -> None:
        try:
            async with self.holding(Need.RUN):
                self._leaving = False
        except Exception as error:
            if isinstance(error, SpaceKernelsError) and not isinstance(error, Outage):
                raise
            log.warning("Kernel %s has no lease yet: %s", self._kernel.id, explain(error))

    async def fetch(self) -> None:
        if self._opened and self._opened.phase is Phase.AWAY:
            async with self.holding(Need.RECORD):
                pass

    async def regain(self, vm: str) -> None:
        self._deadline.add_stray(self._host.storage.paths.vms / vm)
        while (lease := self._lease) and lease.phase is not Phase.NEW:
            if not lease.is_ours:
                await self._deadline.kill()
                return
            if self._within(_PAUSE):
                self._let_run(lease)
                return
            if self._kernel.state is not State.ADOPTING:
                raise self._not_held()
            if self._renewing.error:  # the VM stays stopped until the store is back
                raise self._renewing.error
            await asyncio.sleep(_POLL_SECONDS / 5)

    def vm_started(self, process: Process) -> None:
        self._deadline.add(process)

    def changed(self) -> None:
        if self._opened and not self._closed:
            self._publishing.soon()

    def saved(self) -> None:
        if self._opened:
            self._uploads.soon()

    # Taking the lease.

    async def _get(self, lease: Lease, need: Need) -> None:
        async with self._changing:
            pass  # a release may be under way
        if lease.is_ours and need is Need.RUN and not self._within(2 * _RENEW):
            try:
                await self._write(lease)
            except Outage:
                if not self._within(_PAUSE):
                    raise
        if lease.phase is Phase.LOST:
            await self._yielding.done(0)
        async with self._taking:
            if lease.phase is Phase.AWAY:
                await self._take(lease)

    async def _take(self, lease: Lease) -> None:
        kernel, asked, deadline = self._kernel, False, now() + _HAND_OVER_SECONDS
        left_by: list[Claim] = []

        def take_record(claim: Claim) -> None:
            record = self._host.record_of(claim)
            record.exact &= not claim.holder
            kernel.take_record(record, durably=True)
            lease.published = record.snapshot
            left_by.append(claim)

        while now() < deadline:
            if kernel.state is State.STOPPED:
                raise NotFound(f"Kernel {kernel.id!r} was stopped.", "Start another.")
            step = functools.partial(lease.try_to_take, take_record, has_asked=asked)
            try:
                async with self._changing:
                    move = await asyncio.to_thread(step)
            except NotFound:
                spawn(f"Dropping kernel {kernel.id}", self._stop())
                raise
            assert lease.claim
            if move is Move.TAKE:
                self._published = self._held_snapshot = None
                if left_by:
                    kernel.relay.fail_sent("KernelMoved", _MOVED)
                    if not kernel.record.exact:
                        kernel.rewound(f"Its host {left_by[0].host} stopped or was cut off")
                self._renewed(lease)
                return
            if move is Move.GIVE_UP:
                raise SpaceKernelsError(
                    f"Kernel {kernel.id} stays on the host {lease.claim.host}. "
                    + lease.claim.refusal,
                    "Close it there, or drain that host, and try again.",
                )
            asked = asked or lease.claim.asked
            await asyncio.sleep(_POLL_SECONDS)
        raise SpaceKernelsError(f"Kernel {kernel.id} was not handed over.", "Try again.")

    def is_elsewhere(self, claim: Claim) -> None:
        assert self._lease
        self._lease.phase, self._lease.claim = Phase.AWAY, claim

    async def follow(self, claim: Claim | None) -> None:
        """`claim` is what a listing showed, which may already be out of date."""
        if not (lease := self._lease) or lease.phase is not Phase.AWAY or self._users:
            return
        if claim and claim.life == lease.life:
            if claim.term > lease.term:
                lease.claim = claim
                self._kernel.take_record(self._host.record_of(claim), durably=False)
                self._kernel.relay.fail_sent("KernelMoved", _MOVED)
            return
        async with self._changing:
            gone = lease.phase is Phase.AWAY and await asyncio.to_thread(lease.is_gone)
        if gone:
            await self._stop()

    # Keeping it.

    async def _write(self, lease: Lease, **changes: Any) -> None:
        async with self._changing:
            if lease.is_ours:
                await asyncio.to_thread(lease.renew, **changes)
        self._renewed(lease)

    async def _renew(self) -> None:
        assert self._opened
        self._renewing.longest_pause = self._opened.seconds * _RENEW / 2
        await self._write(self._opened)

    def _renewed(self, lease: Lease) -> None:
        """Acts on what the last write of the claim showed."""
        for timer in self._timers:
            timer.cancel()
        if self._closed:
            return
        if lease.is_ours:
            later, age = asyncio.get_running_loop().call_later, now() - lease.renewed
            self._timers = [
                later(lease.seconds * _RENEW - age, self._renewing.soon),
                later(lease.seconds * _PAUSE - age, self._overdue),
            ]
            if not self.paused_it:
                self._let_run(lease)
            elif self._within(_PAUSE):
                spawn(f"Resuming kernel {self._kernel.id}", self._carry_on())
        if lease.phase is Phase.LOST or (lease.is_ours and lease.claim and lease.claim.asked):
            self._yielding.soon()
        self.changed()

    def _let_run(self, lease: Lease) -> None:
        self._deadline.allow_until(lease.renewed + _FENCE * lease.seconds)

    def _overdue(self) -> None:
        # Later than this, the fence has stopped the VMM, which then answers nothing.
        if (
            self._within(_FENCE)
            and self._kernel.resident
            and self._kernel.state is not State.ADOPTING
        ):
            spawn(f"Pausing kernel {self._kernel.id}", self._pause())

    async def _pause(self) -> None:
        """Unlike the fence's stop, a pause leaves a VM that can still be saved."""
        kernel, was_running = self._kernel, self._kernel.state is not State.PAUSED
        log.warning("Kernel %s is paused, as its lease was not renewed", kernel.id)
        with contextlib.suppress(SpaceKernelsError):  # then the fence stops it
            await kernel.apply(Event.PAUSE)
            if self._within(_PAUSE):
                self.paused_it = was_running
                await self._carry_on()
                return
            self._deadline.lift()
            if was_running and kernel.state is State.PAUSED:
                self.paused_it = True
                kernel.write_note()
                if kernel.busy:
                    kernel.relay.notify(_CUT_OFF)

    async def _carry_on(self) -> None:
        if self.paused_it and self._kernel.state is State.PAUSED:
            with contextlib.suppress(SpaceKernelsError):  # the next renewal tries again
                await self._kernel.apply(Event.RESUME)
        else:
            self.paused_it = False

    async def _publish(self) -> None:
        lease, kernel, replication = self._opened, self._kernel, self._host.storage.replication
        if not lease or not (lease.is_ours or lease.phase is Phase.NEW):
            return
        if snapshot := kernel.record.snapshot:
            # Whoever takes it from a holder cannot know that nothing has happened since.
            record, state = self._encoded(exact=False), kernel.state.public
            if (record, state) != self._published:
                older = None
                if snapshot != self._held_snapshot:
                    send = functools.partial(replication.send, snapshot, kernel.id)
                    older = await self._uploads.run(send)
                async with self._changing:
                    if lease.phase is Phase.NEW and not self._closed:
                        await asyncio.to_thread(lease.begin, record)
                        self._renewed(lease)
                await self._write(lease, record=record, state=state)
                async with self._changing:
                    await asyncio.to_thread(lease.note_published, snapshot)
                if older and lease.is_ours:
                    await asyncio.to_thread(lambda: replication.let_go(kernel.id, older))
                self._published, self._held_snapshot = (record, state), snapshot
        await self._release_if_unused(lease)

    def _encoded(self, *, exact: bool) -> bytes:
        record = msgspec.structs.replace(self._kernel.record, exact=exact, owner=None, client="")
        return formats.encode(record)

    # Giving it up.

    async def _release_if_unused(self, lease: Lease) -> None:
        kernel = self._kernel
        async with self._changing:
            if (
                lease.is_ours
                and not self._users
                and (self._leaving or not kernel.attached)
                and self._published == (self._encoded(exact=False), kernel.state.public)
                and kernel.is_stored
            ):
                record = self._encoded(exact=kernel.record.exact)
                await asyncio.to_thread(lease.release, record)
                self._leaving = False
                self._renewed(lease)

    async def _yield(self) -> None:
        lease, kernel = self._opened, self._kernel
        if lease and lease.phase is Phase.LOST:
            await self._accept_loss(lease)
        elif lease and lease.is_ours and lease.claim and lease.claim.asked and not self._leaving:
            refusal = "It has a client there." if kernel.attached else ""
            try:
                if not refusal:
                    await kernel.apply(Event.DRAIN)
            except SpaceKernelsError as error:
                refusal = f"It could not be suspended. {error.cause}"
            if refusal:
                await self._write(lease, asked=False, refusal=refusal)

    async def _accept_loss(self, lease: Lease) -> None:
        kernel, claim = self._kernel, lease.claim
        holder = self._host.holder
        assert holder
        if self._deadline.has_run_out:
            await self._deadline.kill()  # to save it, it would have to run again
        self._deadline.lift()
        self.paused_it, behind = False, kernel.record.snapshot != lease.published
        saved = await kernel.hand_over(f"left-on-{holder.name}", even_if_suspended=behind)
        text = f"This host lost the kernel{f' to {claim.host}' if claim else ''}."
        if saved:
            text += (
                f" What it had here is kept: space-kernels fork {kernel.id} --snapshot {saved.id}"
            )
        log.warning("Kernel %s: %s", kernel.id, text)
        kernel.relay.fail_sent("KernelMoved", text)
        async with self._changing:
            if lease.phase is Phase.LOST:
                await asyncio.to_thread(lease.accept_loss)
        await self.follow(claim if claim and not claim.ended else None)

    async def hand_back(self, patience: float) -> None:
        self._leaving = self._kernel.is_stored
        self.changed()
        await self._publishing.done(patience)

    async def end(self) -> Lease | None:
        """The kernel has stopped. Gives the lease, if its claim is this host's to remove."""
        self._closed = True
        async with self._changing:  # no request of the lease may be cut short
            self.close()
            if not (lease := self._opened) or (lease.phase is Phase.AWAY and not lease.term):
                if lease:
                    await asyncio.to_thread(lease.forget)
                return None
            if lease.phase is Phase.NEW and not self._kernel.record.snapshot:
                return None
            await asyncio.to_thread(lease.mark_ending)
            return lease

    def close(self) -> None:
        self._closed = True
        self._renewing.cancel()
        self._publishing.cancel()
        for timer in self._timers:
            timer.cancel()
