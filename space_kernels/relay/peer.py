"""One client's connection to one channel, and the bytes that wait to be written to it."""

import asyncio
import itertools
import socket
from collections import deque
from collections.abc import Callable

from space_kernels.link.zmtp import Reader

_PIECES_AT_ONCE = 256
_PIECE_COST = 64  # what Python spends on keeping one


class Peer:
    def __init__(self, connection: socket.socket, on_writable: Callable[["Peer"], None]) -> None:
        self.socket, self.reader = connection, Reader()
        self.identity: bytes | None = None  # until its handshake
        self.topics: tuple[bytes, ...] = ()
        self.passed_over = False
        self.queued = 0
        self._loop = asyncio.get_running_loop()
        self._on_writable = on_writable
        self._pieces: deque[bytes | memoryview] = deque()
        self._blocked = False
        self.last_progress = self._loop.time()

    def queue(self, pieces: list[bytes]) -> None:
        if not self._pieces:
            self.last_progress = self._loop.time()
        self._pieces += pieces
        self.queued += sum(map(len, pieces)) + _PIECE_COST * len(pieces)

    def flush(self) -> None:
        if self._pieces and not self._blocked:
            self.write()

    def write(self) -> None:
        try:
            while self._pieces:
                pieces = list(itertools.islice(self._pieces, _PIECES_AT_ONCE))
                self._wrote(self.socket.sendmsg(pieces, (), socket.MSG_NOSIGNAL))
        except BlockingIOError:
            pass
        except OSError:  # it has gone, but what it sent first is still to be read
            self._pieces.clear()
            self.queued = 0
        if self._pieces and not self._blocked:
            self._loop.add_writer(self.socket, self._on_writable, self)
        elif self._blocked and not self._pieces:
            self._loop.remove_writer(self.socket)
        self._blocked = bool(self._pieces)
        self.passed_over &= self._blocked

    def _wrote(self, count: int) -> None:
        self.last_progress = self._loop.time()
        self.queued -= count
        while count:
            if count < (size := len(self._pieces[0])):
                self._pieces[0] = memoryview(self._pieces[0])[count:]
                return
            self._pieces.popleft()
            self.queued -= _PIECE_COST
            count -= size

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            self._loop.remove_reader(self.socket)
            self._loop.remove_writer(self.socket)
            self.socket.close()
            self._pieces.clear()
            self.queued = 0
