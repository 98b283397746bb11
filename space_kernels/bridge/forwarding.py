"""Listens where a client expects its kernel, and joins each connection to the relay's socket.

It copies bytes and reads no message. So the relay sees each client as itself, with its identity
and its pace, and the relay's limits hold. A connection holds one piece in each direction.
"""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from space_kernels.bridge.callers import is_welcome
from space_kernels.bridge.connection_file import CHANNELS, Connection
from space_kernels.client.daemon import warn_once
from space_kernels.errors import SpaceKernelsError

_PIECE = 2**16
_LINGER_SECONDS = 1.0
_TURNED_AWAY = (
    "A connection was turned away, as it is not known to be yours or root's. "
    "Run the client as the user who started this kernel."
)


@contextlib.contextmanager
def listening(connection: Connection) -> Iterator[dict[str, socket.socket]]:
    """A socket for each channel. Clients that come early wait in its backlog."""
    listen = _on_tcp if connection.transport == "tcp" else _on_ipc
    with contextlib.ExitStack() as stack:
        listeners = {}
        for channel in CHANNELS:
            port = connection.port(channel)
            try:
                listeners[channel] = stack.enter_context(listen(connection.ip, port))
            except (OSError, UnicodeError) as error:
                raise SpaceKernelsError(
                    f"Cannot listen on port {port} of {connection.ip}: {error}.",
                    "Start the kernel again, or correct the address that the client gives it.",
                ) from None
            listeners[channel].setblocking(False)
        yield listeners


@contextlib.contextmanager
def _on_tcp(ip: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    address = "" if ip == "*" else ip.strip("[]"), port
    with socket.create_server(address, family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        yield listener


@contextlib.contextmanager
def _on_ipc(ip: str, port: int) -> Iterator[socket.socket]:
    path = Path(f"{ip}-{port}")
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as stack:
        if ip.startswith("@"):  # ZMQ's way to write an abstract address
            listener.bind(f"\0{ip[1:]}-{port}")
        else:
            if path.is_socket():  # left by a process that was killed
                path.unlink()
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
        listener.listen()
        yield listener


class Forwarder:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._accepting: list[asyncio.Task[None]] = []
        self._joined: set[asyncio.Task[None]] = set()

    def forward(self, listener: socket.socket, relay: str) -> None:
        self._accepting.append(asyncio.create_task(self._accept(listener, relay)))

    async def finish(self) -> None:
        """Call it once the relay has closed, so that clients get its last messages."""
        for task in self._accepting:
            task.cancel()
        if self._joined:
            await asyncio.wait(self._joined, timeout=_LINGER_SECONDS)

    async def _accept(self, listener: socket.socket, relay: str) -> None:
        while True:
            try:
                client, _ = await self._loop.sock_accept(listener)
            except OSError:  # out of descriptors, most likely
                await asyncio.sleep(1)
                continue
            self._joined.add(task := asyncio.create_task(self._join(client, relay)))
            task.add_done_callback(self._joined.discard)
            await asyncio.sleep(0)  # a flood of connections must not starve the others

    async def _join(self, client: socket.socket, path: str) -> None:
        # While no daemon listens, the client is turned away. ZMQ keeps its messages and redials.
        with client, socket.socket(socket.AF_UNIX) as relay, contextlib.suppress(OSError):
            if not is_welcome(client):
                warn_once(_TURNED_AWAY)
                return
            relay.setblocking(False)
            relay.connect(path)
            await asyncio.gather(self._copy(client, relay), self._copy(relay, client))

    async def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(source, _PIECE):
                await self._loop.sock_sendall(target, data)
                await asyncio.sleep(0)  # neither call yields while it has data and room
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
