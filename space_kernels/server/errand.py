"""Work with the daemon that requests wait for, but that must never hold the server up for long."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from space_kernels.errors import SpaceKernelsError

PATIENCE_SECONDS = 15.0


class Errand:
    """One run at a time, shared by all who ask. A failure is logged, and never raised."""

    def __init__(self, work: Callable[[], Awaitable[None]], failure: str, log: logging.Logger):
        self._work, self._failure, self._log = work, failure, log
        self._task: asyncio.Task[None] | None = None
        self._asked_again = False
        self._deadline = 0.0
        self._last_error: str | None = None

    def begin(self) -> asyncio.Task[None]:
        self._asked_again = True  # a run that is under way may have looked too early
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        return self._task

    async def wait(self) -> None:
        """Patience counts from the start of a run, so a daemon that hangs costs it only once."""
        task = self.begin()
        await asyncio.sleep(0)
        await asyncio.wait([task], timeout=max(0, self._deadline - time.monotonic()))

    async def _run(self) -> None:
        while self._asked_again:
            self._asked_again, self._deadline = False, time.monotonic() + PATIENCE_SECONDS
            try:
                await self._work()
                self._last_error = None
            except (SpaceKernelsError, OSError) as error:
                cause = getattr(error, "cause", str(error))
                if cause != self._last_error:
                    self._log.warning("%s %s", self._failure, error)
                self._last_error = cause
                return
            except Exception:
                self._log.exception(self._failure)
                return
