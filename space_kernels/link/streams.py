"""One direction of one stream: messages laid end to end in a numbered run of bytes.

A sender keeps bytes until they are acknowledged, and runs at most WINDOW ahead. A receiver
acknowledges only while its consumer keeps up, so one acknowledgement is also the flow control.
"""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

WINDOW = 4 * 2**20
MOST_PARTS = 4096
_PREFIX = struct.Struct("<II")  # bytes that follow, number of parts


class LinkError(Exception):
    """The peer broke the protocol."""


class MessageTooLargeError(ValueError):
    pass


class Stream(enum.IntEnum):
    """In order of priority, so that an interrupt never waits behind output."""

    AGENT = 0
    CONTROL = 1
    STDIN = 2
    SHELL = 3
    FILES = 4
    IOPUB = 5


LARGEST_JUPYTER_MESSAGE = 256 * 2**20
LARGEST_MESSAGE = dict.fromkeys(Stream, LARGEST_JUPYTER_MESSAGE) | {
    Stream.AGENT: 2**20,
    Stream.FILES: 8 * 2**20,
}


@dataclass
class Sender:
    largest: int
    acknowledged: int = 0
    sent: int = 0
    backlog: bytearray = field(default_factory=bytearray)  # starts at `acknowledged`

    def add(self, parts: Sequence[bytes]) -> None:
        lengths = [len(part) for part in parts]
        size = 4 * len(lengths) + sum(lengths)
        if size > self.largest or len(lengths) > MOST_PARTS:
            raise MessageTooLargeError(size)
        self.backlog += struct.pack(f"<II{len(lengths)}I", size, len(lengths), *lengths)
        for part in parts:
            self.backlog += part

    def take(self, most: int) -> bytearray:
        start = self.sent - self.acknowledged
        piece = self.backlog[start : min(start + most, WINDOW)]
        self.sent += len(piece)
        return piece

    def acknowledge(self, offset: int) -> None:
        if not self.acknowledged <= offset <= self.sent:
            raise LinkError("an acknowledgement is out of range")
        del self.backlog[: offset - self.acknowledged]
        self.acknowledged = offset

    def resume(self, received: int, acknowledged: int) -> None:
        if not acknowledged <= received <= self.acknowledged + len(self.backlog):
            raise LinkError("the peer resumes at bytes that were never sent")
        self.sent = received
        self.acknowledge(acknowledged)


@dataclass
class Receiver:
    largest: int
    acknowledged: int = 0
    received: int = 0
    inbox: bytearray = field(default_factory=bytearray)

    def add(self, offset: int, piece: bytes | memoryview) -> None:
        if offset != self.received or offset + len(piece) > self.acknowledged + WINDOW:
            raise LinkError("a frame is out of order or beyond the window")
        self.inbox += piece
        self.received += len(piece)

    def next_message(self) -> list[bytes] | None:
        inbox = self.inbox
        if len(inbox) < _PREFIX.size:
            return None
        size, count = _PREFIX.unpack_from(inbox)
        if size > self.largest or count > MOST_PARTS or 4 * count > size:
            raise LinkError("a message is too large")
        if len(inbox) < _PREFIX.size + size:
            return None
        lengths = struct.unpack_from(f"<{count}I", inbox, _PREFIX.size)
        if 4 * count + sum(lengths) != size:
            raise LinkError("a message's parts do not add up")
        parts, position = [], _PREFIX.size + 4 * count
        with memoryview(inbox) as view:
            for length in lengths:
                parts.append(view[position : position + length].tobytes())
                position += length
        del inbox[:position]
        return parts

    def grant(self) -> bool:
        """Move the window once enough has arrived. Small messages cost no traffic of their own."""
        if self.received - self.acknowledged < WINDOW // 4:
            return False
        self.acknowledged = self.received
        return True
