"""Background work. No failure of it passes unseen."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from space_kernels.errors import SpaceKernelsError

_FIRST_PAUSE = 0.5
PATIENCE_SECONDS = 15.0  # of those who wait for one run of a job
_running: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references
log = logging.getLogger(__name__)


def explain(error: Exception) -> SpaceKernelsError:
    """Any failure, in words for a user. One that nobody foresaw is logged with its traceback."""
    if isinstance(error, SpaceKernelsError):
        return error
    if isinstance(error, OSError | EOFError):
        fix = "Check the free disk space and memory, and run `space-kernels doctor`."
        return SpaceKernelsError(f"{str(error) or 'The time ran out'}.", fix)
    log.error("An unexpected failure", exc_info=error)
    return SpaceKernelsError(f"It met an unexpected {type(error).__name__}.", "See the log.")


def spawn(what: str, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    def finished(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            log.warning("%s failed: %s", what, explain(error))

    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(finished)
    return task


class Job:
    """Work that runs when asked, once for any number of requests, and again until it succeeds."""

    def __init__(
        self, what: str, work: Callable[[], Awaitable[None]], longest_pause: float | None = 15.0
    ) -> None:
        """With no `longest_pause`, a run that fails is tried again only when next asked for."""
        self._what, self._work, self.longest_pause = what, work, longest_pause
        self._task: asyncio.Task[None] | None = None
        self._due, self._began = False, 0.0
        self._hurry = asyncio.Event()
        self.error: SpaceKernelsError | None = None  # of the last try

    def soon(self) -> None:
        self._due = True  # a run that is under way may have looked too early
        if not self._task or self._task.done():
            self._task = spawn(self._what, self._run())

    async def _run(self) -> None:
        pause = _FIRST_PAUSE
        while self._due:
            self._due, self._began = False, time.monotonic()
            self._hurry.clear()
            try:
                await self._work()
                self.error, pause = None, _FIRST_PAUSE
                continue
            except Exception as error:
                before, self.error, self._due = self.error, explain(error), True
            if not before:
                again = ", and will be tried again" if self.longest_pause else ""
                log.warning("%s failed%s: %s", self._what, again, self.error)
            if not self.longest_pause:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), pause * random.uniform(0.5, 1))
            pause = min(2 * pause, self.longest_pause)

    async def now(self) -> None:
        """Asks, and waits. Patience counts from a run's start, so one that hangs costs it once."""
        self.soon()
        await asyncio.sleep(0)
        assert self._task
        await asyncio.wait([self._task], timeout=self._began + PATIENCE_SECONDS - time.monotonic())

    async def done(self, patience: float) -> None:
        """Raises once it has been failing for that many seconds. It is still tried again."""
        now = asyncio.get_running_loop().time
        deadline = now() + patience
        while self._task and not self._task.done():
            if not self.error:
                deadline = now() + patience
            elif now() > deadline:
                raise self.error
            self._hurry.set()
            await asyncio.wait([self._task], timeout=1)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
