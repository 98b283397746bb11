"""Takes a kernel's rolling snapshots, and suspends it when idle or left. At rest, no timer runs."""

import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING

from space_kernels.daemon.kernel.lifecycle import Event, State
from space_kernels.errors import SpaceKernelsError

if TYPE_CHECKING:
    from space_kernels.daemon.kernel.kernel import Kernel

_LOOK_AGAIN_SECONDS = 5  # nothing announces that a cell has begun to wait for its client
log = logging.getLogger(__name__)


class Caretaker:
    def __init__(self, kernel: "Kernel") -> None:
        self._kernel, self._profile = kernel, kernel.record.blueprint.profile
        self._loop = asyncio.get_running_loop()
        self._checkpoint_timer: asyncio.TimerHandle | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._vigil: asyncio.Task[None] | None = None
        self._news = asyncio.Event()
        self.last_used = time.monotonic()

    def worked(self) -> None:
        every = self._profile.checkpoint_every
        if every and not self._checkpoint_timer:
            self._checkpoint_timer = self._loop.call_later(every, self._checkpoint_due)
        self.restart_idle_time()
        self._news.set()

    def restart_idle_time(self) -> None:
        self.last_used = time.monotonic()
        if not self._idle_timer:
            self._check_idleness()

    def _check_idleness(self) -> None:
        self._idle_timer = None
        if not self._profile.idle_suspend:
            return
        if (left := self.last_used + self._profile.idle_suspend - time.monotonic()) > 0:
            self._idle_timer = self._loop.call_later(left, self._check_idleness)
        else:
            self._do(Event.IDLE)

    def _checkpoint_due(self) -> None:
        self._checkpoint_timer = None
        if self._kernel.state is not State.SUSPENDED:
            self._do(Event.CHECKPOINT)

    def left_alone(self) -> None:
        """The client has gone. Suspend the kernel once its cell ends, or cannot go on."""
        self._vigil = self._vigil or asyncio.create_task(self._suspend_when_done())

    def attended(self) -> None:
        if self._vigil:
            self._vigil.cancel()
        self._vigil = None

    async def _suspend_when_done(self) -> None:
        kernel = self._kernel
        while kernel.plan(Event.LEFT)[1] is State.RUNNING:
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _LOOK_AGAIN_SECONDS)
        self._vigil = None
        if kernel.exit_code is None:
            self._do(Event.LEFT)

    def _do(self, event: Event) -> None:
        self._kernel.in_background(self._apply(event))

    async def _apply(self, event: Event) -> None:
        kernel = self._kernel
        try:
            await kernel.apply(event)
        except SpaceKernelsError as error:
            log.warning("Kernel %s was not saved: %s", kernel.id, error)
            kernel.front.tell_next_cell(f"A snapshot of this kernel failed. {error}")
        else:
            if event is Event.LEFT and kernel.state is State.RUNNING and not kernel.on_exit:
                self.left_alone()  # a cell came meanwhile
        if kernel.busy and kernel.state is State.RUNNING:
            kernel.reactions.worked()

    def rest(self) -> None:
        """The kernel has no process to look after."""
        self.attended()
        for timer in (self._checkpoint_timer, self._idle_timer):
            if timer:
                timer.cancel()
        self._checkpoint_timer = self._idle_timer = None
