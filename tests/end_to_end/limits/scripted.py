"""A real sandbox whose guest is the test, on the other end of a socket pair."""

import asyncio
import socket
import tempfile
from pathlib import Path

from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.link.endpoint import GuestEndpoint
from tests.support.notebook import PATIENCE


class ScriptedVm:
    """It plays its own process too."""

    def __init__(self, folder):
        self.process, self.folder = self, folder
        self.loop = asyncio.get_running_loop()
        self.exited = self.loop.create_future()
        self.link = GuestEndpoint()
        self.socket, self._theirs = socket.socketpair()
        self.socket.setblocking(False)
        self._theirs.setblocking(False)
        self.sandbox = Sandbox(self)

    def console_tail(self):
        return ""

    async def dial(self):
        return self._theirs

    async def kill(self):
        pass

    def close(self):
        self.socket.close()

    async def write(self, data):
        await self.loop.sock_sendall(self.socket, data)

    async def listen(self):
        self.link.receive(await self.loop.sock_recv(self.socket, 2**20))

    async def flush(self):
        """Send all that the window allows."""
        while data := self.link.data_to_send():
            await self.write(data)


def play(script):
    async def with_vm():
        with tempfile.TemporaryDirectory() as folder:
            vm, task, errors = ScriptedVm(Path(folder)), asyncio.current_task(), []

            def escaped(loop, context):
                errors.append(context.get("exception") or AssertionError(context["message"]))
                task.cancel()

            vm.loop.set_exception_handler(escaped)
            try:
                async with asyncio.timeout(PATIENCE):
                    await vm.listen()
                    await vm.flush()
                    await vm.sandbox.until(lambda: vm.sandbox.connection.endpoint.connected or None)
                    await script(vm)
            finally:
                await vm.sandbox.destroy()
                if errors:
                    raise errors[0]

    asyncio.run(with_vm())
