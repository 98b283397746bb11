"""The agent's event loop. asyncio costs milliseconds per turn under emulation; this does not."""

import select
from collections.abc import Callable


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}

    def watch(self, fd: int, handler: Callable[[], None], events: int = select.EPOLLIN) -> None:
        (self._epoll.modify if fd in self._handlers else self._epoll.register)(fd, events)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def turn(self, seconds: float | None) -> None:
        """Wait at most that long for something to happen."""
        for fd, _ in self._epoll.poll(seconds, 16):
            if handler := self._handlers.get(fd):
                handler()
