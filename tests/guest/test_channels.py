"""The agent's channels, against the libzmq that a kernel has."""

import contextlib
import json
import random
import time

import pytest
import zmq

from guest import channels, kernel_socket
from guest.loop import Loop
from space_kernels.link.endpoint import GuestEndpoint, HostEndpoint
from space_kernels.link.jupyter import Message, compose
from space_kernels.link.streams import Stream
from tests.support.notebook import PATIENCE


class Rig:
    def __init__(self, folder):
        self.loop, self.host, self.guest = Loop(), HostEndpoint(), GuestEndpoint()
        self.host.greet()
        self.exchange()
        self.channels = channels.Channels(self.loop, self.guest, folder, "")
        self.info = json.loads((folder / channels.CONNECTION_FILE).read_text())
        self.context = zmq.Context()
        self.context.sndhwm = 0

    def listen(self, name, kind):
        socket = self.context.socket(kind)
        socket.bind(f"ipc://{self.info['ip']}-{self.info[f'{name}_port']}")
        return socket

    def subscribed(self):
        iopub = self.listen("iopub", zmq.XPUB)
        self.until(lambda: iopub.poll(0))
        assert iopub.recv() == b"\1"
        return iopub

    def exchange(self):
        self.guest.receive(self.host.data_to_send())
        self.host.receive(self.guest.data_to_send())

    def until(self, found):
        deadline = time.monotonic() + PATIENCE
        while not (value := found()):
            assert time.monotonic() < deadline
            self.channels.tend()
            self.loop.turn(0.001)
        return value

    def at_the_host(self, stream):
        return self.until(lambda: self.exchange() or self.host.next_message(stream))

    def close(self):
        self.channels.close()
        self.context.destroy(linger=0)


@pytest.fixture
def rig(tmp_path_factory):
    with contextlib.closing(Rig(tmp_path_factory.mktemp("run"))) as rig:
        yield rig


def test_messages_of_any_size_wait_for_the_kernel_to_listen_and_cross_both_ways(rig):
    parts = [random.Random(size).randbytes(size) for size in (1, 0, 255, 256, 2**15 + 1, 3 * 2**20)]
    rig.channels.deliver(Stream.SHELL, parts)
    assert rig.channels.tend() is not None

    shell = rig.listen("shell", zmq.ROUTER)
    rig.until(lambda: shell.poll(0))
    assert shell.recv_multipart() == [b"agent", *parts]
    shell.send_multipart([b"agent", *parts])

    assert rig.at_the_host(Stream.SHELL) == parts


def test_once_all_is_connected_the_agent_needs_no_timer(rig):
    sockets = [rig.listen(name, zmq.ROUTER) for name in ("shell", "stdin", "control")]
    assert rig.channels.tend() is not None

    sockets.append(rig.subscribed())

    assert rig.channels.tend() is None


def test_a_socket_that_the_kernel_makes_anew_is_found_again(rig):
    rig.subscribed().close()
    rig.until(lambda: not rig.channels._sockets[Stream.IOPUB].connect())

    iopub = rig.subscribed()
    iopub.send(b"back")

    assert rig.at_the_host(Stream.IOPUB) == [b"back"]


def test_output_that_the_host_does_not_take_waits_in_the_kernel(rig, monkeypatch):
    monkeypatch.setattr(channels, "_LARGEST_BACKLOG", 5 * 2**20)
    iopub, sent = rig.subscribed(), [bytes([n]) * 2**20 for n in range(12)]
    for message in sent:
        iopub.send(message)

    rig.until(lambda: rig.guest.backlog(Stream.IOPUB) > 5 * 2**20)
    for _ in range(100):
        rig.channels.tend()
        rig.loop.turn(0.001)

    assert rig.guest.backlog(Stream.IOPUB) < 7 * 2**20
    assert [rig.at_the_host(Stream.IOPUB)[0] for _ in sent] == sent


def test_the_last_words_of_a_kernel_that_has_exited_are_passed_on(rig):
    iopub = rig.subscribed()
    iopub.send(b"last words")
    iopub.close()
    rig.context.term()

    rig.channels.close()
    rig.exchange()

    assert rig.host.next_message(Stream.IOPUB) == [b"last words"]


def test_a_message_too_large_for_the_link_becomes_a_notice_under_its_cell(rig, monkeypatch):
    monkeypatch.setattr(kernel_socket, "LARGEST_JUPYTER_MESSAGE", 2**16)
    iopub = rig.subscribed()

    iopub.send_multipart(compose("stream", {"text": "x" * 2**20}, "", {"msg_id": "c"}).to_wire())
    iopub.send(b"next")

    notice = Message.from_wire(rig.at_the_host(Stream.IOPUB))
    assert (notice.parent_id, "larger than" in notice.content["text"]) == ("c", True)
    assert rig.at_the_host(Stream.IOPUB) == [b"next"]
