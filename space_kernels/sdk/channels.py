"""A kernel's shell and iopub channels, for the length of one cell.

Between cells a handle so holds nothing that belongs to an event loop, and no subscription that
would fill up with other clients' output.
"""

import asyncio
import contextlib
import uuid
from typing import Any, cast

import zmq

from space_kernels.link.jupyter import Message, compose
from space_kernels.relay.signing import signed, verified

# Output that has not been read waits in the daemon and the guest, which bound it.
_QUEUED = 16


class Channels:
    def __init__(self, connection: dict[str, Any]) -> None:
        self._key, self._session = connection["key"].encode(), uuid.uuid4().hex
        self._loop, self._stirred = asyncio.get_running_loop(), asyncio.Event()
        self._sockets: list[zmq.Socket[bytes]] = []
        try:
            self._shell = self._connect(zmq.DEALER, connection["ip"], connection["shell_port"])
            self._connect(zmq.SUB, connection["ip"], connection["iopub_port"]).subscribe(b"")
        except BaseException:
            self.close()
            raise

    def _connect(self, kind: int, path: str, port: int) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        self._sockets.append(socket)
        # The identity lets a reply find us through the next daemon, if this one is killed.
        socket.linger, socket.rcvhwm, socket.identity = 0, _QUEUED, self._session.encode()
        socket.connect(f"ipc://{path}-{port}")
        self._loop.add_reader(socket.fileno(), self._stirred.set)
        return socket

    def close(self) -> None:
        for socket in self._sockets:
            self._loop.remove_reader(socket.fileno())
            socket.close()

    def send(self, kind: str, content: dict[str, Any]) -> str:
        message = compose(kind, content, self._session, route=[])
        self._shell.send_multipart(signed(self._key, message), copy=False)
        return message.id

    async def receive(self, timeout: float) -> Message | None:
        """The next message on either channel, or None if there is none in time."""
        await asyncio.sleep(0)  # or endless output would starve the caller's other tasks
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while True:
                    self._stirred.clear()
                    for socket in self._sockets:
                        while cast(int, socket.get(zmq.EVENTS)) & int(zmq.POLLIN):
                            if message := verified(self._key, socket.recv_multipart()):
                                return message
                    await self._stirred.wait()
        return None
