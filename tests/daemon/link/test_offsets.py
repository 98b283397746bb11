"""What the marks let a new host end do with the same guest end."""

import errno
import os

import pytest

from space_kernels.daemon.link.offsets import AdoptedEndpoint, Offsets
from space_kernels.link.endpoint import GuestEndpoint, HostEndpoint
from space_kernels.link.streams import WINDOW, Stream
from space_kernels.workspace import calls


class Pair:
    def __init__(self, folder):
        self.folder, self.guest = folder, GuestEndpoint()
        self.connect(HostEndpoint())

    def connect(self, host):
        self.host, self.marks = host, Offsets(self.folder, host)
        host.greet(again=True)
        self.exchange()
        assert host.connected

    def exchange(self):
        for _ in range(WINDOW // 2**17):
            self.marks.write()
            self.guest.receive(self.host.data_to_send())
            self.host.receive(self.guest.data_to_send())

    def adopt(self):
        """True if the epoch carries on."""
        epoch = self.guest.epoch
        self.marks.close()
        self.connect(AdoptedEndpoint(self.folder))
        return self.guest.epoch == epoch


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path)
    yield pair
    pair.marks.close()


def test_an_unanswered_workspace_call_comes_again_marked_as_a_repeat(pair):
    answered, taken, waiting = (calls.pack(calls.UNLINK, name) for name in (b"/a", b"/b", b"/c"))
    for call in (answered, taken, waiting):
        pair.guest.send(Stream.FILES, call)
    pair.exchange()
    assert [pair.marks.next_call() for _ in range(2)] == [answered, taken]
    pair.host.send(Stream.FILES, [calls.OK])
    pair.marks.call_answered()
    pair.exchange()

    assert pair.adopt()
    assert pair.adopt()

    assert [pair.marks.next_call() for _ in range(3)] == [calls.repeated(taken), waiting, None]


def test_a_message_whose_start_is_gone_from_both_ends_begins_a_new_epoch(pair):
    pair.guest.send(Stream.IOPUB, [bytes(2 * WINDOW)])
    pair.exchange()
    assert pair.host.next_message(Stream.IOPUB) is None
    pair.marks.write()

    assert not pair.adopt()


def test_marks_that_cannot_be_written_are_not_trusted(pair, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    pair.guest.send(Stream.IOPUB, [b"once"])
    pair.exchange()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        assert pair.host.next_message(Stream.IOPUB) == [b"once"]
        pair.marks.write()

    assert not pair.adopt()
    assert pair.host.next_message(Stream.IOPUB) is None


def test_a_flood_of_output_is_resumed_without_a_gap(pair):
    output = [[bytes([number]) * 100_001] for number in range(100)]
    for message in output:
        pair.guest.send(Stream.IOPUB, message)
    received = []

    for _ in output:
        pair.exchange()
        while message := pair.host.next_message(Stream.IOPUB):
            received.append(message)
        pair.marks.write()
        assert pair.adopt()
        if len(received) == len(output):
            break

    assert received == output
