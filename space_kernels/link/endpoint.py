"""One end of the link: streams multiplexed over a byte pipe that may be cut anywhere.

The host opens each connection with a greeting and the guest answers with its own. A greeting says
how far each stream got, and the other end replays from there. A new epoch starts every stream
afresh, which is what a clone needs.

A serial port does not tell the guest that a connection was cut, so a greeting can land in the
middle of a frame. Every frame therefore ends with its connection's tag. A wrong tag makes the
guest search for the next greeting, and the host pads a repeated greeting to end any open frame.
"""

import os
import struct
from collections.abc import Callable, Sequence

from space_kernels.link.streams import (
    LARGEST_MESSAGE,
    LEAST_GRANT,
    LinkError,
    Piece,
    Receiver,
    Sender,
    Stream,
)

VSOCK_PORT = 1024
LARGEST_PAYLOAD = 2**17
_MAGIC = b"\xf5SPACE\x00\x01"  # ends with the protocol's version
_TAG_SIZE = 8
_GREETING = struct.Struct(f"<8s8s8s{2 * len(Stream)}Q8s")  # magic, tag, epoch, offsets, tag
_HEADER = struct.Struct("<BBIQ")  # kind, stream, payload length, offset
_DATA, _ACK = 1, 2
_PADDING = bytes(_HEADER.size + LARGEST_PAYLOAD + _TAG_SIZE)


class Endpoint:
    """What the two ends share. Use HostEndpoint or GuestEndpoint."""

    def __init__(self, epoch: bytes) -> None:
        self.connected = False
        self._tag = b""
        self._incoming = bytearray()
        self._urgent = bytearray()  # greetings and acknowledgements
        self._begin_epoch(epoch)

    def _begin_epoch(self, epoch: bytes) -> None:
        self.epoch = epoch
        self.senders = [Sender(LARGEST_MESSAGE[stream]) for stream in Stream]
        self.receivers = [Receiver(LARGEST_MESSAGE[stream]) for stream in Stream]

    def send(self, stream: Stream, parts: Sequence[Piece]) -> None:
        self.senders[stream].add(parts)

    def backlog(self, stream: Stream) -> int:
        return self.senders[stream].kept

    def is_quiet(self, stream: Stream) -> bool:
        """True if `next_message` would do nothing. This costs much less."""
        receiver = self.receivers[stream]
        return not receiver.inbox and receiver.received - receiver.acknowledged < LEAST_GRANT

    def next_message(self, stream: Stream) -> list[bytes] | None:
        """A consumer that stops calling this holds back that stream's sender, and no other."""
        receiver = self.receivers[stream]
        message = receiver.next_message()
        if message is None and receiver.grant() and self.connected:
            self._urgent += _HEADER.pack(_ACK, stream, 0, receiver.acknowledged) + self._tag
        return message

    def data_to_send(self) -> bytes:
        """The next bytes for the pipe. Ask only when it has room, or priorities mean nothing."""
        pieces: list[Piece | bytearray] = [self._urgent]
        self._urgent = bytearray()
        if self.connected:
            for stream, sender in enumerate(self.senders):
                offset = sender.sent
                if sender.unsent and (payload := sender.take(LARGEST_PAYLOAD)):
                    header = _HEADER.pack(_DATA, stream, sender.sent - offset, offset)
                    pieces += header, *payload, self._tag
        return b"".join(pieces)

    def connection_lost(self) -> None:
        self.connected = False
        self._incoming.clear()
        self._urgent.clear()

    def receive(self, data: Piece) -> bool:
        """False if the bytes completed nothing."""
        self._incoming += data
        completed = False
        while self._incoming and (self._read_frame() if self.connected else self._read_greeting()):
            completed = True
        return completed

    def _read_frame(self) -> bool:
        incoming = self._incoming
        if len(incoming) < _HEADER.size:
            return False
        kind, stream, length, offset = _HEADER.unpack_from(incoming)
        if kind not in (_DATA, _ACK) or stream >= len(self.senders) or length > LARGEST_PAYLOAD:
            return self._lost_framing()
        end = _HEADER.size + length
        if len(incoming) < end + _TAG_SIZE:
            return False
        if not incoming.startswith(self._tag, end):
            del incoming[:end]
            return self._lost_framing()
        if kind == _ACK:
            self.senders[stream].acknowledge(offset)
        else:
            with memoryview(incoming) as view, view[_HEADER.size : end] as payload:
                self.receivers[stream].add(offset, payload)
        del incoming[: end + _TAG_SIZE]
        return True

    def _find_greeting(self, prefix: bytes) -> tuple[bytes, bytes, list[int]] | None:
        while True:
            start = self._incoming.find(prefix)
            del self._incoming[: start if start >= 0 else -len(prefix)]
            if start < 0 or len(self._incoming) < _GREETING.size:
                return None
            _, tag, epoch, *offsets, closing_tag = _GREETING.unpack_from(self._incoming)
            if tag == closing_tag and any(tag):  # or else it was cut short, and padding followed
                del self._incoming[: _GREETING.size]
                return tag, epoch, offsets
            del self._incoming[:1]

    def _greeting(self) -> bytes:
        offsets = [n for each in self.receivers for n in (each.received, each.acknowledged)]
        return _GREETING.pack(_MAGIC, self._tag, self.epoch, *offsets, self._tag)

    def _resume(self, offsets: list[int]) -> None:
        for stream, sender in enumerate(self.senders):
            sender.resume(*offsets[2 * stream : 2 * stream + 2])
        self.connected = True

    def _read_greeting(self) -> bool:
        raise NotImplementedError

    def _lost_framing(self) -> bool:
        raise NotImplementedError


class HostEndpoint(Endpoint):
    def __init__(self) -> None:
        super().__init__(os.urandom(8))

    def greet(self, *, again: bool = False) -> None:
        """Begin a connection. Pass `again` when the last greeting went unanswered."""
        self.connection_lost()
        self._tag = os.urandom(_TAG_SIZE)
        self._urgent += (_PADDING if again else b"") + self._greeting()

    def _read_greeting(self) -> bool:
        if not (greeting := self._find_greeting(_MAGIC + self._tag)):
            return False
        self._resume(greeting[2])
        # The consumer may have caught up since the greeting went out.
        for stream, receiver in enumerate(self.receivers):
            self._urgent += _HEADER.pack(_ACK, stream, 0, receiver.acknowledged) + self._tag
        return True

    def _lost_framing(self) -> bool:
        raise LinkError("a frame is malformed")


class GuestEndpoint(Endpoint):
    def __init__(self, on_new_epoch: Callable[[], None] = lambda: None) -> None:
        super().__init__(b"")
        self._on_new_epoch = on_new_epoch

    def _read_greeting(self) -> bool:
        if not (greeting := self._find_greeting(_MAGIC)):
            return False
        self._tag, epoch, offsets = greeting
        if epoch != self.epoch:
            self._begin_epoch(epoch)
            self._on_new_epoch()  # now, before anything else is sent in it
        self._resume(offsets)
        self._urgent = bytearray(self._greeting())
        return True

    def _lost_framing(self) -> bool:
        self.connected = False
        return True
