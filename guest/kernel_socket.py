"""One ZMQ connection to the kernel, without libzmq. It never blocks, and keeps what is unsent."""

import select
import socket
from collections import deque
from collections.abc import Callable

from guest.loop import Loop
from space_kernels.link import zmtp
from space_kernels.link.streams import LARGEST_JUPYTER_MESSAGE, Piece

_READ_SIZE = 2**16
_SUBSCRIPTION_TO_ALL = [b"\1"]
_IDENTITY = b"agent"  # input() finds its client by the identity seen on shell


class KernelSocket:
    def __init__(
        self,
        loop: Loop,
        path: str,
        on_message: Callable[[zmtp.Received], None],
        *,
        subscribes: bool,
    ) -> None:
        self._loop, self._path, self._on_message = loop, path, on_message
        self._subscribes = subscribes
        self._socket: socket.socket | None = None
        self._reader = zmtp.Reader()
        self._unsent: deque[Piece] = deque()
        self._ready = self._held = False
        self._watched = 0

    def connect(self) -> bool:
        """True if it is connected. The kernel may not be listening yet."""
        if not self._socket:
            attempt = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            opening = zmtp.opening(b"SUB" if self._subscribes else b"DEALER", _IDENTITY)
            try:
                attempt.connect(self._path)
                attempt.send(opening)
            except OSError:
                attempt.close()
                return False
            self._socket, self._reader = attempt, zmtp.Reader()
            self._watch()
        return True

    def send(self, parts: list[bytes]) -> None:
        self._unsent += zmtp.encode(parts)
        self._write()

    def hold(self, held: bool) -> None:
        """While it is held, the kernel's messages wait in the kernel's memory."""
        self._held = held
        self._watch()

    def _watch(self) -> None:
        events = 0 if self._held else select.EPOLLIN
        events |= select.EPOLLOUT if self._ready and self._unsent else 0
        if self._socket and events != self._watched:
            self._watched = events
            if events:
                self._loop.watch(self._socket.fileno(), self._on_event, events)
            else:
                self._loop.forget(self._socket.fileno())

    def _on_event(self) -> None:
        if not self._held:
            self._read()
        if self._unsent:
            self._write()

    def _read(self) -> bool:
        """True if there may be more."""
        assert self._socket
        try:
            if not (data := self._socket.recv(_READ_SIZE)):
                raise ConnectionResetError
            for event in self._reader.feed(data, LARGEST_JUPYTER_MESSAGE):
                if isinstance(event, zmtp.Received):
                    self._on_message(event)
                elif isinstance(event, zmtp.Ping):
                    self._unsent.append(event.answer)
                else:
                    self._ready = True
                    self._unsent += zmtp.encode(_SUBSCRIPTION_TO_ALL) if self._subscribes else ()
        except BlockingIOError:
            return False
        except (OSError, zmtp.ProtocolError):
            self._disconnect()
            return False
        return True

    def _write(self) -> None:
        unsent = self._unsent
        try:
            while self._socket and self._ready and unsent:
                if (size := self._socket.send(unsent[0])) < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[size:]
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # it has gone, but what it sent first is still to be read
            unsent.clear()
        self._watch()

    def _disconnect(self) -> None:
        if self._socket:
            self._loop.forget(self._socket.fileno())
            self._socket.close()
        if self._ready:  # the next connection must not begin with the end of a message
            self._unsent.clear()
        self._socket, self._ready, self._watched = None, False, 0

    def close(self) -> None:
        """The kernel's last messages are passed on first."""
        if self._socket:
            self._socket.shutdown(socket.SHUT_RD)  # or a child of the kernel could go on for ever
        while self._socket and self._read():
            pass
        self._disconnect()
