"""Background work that is done when asked for, and tried again until it succeeds."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable

from space_kernels.errors import SpaceKernelsError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
log = logging.getLogger(__name__)


class Chore:
    def __init__(self, what: str, work: Callable[[], Awaitable[None]]) -> None:
        self._what, self._work = what, work
        self.longest_pause = _LONGEST_PAUSE
        self._task: asyncio.Task[None] | None = None
        self._due = False
        self._hurry = asyncio.Event()
        self.error: SpaceKernelsError | None = None  # of the last try

    def soon(self) -> None:
        self._due = True
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        pause = _FIRST_PAUSE
        while self._due:
            self._due = False
            self._hurry.clear()
            try:
                await self._work()
                self.error, pause = None, _FIRST_PAUSE
                continue
            except SpaceKernelsError as error:
                failure = error
            except OSError as error:
                failure = SpaceKernelsError(f"{error}.", "Check the disk and its free space.")
            if not self.error:
                log.warning("%s failed, and will be tried again: %s", self._what, failure)
            self.error, self._due = failure, True
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), pause * random.uniform(0.5, 1))
            pause = min(2 * pause, self.longest_pause)

    async def done(self, patience: float) -> None:
        """Raises once it has been failing for that many seconds. It is still tried again."""
        deadline = time.monotonic() + patience
        while self._task and not self._task.done():
            if not self.error:
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise self.error
            self._hurry.set()
            await asyncio.wait([self._task], timeout=1)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
