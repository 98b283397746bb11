"""Moves the link's bytes over whichever pipe the VMM offers."""

import os
import select
import socket
from collections.abc import Callable

from guest.loop import Loop
from space_kernels.link.endpoint import GuestEndpoint
from space_kernels.link.streams import LinkError

_READ_SIZE, _PAGE = 2**17, 2**12
# Linux splits a larger vsock packet over several buffers, which Firecracker before 1.14 corrupts.
_WRITE_SIZE = 32_000
# Edge-triggered, because a serial port with no host attached stays readable for ever.
_READABLE = select.EPOLLIN | select.EPOLLET


class Transport:
    def __init__(self, loop: Loop, link: GuestEndpoint, on_data: Callable[[], None]) -> None:
        self._loop, self._link, self._on_data = loop, link, on_data
        self._scratch = memoryview(bytearray(_READ_SIZE))  # a fresh one would be mapped anew
        # A serial port gives one page for each buffer that a call names.
        self._pages = [self._scratch[at : at + _PAGE] for at in range(0, _READ_SIZE, _PAGE)]
        self._fd: int | None = None
        self._unsent = memoryview(b"")
        self._blocked = False

    def listen(self, listener: socket.socket) -> None:
        """Serve the newest connection: the host dials again whenever it doubts the last."""
        self._loop.watch(listener.fileno(), lambda: self.attach(listener.accept()[0].detach()))

    def attach(self, fd: int) -> None:
        if self._fd is not None:
            self._loop.forget(self._fd)
            os.close(self._fd)
        self._cut()
        self._fd, self._blocked = fd, False
        os.set_blocking(fd, False)
        self._loop.watch(fd, self._read, _READABLE)

    def _cut(self) -> None:
        self._link.connection_lost()
        self._unsent = memoryview(b"")

    def _read(self) -> None:
        assert self._fd is not None
        # An end of file means nothing: a serial port can report one after the next connection
        # has begun. The host's next greeting sets everything straight.
        try:
            buffers = self._pages[:1]  # enough for most messages, and cheaper
            while size := os.readv(self._fd, buffers):
                self._link.receive(self._scratch[:size])
                buffers = self._pages if size >= _PAGE else buffers
        except BlockingIOError:
            pass
        except (OSError, LinkError):
            self._cut()
        self._on_data()

    def flush(self) -> None:
        if self._fd is None:
            return
        blocked = False
        try:
            while unsent := self._unsent or memoryview(self._link.data_to_send()):
                self._unsent = unsent
                self._unsent = unsent[os.write(self._fd, unsent[:_WRITE_SIZE]) :]
        except BlockingIOError:
            blocked = True
        except OSError:
            self._cut()
        if blocked != self._blocked:
            self._blocked = blocked
            self._loop.watch(self._fd, self._read, _READABLE | (select.EPOLLOUT if blocked else 0))
