"""The file server. It stays while a client holds it or a kernel uses it, and a bit longer."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from selectors import EVENT_READ, DefaultSelector

from space_kernels.client.daemon import SOCKET_VARIABLE, Client
from space_kernels.client.fileserver import peer_uid
from space_kernels.errors import NotPermitted, SpaceKernelsError
from space_kernels.fileserver import channel
from space_kernels.protocol import calls
from space_kernels.protocol.fileserver import VERSION

_LINGER_SECONDS = 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0


class FileServer:
    def __init__(
        self,
        listener: socket.socket,
        enlist: Callable[[], socket.socket],
        linger: Callable[[], float],
    ) -> None:
        self._listener, self._enlist, self._linger = listener, enlist, linger
        self._nudged = threading.Event()
        self._in_use: set[socket.socket] = set()  # holders and channels
        self._selector = DefaultSelector()
        self._changed = os.eventfd(0, os.EFD_CLOEXEC)
        self._last_used = time.monotonic()

    def run(self) -> None:
        threading.Thread(target=self._stay_connected, daemon=True).start()
        self._selector.register(self._listener, EVENT_READ, self._welcome)
        self._selector.register(self._changed, EVENT_READ, os.eventfd_read)
        while True:
            left = None if self._in_use else self._last_used + self._linger() - time.monotonic()
            if not (events := self._selector.select(left)) and not self._in_use:
                return
            for key, _ in events:
                key.data(key.fileobj)

    def _welcome(self, listener: socket.socket) -> None:
        holder = listener.accept()[0]
        with contextlib.suppress(ConnectionError):
            if peer_uid(holder) == os.geteuid():
                holder.sendall(b".")
                self._nudged.set()
                self._in_use.add(holder)
                self._selector.register(holder, EVENT_READ, self._hear)
                return
        holder.close()

    def _hear(self, holder: socket.socket) -> None:
        self._nudged.set()
        with contextlib.suppress(ConnectionError):
            if holder.recv(4096):
                return
        self._selector.unregister(holder)
        self._finish(holder)

    def _stay_connected(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            refused = False
            try:
                with self._enlist() as daemon:
                    daemon.sendall(b".")
                    self._take_channels(daemon)
                pause = _FIRST_PAUSE
            except (SpaceKernelsError, OSError) as error:
                refused = isinstance(error, NotPermitted)  # the token went with its server
            os.eventfd_write(self._changed, 1)
            time.sleep(_FIRST_PAUSE)
            self._nudged.wait(None if refused else pause)
            self._nudged.clear()
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _take_channels(self, daemon: socket.socket) -> None:
        while (message := socket.recv_fds(daemon, 1, 1))[0]:
            for fd in message[1]:
                self._in_use.add(opened := socket.socket(fileno=fd))
                try:
                    threading.Thread(target=self._answer, args=[opened], daemon=True).start()
                except RuntimeError:  # at the limit on processes; the daemon will ask again
                    self._finish(opened)

    def _answer(self, opened: socket.socket) -> None:
        try:
            channel.answer(opened)
        finally:
            self._finish(opened)

    def _finish(self, opened: socket.socket) -> None:
        opened.close()
        self._last_used = time.monotonic()
        self._in_use.discard(opened)
        os.eventfd_write(self._changed, 1)


def main(name: str) -> None:
    client, listener = Client(), socket.socket(fileno=sys.stdin.fileno())
    if os.fork():  # the client is left no child to reap
        os._exit(0)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())

    def enlist() -> socket.socket:
        with contextlib.closing(client.open(calls.Porter(name, VERSION))) as call:
            call.result()
            return call.take_over()

    def linger() -> float:
        """A daemon that only stops leaves its folder."""
        folder = os.path.dirname(os.environ[SOCKET_VARIABLE])
        return _LINGER_SECONDS if os.path.isdir(folder) else _LONGEST_PAUSE

    FileServer(listener, enlist, linger).run()


if __name__ == "__main__":
    main(sys.argv[1])
