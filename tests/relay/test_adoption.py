"""A real agent and kernel carry on under a new daemon, which has only what is on disk."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import pytest
import zmq
import zmq.asyncio

from space_kernels.config.settings import Profile
from space_kernels.daemon.vm.kernel_setup import KernelSetup
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.link.jupyter import compose
from space_kernels.link.streams import Stream
from space_kernels.relay.relay import Relay
from space_kernels.relay.signing import signed, verified
from space_kernels.vmm.process import Process
from tests.support.daemon import AGENT, PlainTemplate, PlainVm
from tests.support.notebook import PATIENCE

KEY = b"key"


class Scene:
    """Plays the daemon around a sandbox and a relay, and one client."""

    def __init__(self, folder):
        self.folder, self.context = folder, zmq.asyncio.Context()
        self.vm = PlainVm(Process([sys.executable, "-P", AGENT], folder))

    async def begin(self):
        sandbox = Sandbox(self.vm)
        await KernelSetup(sandbox, PlainTemplate.kernel, Profile("python", "Python")).start()
        self.serve(sandbox)
        self.shell, self.iopub = self.context.socket(zmq.DEALER), self.context.socket(zmq.SUB)
        self.shell.identity = b"client"
        self.iopub.subscribe(b"")
        for name in ("shell", "iopub"):
            getattr(self, name).connect(f"ipc://{self.folder}/sockets/{name}")
        await self.iopub.recv_multipart()

    def serve(self, sandbox):
        self.sandbox = sandbox
        sandbox.report_to(self)
        self.relay = Relay(self.folder / "sockets", KEY, self)
        self.relay.attach(sandbox)

    def die(self):
        self.sandbox.connection.close()
        self.relay.close(keep=True)

    async def come_back(self):
        sandbox = Sandbox.adopted(self.vm, None, b"", "")
        await sandbox.greet()
        self.serve(sandbox)

    def messages_arrived(self):
        self.relay.pump_soon()

    def kernel_exited(self, code):
        pass

    def client_said(self, stream, message):
        return False

    def published(self, message):
        pass

    def kernel_said(self, message):
        pass

    def gate(self, name):
        """Code that waits until `pass_gate` is called."""
        os.mkfifo(self.folder / name)
        return f"open({str(self.folder / name)!r}).read()"

    async def pass_gate(self, name):
        await asyncio.to_thread((self.folder / name).write_text, "")

    async def submit(self, code):
        request = compose("execute_request", {"code": code, "silent": False}, "client", route=[])
        await self.shell.send_multipart(signed(KEY, request))
        return request.id

    async def output(self, request, until="idle"):
        text = ""
        while True:
            message = verified(KEY, await self.iopub.recv_multipart())
            if message.parent_id == request:
                text += message.content.get("text", "")
                if until in (text, message.content.get("execution_state")):
                    return text

    async def reply(self, request):
        message = verified(KEY, await self.shell.recv_multipart())
        assert message.parent_id == request
        return message.content.get("ename", "ok")

    async def until_sent(self, request):
        while request not in self.relay._unanswered.requests:
            await asyncio.sleep(0.001)


@pytest.fixture
def play():
    async def with_scene(script):
        with tempfile.TemporaryDirectory() as folder:
            scene = Scene(Path(folder))
            try:
                async with asyncio.timeout(PATIENCE):
                    await scene.begin()
                    await script(scene)
                await scene.sandbox.destroy()
                scene.relay.close()
            finally:
                await scene.vm.process.kill()
                scene.context.destroy(linger=0)

    return lambda script: asyncio.run(with_scene(script))


def test_a_cell_that_ends_while_there_is_no_daemon_loses_no_output_and_gets_its_reply(play):
    async def script(scene):
        cell = await scene.submit(
            f"print('a', flush=True); {scene.gate('go')}; print('b' * 9**6, flush=True)"
        )
        behind = await scene.submit(f"print('c'); {scene.gate('done')}")
        await scene.output(cell, until="a\n")
        await scene.until_sent(behind)

        scene.die()
        await scene.pass_gate("go")
        await scene.pass_gate("done")
        await scene.come_back()

        assert await scene.output(cell) == "b" * 9**6 + "\n"
        assert await scene.output(behind) == "c\n"
        assert [await scene.reply(each) for each in (cell, behind)] == ["ok", "ok"]

    play(script)


def test_a_request_that_was_half_sent_gets_an_error_and_the_running_cell_its_reply(play):
    async def script(scene):
        cell = await scene.submit(f"print('a', flush=True); {scene.gate('go')}; print('b')")
        await scene.output(cell, until="a\n")
        sender = scene.sandbox.connection.endpoint.senders[Stream.SHELL]
        pieces = iter([sender.take])
        sender.take = lambda _: next(pieces, lambda _: [])(100)
        lost = await scene.submit("print('never')")
        await scene.until_sent(lost)

        scene.die()
        await scene.come_back()
        await scene.pass_gate("go")

        assert (await scene.output(cell), await scene.reply(cell)) == ("b\n", "ok")
        assert (await scene.output(lost), await scene.reply(lost)) == ("", "ReplyLost")
        assert await scene.output(await scene.submit("print('next')")) == "next\n"

    play(script)


def test_without_marks_a_cell_whose_reply_was_lost_gets_an_error(play):
    async def script(scene):
        cell = await scene.submit(f"print('a', flush=True); {scene.gate('go')}")
        behind = await scene.submit(f"{scene.gate('reached')}; {scene.gate('done')}")
        await scene.output(cell, until="a\n")
        await scene.until_sent(behind)
        scene.sandbox.report_to(None)
        scene.sandbox._keeps_messages = True
        await scene.pass_gate("go")
        await scene.sandbox.until(lambda: scene.sandbox.receive(Stream.SHELL))

        scene.die()
        (scene.folder / "marks").write_bytes(b"torn")
        await scene.come_back()
        await scene.pass_gate("reached")
        await scene.pass_gate("done")

        assert [await scene.reply(each) for each in (behind, cell)] == ["ok", "ReplyLost"]

    play(script)


def test_the_next_daemon_learns_of_an_exit_that_the_last_was_told_of(play):
    async def script(scene):
        scene.sandbox.report_to(None)
        await scene.submit("import os; os._exit(7)")
        await scene.sandbox.until(lambda: scene.sandbox.exit_code)
        scene.sandbox.mark_received()

        scene.die()
        await scene.come_back()

        assert (scene.sandbox.exit_code, scene.sandbox.has_process) == (7, False)

    play(script)
