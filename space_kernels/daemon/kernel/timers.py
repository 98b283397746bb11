"""Asks for a kernel's rolling snapshots, and its suspension when idle or left."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from space_kernels.base.tasks import spawn
from space_kernels.config.settings import Profile
from space_kernels.daemon.kernel.lifecycle import Event

_LOOK_AGAIN_SECONDS = 5  # nothing announces that a cell has begun to wait for its client
_LONGEST_RETRY_SECONDS = 300
_RESTART_SECONDS = 30  # that requests to a dead process wait for its client to restart it


class Timers:
    def __init__(
        self, profile: Profile, save: Callable[[Event], Awaitable[bool]], busy: Callable[[], bool]
    ) -> None:
        """`save` says whether it worked. `busy` says whether a cell is running."""
        self._profile, self._save, self._busy = profile, save, busy
        self._loop = asyncio.get_running_loop()
        self._timers: dict[Event, asyncio.TimerHandle] = {}
        self._wanted: set[Event] = set()  # empty while the kernel has no process to look after
        self._under_way: set[Event] = set()
        self._failures: Counter[Event] = Counter()
        self._refusal: asyncio.TimerHandle | None = None
        self.last_used = self._loop.time()

    def start(self) -> None:
        settings = {
            Event.ROLLING: self._profile.checkpoint_every,
            Event.IDLE: self._profile.idle_suspend,
        }
        self._wanted |= {event for event, seconds in settings.items() if seconds}
        self.last_used = self._loop.time()
        self._set(Event.IDLE, self._profile.idle_suspend)

    def stop(self) -> None:
        self._wanted.clear()
        while self._timers:
            self._timers.popitem()[1].cancel()

    def worked(self) -> None:
        self.last_used = self._loop.time()
        self._set(Event.ROLLING, self._profile.checkpoint_every)
        self._set(Event.IDLE, self._profile.idle_suspend)
        if Event.LEFT in self._wanted:
            self.left_alone()

    def left_alone(self) -> None:
        """The client has gone. Suspend the kernel once its cell ends, or cannot go on."""
        self.attended()
        self._wanted.add(Event.LEFT)
        self._set(Event.LEFT, 0)

    def attended(self) -> None:
        self._wanted.discard(Event.LEFT)
        if timer := self._timers.pop(Event.LEFT, None):
            timer.cancel()

    def refuse_later(self, refuse: Callable[[], None]) -> None:
        if not self._refusal or self._refusal.when() <= self._loop.time():
            self._refusal = self._loop.call_later(_RESTART_SECONDS, refuse)

    def cancel_refusal(self) -> None:
        if self._refusal:
            self._refusal.cancel()
        self._refusal = None

    def _set(self, event: Event, seconds: float) -> None:
        if event in self._wanted and event not in self._timers:
            self._timers[event] = self._loop.call_later(seconds, self._due, event)

    def _due(self, event: Event) -> None:
        del self._timers[event]
        left = self.last_used + self._profile.idle_suspend - self._loop.time()
        if event is Event.IDLE and left > 0:
            self._set(event, left)
        elif event in self._under_way:
            self._set(event, _LOOK_AGAIN_SECONDS)
        else:
            self._under_way.add(event)
            spawn("A kernel's timer", self._run(event))

    async def _run(self, event: Event) -> None:
        self._failures[event] = 0 if await self._save(event) else self._failures[event] + 1
        self._under_way.discard(event)
        if failures := self._failures[event]:
            self._set(event, min(2**failures, _LONGEST_RETRY_SECONDS))
        elif event is Event.LEFT:
            self._set(event, _LOOK_AGAIN_SECONDS)
        if event is not Event.LEFT and self._busy():
            self.worked()
