"""When a kernel takes a rolling snapshot, and when it counts as idle. At rest it sets no timer."""

import asyncio
from collections.abc import Callable

from space_kernels.config import Profile


class Schedule:
    def __init__(
        self, profile: Profile, checkpoint: Callable[[], None], idle: Callable[[], None]
    ) -> None:
        self._profile, self._checkpoint, self._idle = profile, checkpoint, idle
        self._loop = asyncio.get_running_loop()
        self._checkpoint_timer: asyncio.TimerHandle | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    def worked(self) -> None:
        every = self._profile.checkpoint_every
        if every and not self._checkpoint_timer:
            self._checkpoint_timer = self._loop.call_later(every, self._checkpoint_due)
        self.restart_idle_time()

    def restart_idle_time(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._profile.idle_suspend:
            self._idle_timer = self._loop.call_later(self._profile.idle_suspend, self._idle)

    def _checkpoint_due(self) -> None:
        self._checkpoint_timer = None
        self._checkpoint()

    def cancel(self) -> None:
        for timer in (self._checkpoint_timer, self._idle_timer):
            if timer:
                timer.cancel()
        self._checkpoint_timer = self._idle_timer = None
