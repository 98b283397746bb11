"""A client may be another user's, so what it can make the daemon hold is bounded in bytes."""

import asyncio
import struct
import tracemalloc

import pytest
import zmq

from space_kernels.link import zmtp
from space_kernels.link.jupyter import compose
from space_kernels.link.streams import Stream
from space_kernels.relay import channel, relay, sockets
from space_kernels.relay.signing import signed
from tests.relay.rig import KEY, play, read, request

MIB = 2**20
OPENING = zmtp.opening(b"DEALER")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def still_serves(rig):
    beat = rig.client("hb", zmq.REQ)
    await beat.send(b"ping")
    return await beat.recv() == b"ping"


def peers(rig, name):
    return rig.relay.sockets._channels[name].peers


@pytest.fixture
def peak():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("start", "more"),
    [(struct.pack(">BQ", 2, 2**62), bytes(MIB)), (b"", struct.pack(">BQ", 3, MIB) + bytes(MIB))],
    ids=["one part", "many parts"],
)
def test_a_message_without_end_is_not_kept(peak, start, more):
    async def scene(rig):
        _, writer = await rig.raw("control", OPENING + start)
        for _ in range(64):
            writer.write(more)
            await writer.drain()

        assert await still_serves(rig)
        assert peak() < sockets.LARGEST_FROM_CLIENT["control"] + 8 * MIB

    play(scene)


def test_a_request_over_the_limit_gets_an_error_and_the_next_one_is_served():
    async def scene(rig):
        rig.relay.attach(rig)
        control = rig.client("control")

        await request(control, "debug_request", {"text": "x" * 16 * MIB})
        await request(control, "kernel_info_request")

        assert "larger than 16 MiB" in (await read(control)).content["evalue"]
        assert (await rig.requests.get()).type == "kernel_info_request"

    play(scene)


def test_connections_share_one_allowance_for_messages_under_way():
    async def scene(rig):
        await rig.raw("control", OPENING + struct.pack(">BQ", 2, 16 * MIB))
        await until(lambda: any(peer.reader.reserved for peer in peers(rig, "control")))
        rig.relay.attach(rig)
        control = rig.client("control")

        await request(control, "debug_request", {"text": "x" * MIB})
        await request(control, "interrupt_request")

        assert (await read(control)).content["ename"] == "MessageTooLarge"
        assert (await rig.requests.get()).type == "interrupt_request"

    play(scene)


@pytest.mark.parametrize("attached", [False, True], ids=["no guest", "a guest that is silent"])
def test_requests_past_the_allowance_wait_in_their_client_and_none_is_lost(monkeypatch, attached):
    monkeypatch.setattr(relay, "MOST_HELD", 100_000)

    async def scene(rig):
        if attached:
            rig.relay.attach(rig)
        shell = rig.client("shell")
        for number in range(200):
            await request(shell, "execute_request", {"n": number, "code": "x" * 10_000})
        await until(lambda: rig.relay.sockets._channels["shell"]._unread)

        assert len(rig.relay._held[Stream.SHELL]) + rig.requests.qsize() < 50
        rig.relay.attach(rig)
        for number in range(200):
            cell = await rig.requests.get()
            assert cell.content["n"] == number
            rig.outgoing[Stream.SHELL].append(compose("reply", {}, "", cell.header, cell.route))
            rig.relay.pump_soon()

    play(scene)


def test_a_client_that_reads_no_replies_is_disconnected(monkeypatch):
    monkeypatch.setitem(sockets.MOST_UNREAD, "shell", 4 * MIB)

    async def scene(rig):
        reply = {"text": "x" * MIB}
        rig.client_said = lambda stream, message: not rig.relay.answer(stream, message, reply)
        ask = zmtp.encode(signed(KEY, compose("kernel_info_request", {}, "", route=[])))
        reader, _ = await rig.raw("shell", OPENING + b"".join(ask))
        await reader.readuntil(b"kernel_info_reply")

        rig.writers[0].write(b"".join(ask) * 20)

        await until(lambda: not peers(rig, "shell"))
        assert await still_serves(rig)

    play(scene)


def test_a_subscriber_that_was_passed_over_gets_output_again_once_it_has_caught_up(monkeypatch):
    monkeypatch.setattr(sockets, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(sockets, "FURTHEST_BEHIND", MIB)

    async def scene(rig):
        reader, _ = await rig.raw("iopub", zmtp.opening(b"SUB") + b"\0\1\1")
        await reader.readuntil(b"subscription")
        (peer,) = peers(rig, "iopub")
        rig.outgoing[Stream.IOPUB] += (compose("stream", {"a": "x" * MIB}, "") for _ in range(30))
        rig.relay.attach(rig)
        await until(lambda: not rig.outgoing[Stream.IOPUB])
        assert 0 < peer.queued < 3 * MIB

        rest = asyncio.create_task(reader.read())
        await until(lambda: not peer.queued)
        rig.relay.publish("stream", {"text": "again"}, {})
        rig.relay.sockets.flush()
        await until(lambda: not peer.queued)
        rig.relay.sockets._channels["iopub"].drop(peer)

        assert (await rest).endswith(b'{"text": "again"}')

    play(scene)


def test_connections_past_the_limit_are_closed():
    async def scene(rig):
        for _ in range(channel.MOST_CLIENTS):
            reader, _ = await rig.raw("shell", b"")
            assert await reader.read(1)

        reader, _ = await rig.raw("shell", b"")

        assert await reader.read() == b""

    play(scene)


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n".ljust(64),
        OPENING.replace(b"NULL\0", b"CURVE"),
        OPENING + struct.pack(">BQ", 6, 2**40),
        OPENING + b"".join(b"\0\2\1" + bytes([topic]) for topic in range(100)),
    ],
    ids=["HTTP", "CurveZMQ", "an endless command", "too many topics"],
)
def test_a_client_that_breaks_the_protocol_is_disconnected(data):
    async def scene(rig):
        reader, _ = await rig.raw("iopub", data)

        await reader.read()

        assert not peers(rig, "iopub")
        assert await still_serves(rig)

    play(scene)
