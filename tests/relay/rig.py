"""A relay between real ZMQ clients and a scripted guest."""

import asyncio
import os
import tempfile
from collections import defaultdict, deque
from pathlib import Path

import zmq
import zmq.asyncio

from space_kernels.link.jupyter import compose
from space_kernels.link.streams import MessageTooLargeError
from space_kernels.relay.relay import Relay
from space_kernels.relay.signing import signed, verified
from tests.support.notebook import PATIENCE

KEY = b"key"


class Rig:
    """Plays the guest and the observer."""

    session = "clone"

    def __init__(self, folder):
        self.relay = Relay(folder / "sockets", KEY, self)
        self.outgoing, self.requests = defaultdict(deque), asyncio.Queue()
        self.context, self.writers = zmq.asyncio.Context(), []
        self._clients = []  # or one that a test drops would close

    def has_room(self, stream):
        return True

    def send(self, stream, message):
        if message.content.get("huge"):
            raise MessageTooLargeError
        self.requests.put_nowait(message)

    def receive(self, stream):
        return self.outgoing[stream].popleft() if self.outgoing[stream] else None

    def mark_received(self):
        pass

    def client_said(self, stream, message):
        return False

    def published(self, message):
        pass

    def kernel_said(self, message):
        pass

    def client(self, name, kind=zmq.DEALER, **options):
        socket = self.context.socket(kind)
        socket.identity = name.encode() + os.urandom(4).hex().encode()
        for option, value in options.items():
            setattr(socket, option, value)
        self._clients.append(socket)
        socket.connect(f"ipc://{self.relay.sockets.folder / name}")
        return socket

    async def raw(self, name, data):
        """A connection that says only what it is given."""
        reader, writer = await asyncio.open_unix_connection(self.relay.sockets.folder / name)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def subscriber(self):
        socket = self.client("iopub", zmq.SUB)
        socket.subscribe(b"")
        assert (await read(socket)).type == "iopub_welcome"
        return socket


async def read(socket):
    return verified(KEY, await socket.recv_multipart())


async def request(socket, kind, content=None):
    await socket.send_multipart(signed(KEY, compose(kind, content or {}, "client", route=[])))


def play(scene):
    async def with_rig():
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder))
            try:
                async with asyncio.timeout(PATIENCE):
                    await scene(rig)
            finally:
                rig.context.destroy(linger=0)
                for writer in rig.writers:
                    writer.transport.abort()
                await asyncio.sleep(0)
                rig.relay.close()

    asyncio.run(with_rig())
