"""Carries the host's forwarded connections to servers that listen only on the guest's loopback.

The host sends the port in two bytes. One byte comes back once a server has accepted, and the rest
is that server's. If none does, the connection is closed.
"""

import contextlib
import errno
import select
import socket
import struct
from dataclasses import dataclass

from guest.loop import Loop

_LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
_CHUNK = 64 * 1024
_MOST_AT_ONCE = 400  # each takes two of the agent's 1,024 descriptors


def serve(loop: Loop, address: str, port: int) -> socket.socket:
    listener = socket.create_server((address, port), backlog=_MOST_AT_ONCE)
    listener.setblocking(False)
    visits: set[_Visit] = set()

    def accept() -> None:
        with contextlib.suppress(OSError):
            host = listener.accept()[0]
            if len(visits) < _MOST_AT_ONCE:
                _Visit(loop, host, visits)
            else:
                host.close()

    loop.watch(listener.fileno(), accept)
    return listener


@dataclass
class _Flow:
    """One direction. It reads no more until the target has taken the last."""

    source: socket.socket
    target: socket.socket
    pending: bytes = b""
    has_ended: bool = False

    @property
    def wants_data(self) -> bool:
        return not (self.pending or self.has_ended)

    def advance(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if self.wants_data:
                self.pending = self.source.recv(_CHUNK)
                if not self.pending:
                    self.has_ended = True
                    self.target.shutdown(socket.SHUT_WR)
            if self.pending:
                self.pending = self.pending[self.target.send(self.pending) :]


class _Visit:
    def __init__(self, loop: Loop, host: socket.socket, visits: set["_Visit"]) -> None:
        self._loop, self._visits = loop, visits
        self._sockets: list[socket.socket] = []
        self._port, self._untried = b"", list(_LOOPBACKS)
        self._flows: tuple[_Flow, ...] = ()
        self._add(host)
        visits.add(self)
        self._step()

    def _add(self, sock: socket.socket) -> None:
        self._sockets.append(sock)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _watch(self, sock: socket.socket, events: int) -> None:
        if events:
            self._loop.watch(sock.fileno(), self._step, events)
        else:  # epoll would still report a hang-up, without end
            self._loop.forget(sock.fileno())

    def _step(self) -> None:
        try:
            if self._flows or (self._has_port() and self._has_server()):
                self._carry()
        except OSError:
            # A reset keeps a transfer that was cut short from looking complete.
            self._close(reset=bool(self._flows))

    def _has_port(self) -> bool:
        host = self._sockets[0]
        with contextlib.suppress(BlockingIOError):
            while len(self._port) < 2:
                if not (data := host.recv(2 - len(self._port))):
                    raise ConnectionResetError
                self._port += data
        self._watch(host, select.EPOLLIN if len(self._port) < 2 else 0)
        return len(self._port) == 2

    def _has_server(self) -> bool:
        while self._untried:
            family, address = self._untried[0]
            if len(self._sockets) == 1:
                self._add(socket.socket(family))
            host, server = self._sockets
            code = server.connect_ex((address, int.from_bytes(self._port)))
            if code in (errno.EINPROGRESS, errno.EALREADY):
                self._watch(server, select.EPOLLOUT)
                return False
            if not code:
                self._flows = (_Flow(host, server), _Flow(server, host, pending=b"+"))
                return True
            self._watch(server, 0)
            self._sockets.pop().close()
            del self._untried[0]
        raise ConnectionRefusedError

    def _carry(self) -> None:
        for flow in self._flows:
            flow.advance()
        for out, back in (self._flows, self._flows[::-1]):
            events = select.EPOLLIN * out.wants_data | select.EPOLLOUT * bool(back.pending)
            self._watch(out.source, events)
        if all(flow.has_ended for flow in self._flows):
            self._close(reset=False)

    def _close(self, *, reset: bool) -> None:
        self._visits.discard(self)
        for sock in self._sockets:
            self._watch(sock, 0)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
            sock.close()
