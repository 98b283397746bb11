"""Two endpoints joined in memory, over a pipe that is cut anywhere."""

import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space_kernels.link.endpoint import LARGEST_PAYLOAD, GuestEndpoint, HostEndpoint
from space_kernels.link.streams import WINDOW, LinkError, MessageTooLargeError, Stream


class Pair:
    def __init__(self):
        self.host, self.guest = HostEndpoint(), GuestEndpoint()
        self.peer = {self.host: self.guest, self.guest: self.host}
        self.wire = {end: bytearray() for end in self.peer}  # by sender
        self.sent = {(end, stream): [] for end in self.peer for stream in Stream}
        self.delivered = {key: [] for key in self.sent}
        self.host.greet()

    def send(self, end, stream, parts):
        end.send(stream, parts)
        self.sent[end, stream].append(parts)

    def carry(self, end, most=2**30):
        self.wire[end] += end.data_to_send()
        piece = bytes(self.wire[end][:most])
        del self.wire[end][:most]
        self.peer[end].receive(piece)
        return bool(piece)

    def consume(self, end, stream):
        while (message := self.peer[end].next_message(stream)) is not None:
            self.delivered[end, stream].append(message)

    def cut(self, *, guest_notices, again=False):
        self.wire[self.host].clear()
        if guest_notices:
            self.wire[self.guest].clear()
            self.guest.connection_lost()
        self.host.greet(again=again)

    def flow(self, streams=Stream):
        while True:
            for end in self.peer:
                for stream in streams:
                    self.consume(end, stream)
            if not (self.carry(self.host) | self.carry(self.guest)):
                return

    def settle(self):
        self.flow()
        if not self.host.connected:  # the host's patience runs out
            self.cut(guest_notices=False, again=True)
            self.flow()


@settings(max_examples=300)
@given(st.integers(), st.booleans())
def test_every_message_arrives_once_and_in_order_wherever_the_pipe_is_cut(seed, serial):
    rng, pair = random.Random(seed), Pair()
    for _ in range(150):
        end, stream = rng.choice([pair.host, pair.guest]), rng.choice(list(Stream))
        action = rng.random()
        if action < 0.25 and (end is pair.host or pair.guest.epoch):
            sizes = [rng.choice([0, 1, 9, 300, 200_000]) for _ in range(rng.randrange(4))]
            pair.send(end, stream, [rng.randbytes(size) for size in sizes])
        elif action < 0.3:
            pair.send(pair.host, Stream.SHELL, [bytes([rng.randrange(256)]) * 900_000])
        elif action < 0.75:
            pair.carry(end, rng.choice([1, 7, 15, 100, 130, 5000, 2**20]))
        elif action < 0.92:
            pair.consume(end, stream)
        else:
            pair.cut(guest_notices=not serial, again=rng.random() < 0.3)
    pair.settle()

    assert pair.delivered == pair.sent


@pytest.mark.parametrize("guest_notices", [True, False], ids=["vsock", "serial"])
def test_a_cut_after_each_byte_of_a_conversation_loses_nothing(guest_notices):
    for offset in range(260):
        for cut_side in ("host", "guest"):
            pair = Pair()
            pair.send(pair.host, Stream.SHELL, [b"request", b"buffer"])
            if offset % 2:
                pair.flow()
                pair.send(pair.guest, Stream.IOPUB, [b"output" * 20])
                pair.send(pair.host, Stream.AGENT, [b"order" * 20])
            pair.carry(getattr(pair, cut_side), offset // 2 + 1)

            pair.cut(guest_notices=guest_notices)
            pair.settle()

            assert pair.delivered == pair.sent, (offset, cut_side)


def test_a_stream_that_nobody_reads_holds_back_only_itself():
    pair = Pair()
    pair.flow()
    for _ in range(3 * WINDOW // 100_000):
        pair.send(pair.guest, Stream.IOPUB, [bytes(100_000)])
    pair.send(pair.guest, Stream.CONTROL, [b"reply"])

    pair.flow([Stream.CONTROL])

    assert pair.delivered[pair.guest, Stream.CONTROL] == [[b"reply"]]
    assert len(pair.host.receivers[Stream.IOPUB].inbox) == WINDOW
    pair.flow()
    assert pair.delivered == pair.sent


def test_an_order_overtakes_a_large_message():
    pair = Pair()
    pair.flow()
    pair.send(pair.host, Stream.SHELL, [bytes(20 * LARGEST_PAYLOAD)])
    pair.carry(pair.host)
    pair.send(pair.host, Stream.AGENT, [b"interrupt"])

    pair.carry(pair.host)

    assert pair.guest.next_message(Stream.AGENT) == [b"interrupt"]
    assert pair.guest.next_message(Stream.SHELL) is None


def test_a_clone_starts_afresh_with_a_new_host():
    pair = Pair()
    pair.flow()
    pair.send(pair.guest, Stream.IOPUB, [b"from the template"])
    host = HostEndpoint()
    host.greet()

    pair.guest.receive(host.data_to_send())
    pair.guest.send(Stream.IOPUB, [b"from the clone"])
    host.receive(pair.guest.data_to_send())

    assert host.next_message(Stream.IOPUB) == [b"from the clone"]


def test_a_message_over_the_limit_is_refused_at_both_ends():
    pair = Pair()
    pair.flow()
    with pytest.raises(MessageTooLargeError):
        pair.guest.send(Stream.AGENT, [bytes(2**20)])

    pair.guest.senders[Stream.AGENT].largest *= 2
    pair.guest.send(Stream.AGENT, [bytes(2**20)])
    pair.carry(pair.guest)
    with pytest.raises(LinkError, match="too large"):
        pair.host.next_message(Stream.AGENT)


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 199), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_frames_raise_only_link_errors(damage):
    pair = Pair()
    pair.carry(pair.host)
    pair.guest.send(Stream.SHELL, [b"a" * 20, b"b" * 20])
    data = bytearray(pair.guest.data_to_send())
    for position, value in damage:
        data[position] = value

    with contextlib.suppress(LinkError):
        pair.host.receive(bytes(data))
        for stream in Stream:
            message = pair.host.next_message(stream)
            assert message is None or sum(map(len, message)) <= 48


def test_what_a_guest_repeats_for_a_new_epoch_comes_before_all_else():
    guest = GuestEndpoint(lambda: guest.send(Stream.FILES, [b"repeated"]))
    host = HostEndpoint()
    for _ in range(2):  # the second greeting is of the same epoch
        host.greet()
        guest.receive(host.data_to_send())
    guest.send(Stream.FILES, [b"new"])
    host.receive(guest.data_to_send())

    assert [host.next_message(Stream.FILES) for _ in range(3)] == [[b"repeated"], [b"new"], None]
