"""The relay between real ZMQ clients and a scripted guest."""

import asyncio
import os
import tempfile
from collections import defaultdict, deque
from pathlib import Path

import pytest
import zmq
import zmq.asyncio

from space_kernels.link.jupyter import compose
from space_kernels.link.streams import MessageTooLargeError, Stream
from space_kernels.relay import sockets
from space_kernels.relay.relay import Relay
from space_kernels.relay.signing import signed, verified

KEY = b"key"


class Rig:
    """Plays the guest and the observer."""

    session = "clone"

    def __init__(self, folder):
        self.relay = Relay(folder / "sockets", KEY, self)
        self.outgoing, self.requests = defaultdict(deque), asyncio.Queue()
        self.context = zmq.asyncio.Context()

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

    def kernel_said(self, message):
        pass

    def client(self, name, kind=zmq.DEALER):
        socket = self.context.socket(kind)
        socket.identity = name.encode() + os.urandom(4).hex().encode()
        socket.connect(f"ipc://{self.relay.sockets.folder / name}")
        return socket

    async def subscriber(self):
        socket = self.client("iopub", zmq.SUB)
        socket.subscribe(b"")
        assert (await read(socket)).type == "iopub_welcome"
        return socket


async def read(socket):
    return verified(KEY, await socket.recv_multipart())


async def request(socket, kind, content=None):
    await socket.send_multipart(signed(KEY, compose(kind, content or {}, "client", route=[])))


@pytest.fixture
def play():
    async def with_rig(scene):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder))
            try:
                await scene(rig)
            finally:
                rig.relay.close()
                rig.context.destroy(linger=0)

    return lambda scene: asyncio.run(with_rig(scene))


def test_a_client_that_stops_reading_costs_the_others_no_output(play, monkeypatch):
    monkeypatch.setattr(sockets, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(sockets, "FURTHEST_BEHIND", 2**20)

    async def scene(rig):
        rig.relay.attach(rig)
        _stuck, reader = await rig.subscriber(), await rig.subscriber()
        rig.outgoing[Stream.IOPUB].extend(
            compose("stream", {"n": n}, "clone") for n in range(15000)
        )
        rig.relay.pump_soon()

        assert [(await read(reader)).content["n"] for _ in range(15000)] == list(range(15000))

    play(scene)


def test_requests_wait_for_the_next_process_but_a_shutdown_does_not(play):
    async def scene(rig):
        control = rig.client("control")
        await request(control, "shutdown_request")
        await request(control, "debug_request")
        while len(rig.relay._held[Stream.CONTROL]) < 2:
            await asyncio.sleep(0)

        rig.relay.forget_shutdown_requests()
        rig.relay.attach(rig)

        assert (await rig.requests.get()).type == "debug_request"

    play(scene)


def test_a_request_too_large_for_the_link_gets_an_error_reply(play):
    async def scene(rig):
        rig.relay.attach(rig)
        shell = rig.client("shell")

        await request(shell, "execute_request", {"huge": True})

        reply = await read(shell)
        assert (reply.type, reply.content["ename"]) == ("execute_reply", "MessageTooLarge")

    play(scene)


def test_messages_carry_the_clones_session_and_not_the_templates(play):
    async def scene(rig):
        rig.relay.attach(rig)
        reader = await rig.subscriber()

        rig.outgoing[Stream.IOPUB].append(compose("status", {}, "template"))
        rig.relay.pump_soon()

        assert (await read(reader)).header["session"] == "clone"

    play(scene)


def test_a_request_that_was_waiting_when_the_daemon_ended_is_refused_by_the_next(play):
    async def scene(rig):
        shell = rig.client("shell")
        await request(shell, "execute_request")
        while not rig.relay.has_held:
            await asyncio.sleep(0)

        rig.relay.close(keep=True)
        rig.relay = Relay(rig.relay.sockets.folder, KEY, rig)

        assert (await read(shell)).content["ename"] == "KernelUnavailable"

    play(scene)


def test_a_guest_message_that_cannot_be_handled_costs_only_itself(play):
    async def scene(rig):
        rig.kernel_said = lambda message: rig.relay.publish("stream", {}, message.parent)
        rig.relay.attach(rig)
        reader = await rig.subscriber()
        swelling = compose("error", {}, "clone")
        swelling.parent = {"a": "é" * 20_000}

        rig.outgoing[Stream.IOPUB] += [swelling, compose("status", {}, "clone")]
        rig.relay.detach()

        assert [(await read(reader)).type for _ in range(2)] == ["stream", "status"]

    play(scene)


def test_only_the_sockets_are_given_to_their_owner(play, monkeypatch):
    owners = {}
    monkeypatch.setattr(os, "chown", lambda path, uid, gid: owners.update({path.name: uid}))

    async def scene(rig):
        folder = rig.relay.sockets.folder
        assert folder.stat().st_mode & 0o777 == 0o700

        rig.relay.sockets.give_to(1234)

        assert owners == dict.fromkeys(["shell", "iopub", "stdin", "control", "hb"], 1234)
        assert folder.stat().st_mode & 0o777 == 0o711
        assert {each.stat().st_mode & 0o777 for each in folder.iterdir()} == {0o600}

    play(scene)
