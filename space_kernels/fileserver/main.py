"""The file server. It stays while a client holds it or a kernel uses it, and a bit longer."""

import contextlib
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable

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
        self._channels: set[socket.socket] = set()
        self._changed = os.eventfd(0, os.EFD_CLOEXEC)
        self._last_used = time.monotonic()

    def run(self) -> None:
        threading.Thread(target=self._stay_connected, daemon=True).start()
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        selector.register(self._changed, selectors.EVENT_READ)
        holders: dict[int, socket.socket] = {}
        while True:
            needed = bool(holders or self._channels)
            left = None if needed else self._last_used + self._linger() - time.monotonic()
            if not (events := selector.select(left)) and not self._channels:
                return
            for key, _ in events:
                if key.fd == self._changed:
                    os.eventfd_read(self._changed)
                elif key.fd in holders:
                    if not self._hear(holders[key.fd]):
                        selector.unregister(key.fd)
                        holders.pop(key.fd).close()
                        self._last_used = time.monotonic()
                elif holder := self._welcome():
                    holders[selector.register(holder, selectors.EVENT_READ).fd] = holder

    def _welcome(self) -> socket.socket | None:
        holder = self._listener.accept()[0]
        with contextlib.suppress(ConnectionError):
            if peer_uid(holder) == os.geteuid():
                holder.sendall(b".")
                self._nudged.set()
                return holder
        holder.close()
        return None

    def _hear(self, holder: socket.socket) -> bool:
        self._nudged.set()
        try:
            return bool(holder.recv(4096))
        except ConnectionError:
            return False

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
                self._channels.add(opened := socket.socket(fileno=fd))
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
        self._channels.discard(opened)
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
