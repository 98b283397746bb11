"""The relay carries messages, and answers where the guest cannot."""

import asyncio
import contextlib
import math
import os

import zmq
import zmq.asyncio
from jupyter_client.session import Session

from space_kernels.link import zmtp
from space_kernels.link.jupyter import Message, compose
from space_kernels.link.streams import Stream
from space_kernels.relay import relay, sockets
from space_kernels.relay.journal import Journal
from space_kernels.relay.relay import Relay
from tests.relay.rig import KEY, play, read, request


def test_a_client_that_stops_reading_costs_the_others_no_output(monkeypatch):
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


def test_requests_wait_for_the_next_process_but_a_shutdown_does_not():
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


def test_a_request_too_large_for_the_link_gets_an_error_reply():
    async def scene(rig):
        rig.relay.attach(rig)
        shell = rig.client("shell")

        await request(shell, "execute_request", {"huge": True})

        reply = await read(shell)
        assert (reply.type, reply.content["ename"]) == ("execute_reply", "MessageTooLarge")

    play(scene)


def test_a_stock_client_accepts_a_message_that_a_rewound_guest_repeats():
    async def scene(rig):
        reader, client = await rig.subscriber(), Session(key=KEY)
        saved = compose("stream", {"text": "again"}, "clone").to_wire()
        for _ in range(2):
            rig.relay.detach()
            rig.outgoing[Stream.IOPUB].append(Message.from_wire(saved))
            rig.relay.attach(rig)

            message = client.deserialize(client.feed_identities(await reader.recv_multipart())[1])
            assert (message["content"], message["metadata"]) == ({"text": "again"}, {})

    play(scene)


def test_messages_carry_the_clones_session_and_not_the_templates():
    async def scene(rig):
        rig.relay.attach(rig)
        reader = await rig.subscriber()

        rig.outgoing[Stream.IOPUB].append(compose("status", {}, "template"))
        rig.relay.pump_soon()

        assert (await read(reader)).header["session"] == "clone"

    play(scene)


def test_a_request_that_was_waiting_when_the_daemon_ended_is_refused_by_the_next():
    async def scene(rig):
        shell = rig.client("shell")
        await request(shell, "execute_request")
        while not rig.relay.has_held:
            await asyncio.sleep(0)

        rig.relay.close(keep=True)
        rig.relay = Relay(rig.relay.sockets.folder, KEY, rig)

        assert (await read(shell)).content["ename"] == "KernelUnavailable"

    play(scene)


def test_a_guest_message_that_cannot_be_handled_costs_only_itself():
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


def test_only_the_sockets_are_given_to_their_owner(monkeypatch):
    owners = {}
    monkeypatch.setattr(
        os, "chown", lambda path, uid, gid: owners.update({os.path.basename(path): uid})
    )

    async def scene(rig):
        folder = rig.relay.sockets.folder
        assert folder.stat().st_mode & 0o777 == 0o700

        rig.relay.sockets.give_to(1234)

        assert owners == dict.fromkeys(["shell", "iopub", "stdin", "control", "hb"], 1234)
        assert folder.stat().st_mode & 0o777 == 0o711
        assert {each.stat().st_mode & 0o777 for each in folder.iterdir()} == {0o600}

    play(scene)


async def answer_a_cell(rig):
    shell = rig.client("shell")
    await request(shell, "execute_request")
    cell = await rig.requests.get()
    rig.outgoing[Stream.SHELL].append(compose("execute_reply", {}, "", cell.header, cell.route))
    rig.relay.pump_soon()
    await read(shell)
    return cell


def test_a_cell_is_work_until_the_output_that_trails_its_reply_has_ended(monkeypatch):
    monkeypatch.setattr(relay, "TRAILING_SECONDS", math.inf)

    async def scene(rig):
        rig.relay.attach(rig)
        reader = await rig.subscriber()
        cell = await answer_a_cell(rig)
        assert rig.relay.has_work

        idle = compose("status", {"execution_state": "idle"}, "", cell.header)
        rig.outgoing[Stream.IOPUB].append(idle)
        rig.relay.pump_soon()
        await read(reader)
        assert not rig.relay.has_work

    play(scene)


def test_an_answered_cell_that_never_goes_idle_does_not_keep_its_kernel_busy(monkeypatch):
    monkeypatch.setattr(relay, "TRAILING_SECONDS", 0)

    async def scene(rig):
        rig.relay.attach(rig)
        await answer_a_cell(rig)

        assert not rig.relay.has_work

    play(scene)


def test_a_cell_that_was_answered_but_never_went_idle_is_ended_when_the_guest_dies():
    async def scene(rig):
        rig.relay.attach(rig)
        reader, shell = await rig.subscriber(), rig.client("shell")
        await request(shell, "execute_request")
        cell = await rig.requests.get()
        rig.outgoing[Stream.SHELL].append(compose("execute_reply", {}, "", cell.header, cell.route))

        rig.relay.detach()
        rig.relay.fail_sent("KernelDied", "")

        assert (await read(shell)).content == {}
        assert (await read(reader)).content == {"execution_state": "idle"}

    play(scene)


def test_replies_go_to_the_newest_connection_with_an_identity():
    async def scene(rig):
        rig.client_said = lambda stream, message: not rig.relay.answer(stream, message, {})
        for _ in range(2):
            shell = rig.client("shell", identity=b"same")
            await request(shell, "kernel_info_request")

            assert (await read(shell)).type == "kernel_info_reply"

    play(scene)


def test_a_subscriber_gets_only_its_topics_until_it_cancels_them():
    async def scene(rig):
        reader = rig.client("iopub", zmq.SUB)
        for topic in (b"stream", b"status"):
            reader.subscribe(topic)
            assert (await read(reader)).content == {"subscription": topic.decode()}
        reader.unsubscribe(b"stream")
        reader.subscribe(b"other")
        await read(reader)

        for kind in ("stream", "error", "status"):
            rig.relay.publish(kind, {}, {})

        assert (await read(reader)).type == "status"
        (peer,) = rig.relay.sockets._channels["iopub"].peers
        assert set(peer.topics) == {b"status", b"other"}

    play(scene)


def test_the_commands_of_zmtp_3_1_are_understood():
    async def scene(rig):
        opening = bytearray(zmtp.opening(b"SUB"))
        opening[11] = 1
        reader, writer = await rig.raw("iopub", opening + b"\4\x0a\4PING\0\0abc")

        await reader.readuntil(b"\4\x08\4PONGabc")
        writer.write(b"\4\x0b\x09SUBSCRIBEx")
        await reader.readuntil(b'{"subscription": "x"}')

    play(scene)


def test_the_journal_stays_small_behind_a_request_that_is_never_answered(tmp_path):
    journal = Journal(tmp_path / "journal")
    stuck, *others = (compose("execute_request", {"code": "private"}, "") for _ in range(2000))

    journal.add(Stream.SHELL, stuck)
    for other in others:
        journal.add(Stream.SHELL, other)
        journal.remove(other.id)
        journal.commit()
    journal.close()

    assert (tmp_path / "journal").stat().st_size < 100_000
    with contextlib.closing(Journal(tmp_path / "journal")) as reopened:
        assert [(id_, m.content) for id_, (_, m) in reopened.requests.items()] == [(stuck.id, {})]
