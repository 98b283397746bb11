"""Asks for a kernel's rolling snapshots, and its suspension when idle or left."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from space_kernels.base.tasks import spawn
from space_kernels.config.settings import Profile
from space_kernels.daemon.kernel import activity
from space_kernels.daemon.kernel.activity import Reading
from space_kernels.daemon.kernel.lifecycle import Event

_LOOK_AGAIN_SECONDS = 5  # nothing announces that a cell has begun to wait for its client
_LONGEST_RETRY_SECONDS = 300
_RESTART_SECONDS = 30  # that requests to a dead process wait for its client to restart it


class Timers:
    def __init__(
        self,
        profile: Profile,
        save: Callable[[Event], Awaitable[bool]],
        busy: Callable[[], bool],
        read_cpu: Callable[[], Reading],
    ) -> None:
        """`save` says whether it worked. `busy` says whether a cell is running."""
        self._profile, self._save, self._busy = profile, save, busy
        self._read_cpu = read_cpu
        self._readings: dict[Event, Reading] = {}  # from the start of a watch on the CPU
        self._loop = asyncio.get_running_loop()
        self._timers: dict[Event, asyncio.TimerHandle] = {}
        self._wanted: set[Event] = set()  # empty while the kernel has no process to look after
        self._under_way: set[Event] = set()
        self._failures: Counter[Event] = Counter()
        self._refusal: asyncio.TimerHandle | None = None
        self.last_used = self._loop.time()

    def start(self, profile: Profile) -> None:
        if profile is not self._profile:
            self._profile = profile
            self._wanted -= {Event.ROLLING, Event.IDLE}
        settings = {
            Event.ROLLING: self._profile.checkpoint_every,
            Event.IDLE: self._profile.idle_suspend,
        }
        self._wanted |= {event for event, seconds in settings.items() if seconds}
        self._used()

    def stop(self) -> None:
        self._wanted.clear()
        self._readings.clear()
        while self._timers:
            self._timers.popitem()[1].cancel()

    @property
    def _idle_watch(self) -> float:
        """The end of the idle time, during which the CPU counts."""
        return min(self._profile.idle_suspend / 2, activity.LONGEST_SECONDS)

    def _used(self) -> None:
        self.last_used = self._loop.time()
        self._readings.pop(Event.IDLE, None)
        self._set(Event.IDLE, self._profile.idle_suspend - self._idle_watch)

    def worked(self) -> None:
        self._set(Event.ROLLING, self._profile.checkpoint_every)
        self._used()
        if Event.LEFT in self._wanted:
            self.left_alone()

    def left_alone(self) -> None:
        """The client has gone. Suspend the kernel once its work ends, or cannot go on."""
        self.attended()
        self._wanted.add(Event.LEFT)
        self._set(Event.LEFT, 0)

    def attended(self) -> None:
        self._wanted.discard(Event.LEFT)
        self._readings.pop(Event.LEFT, None)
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
        if event in self._under_way:
            self._set(event, _LOOK_AGAIN_SECONDS)
        elif (wait := self._wait_before(event)) > 0:
            self._set(event, wait)
        else:
            self._under_way.add(event)
            spawn("A kernel's timer", self._run(event))

    def _wait_before(self, event: Event) -> float:
        """A suspension comes only after a watch in which the VM has left the CPU alone."""
        if event is Event.ROLLING:
            return 0
        unwatched = self._profile.idle_suspend - self._idle_watch
        if event is Event.IDLE and (left := self.last_used + unwatched - self._loop.time()) > 0:
            return left
        before, now = self._readings.get(event), self._read_cpu()
        self._readings[event] = now
        if before and not activity.worked_between(before, now):
            return 0
        if before and event is Event.IDLE:
            self._used()
            return unwatched
        if event is Event.IDLE:
            return self._idle_watch
        # The longer a job has run, the longer the pause that it may take.
        watch = 2 * (now.time - before.time) if before else activity.GLANCE_SECONDS
        return min(watch, activity.LONGEST_SECONDS)

    async def _run(self, event: Event) -> None:
        self._failures[event] = 0 if await self._save(event) else self._failures[event] + 1
        self._under_way.discard(event)
        if failures := self._failures[event]:
            self._set(event, min(2**failures, _LONGEST_RETRY_SECONDS))
        elif event is Event.LEFT:
            self._set(event, _LOOK_AGAIN_SECONDS)
        if event is not Event.LEFT and self._busy():
            self.worked()
