"""Knows when the daemon has no more to do."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator


class IdleExit:
    """Decides when the daemon is finished: on request, or after `idle_seconds` with no caller."""

    def __init__(self, idle_seconds: float | None, in_use: Callable[[], bool] = bool) -> None:
        self._in_use = in_use
        self.finished = asyncio.Event()
        self._idle_seconds = idle_seconds
        self._calls = 0
        self._timer: asyncio.TimerHandle | None = None
        self._count(0)

    def _count(self, change: int) -> None:
        self._calls += change
        if self._timer:
            self._timer.cancel()
        if not self._calls and self._idle_seconds:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._idle_seconds, self._finish_unless_in_use)

    def _finish_unless_in_use(self) -> None:
        if self._in_use():
            self._count(0)
        else:
            self.finished.set()

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)
