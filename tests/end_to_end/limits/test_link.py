"""What a guest that has taken over its agent can do on the link."""

import asyncio
import contextlib
import struct

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.daemon.link import connection
from space_kernels.daemon.vm import sandbox
from space_kernels.link.jupyter import compose
from space_kernels.link.streams import WINDOW, Stream
from tests.end_to_end.limits.scripted import play

PREFIX = struct.Struct("<II")


def frame(vm, stream, payload, *, kind=1, length=None, offset=0):
    length = len(payload) if length is None else length
    return struct.pack("<BBIQ", kind, stream, length, offset) + payload + vm.link._tag


BROKEN = {
    "an unknown kind": lambda vm: frame(vm, Stream.SHELL, b"", kind=9),
    "an unknown stream": lambda vm: frame(vm, 6, b""),
    "an oversized frame": lambda vm: frame(vm, Stream.SHELL, b"", length=2**31),
    "a wrong tag": lambda vm: frame(vm, Stream.SHELL, b"x")[:-8] + bytes(8),
    "a gap": lambda vm: frame(vm, Stream.SHELL, b"x", offset=1),
    "an acknowledgement of nothing": lambda vm: frame(vm, Stream.SHELL, b"", kind=2, offset=1),
    "an oversized message": lambda vm: frame(vm, Stream.IOPUB, PREFIX.pack(2**28 + 1, 1)),
    "an oversized answer": lambda vm: frame(vm, Stream.AGENT, PREFIX.pack(2**20 + 1, 1)),
    "too many parts": lambda vm: frame(vm, Stream.IOPUB, PREFIX.pack(2**20, 4097)),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_frame_fails_the_vm_as_soon_as_its_header_is_in(fault):
    async def script(vm):
        await vm.write(BROKEN[fault](vm))

        with pytest.raises(SpaceKernelsError, match="broke the link's protocol"):
            await vm.sandbox.until(lambda: None)

    play(script)


def test_a_guest_that_ignores_the_window_is_failed_within_it():
    async def script(vm):
        vm.sandbox._keeps_messages = True
        with contextlib.suppress(ConnectionError):
            for offset in range(0, 2 * WINDOW, 2**17):
                await vm.write(frame(vm, Stream.IOPUB, bytes(2**17), offset=offset))

        assert "beyond the window" in vm.sandbox.failure.cause
        assert len(vm.sandbox.connection.endpoint.receivers[Stream.IOPUB].inbox) == WINDOW

    play(script)


def test_large_messages_are_taken_one_at_a_time(monkeypatch):
    monkeypatch.setattr(connection, "_LARGE_MESSAGE", WINDOW)
    size, streams = 6 * WINDOW, (Stream.SHELL, Stream.IOPUB)

    async def script(vm):
        arrived, smaller = [], []

        def messages_arrived():
            receivers = vm.sandbox.connection.endpoint.receivers
            smaller.append(min(len(receivers[stream].inbox) for stream in streams))
            arrived.extend(stream for stream in streams if vm.sandbox.receive(stream))

        async def send():
            while True:
                await vm.flush()
                await vm.listen()

        vm.messages_arrived = messages_arrived
        vm.sandbox.report_to(vm)
        for stream in streams:
            vm.link.send(stream, [*compose("data", {}, "").to_wire(), bytes(size)])
        sending = asyncio.create_task(send())
        await vm.sandbox.until(lambda: len(arrived) == 2 or None)
        sending.cancel()

        assert max(smaller) <= 2 * WINDOW

    play(script)


@pytest.mark.parametrize("stream", [Stream.AGENT, Stream.IOPUB], ids=["agent", "iopub"])
def test_a_flood_of_junk_is_read_in_turns_with_other_work(monkeypatch, stream):
    monkeypatch.setattr(sandbox, "TURN_SECONDS", -1)

    async def script(vm):
        for _ in range(1000):
            vm.link.send(stream, [b"{}"])
        await vm.flush()
        receiver, turns = vm.sandbox.connection.endpoint.receivers[stream], 0

        while not receiver.received or receiver.inbox:
            turns += 1
            await asyncio.sleep(0)

        assert turns > 400

    play(script)


def test_a_guest_whose_frames_are_costly_to_read_is_rested_and_then_heard(monkeypatch):
    monkeypatch.setattr(connection, "_COSTLY_READ_SECONDS", -1)

    async def script(vm):
        await vm.write(frame(vm, Stream.IOPUB, b"") * 30_000)
        vm.link.send(Stream.AGENT, [b'{"event": "exited", "code": 3, "output": ""}'])
        await vm.flush()

        assert await vm.sandbox.until(lambda: vm.sandbox.exit_code) == 3
        assert vm.sandbox.connection._rest

    play(script)
