"""One direction of one stream: messages laid end to end in a numbered run of bytes.

A sender keeps bytes until they are acknowledged, and runs at most WINDOW ahead. A receiver
acknowledges only while its consumer keeps up, so one acknowledgement is also the flow control.
"""

import enum
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

WINDOW = 4 * 2**20
LEAST_GRANT = WINDOW // 4
MOST_PARTS = 4096
_LARGEST_JOINED = 2**15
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


Piece = bytes | memoryview


def _split_off(pieces: deque[Piece], most: int) -> list[Piece]:
    """Removes up to `most` bytes from the front, and copies none."""
    front = []
    while pieces and most > 0:
        piece = pieces.popleft()
        if len(piece) > most:
            view = memoryview(piece)
            piece = view[:most]
            pieces.appendleft(view[most:])
        front.append(piece)
        most -= len(piece)
    return front


class Sender:
    """It keeps pieces, because one buffer would be copied whole again and again as it slid."""

    def __init__(self, largest: int) -> None:
        self.largest = largest
        self.acknowledged = self.sent = 0
        self.kept = 0  # bytes, from `acknowledged` on
        self.unsent: deque[Piece] = deque()
        self._in_flight: deque[Piece] = deque()

    @property
    def backlog(self) -> bytes:
        """A copy of all that is kept. Set it only while none of it is in flight."""
        return b"".join((*self._in_flight, *self.unsent))

    @backlog.setter
    def backlog(self, data: bytes) -> None:
        assert not self._in_flight
        self.unsent, self.kept = deque([data] if data else []), len(data)

    def add(self, parts: Sequence[Piece]) -> None:
        lengths = list(map(len, parts))
        size = 4 * len(lengths) + sum(lengths)
        if size > self.largest or len(lengths) > MOST_PARTS:
            raise MessageTooLargeError(size)
        prefix = struct.pack(f"<II{len(lengths)}I", size, len(lengths), *lengths)
        if size <= _LARGEST_JOINED:
            self.unsent.append(b"".join((prefix, *parts)))
        else:
            self.unsent += prefix, *filter(len, parts)
        self.kept += _PREFIX.size + size

    def take(self, most: int) -> list[Piece]:
        pieces = _split_off(self.unsent, min(most, self.acknowledged + WINDOW - self.sent))
        self._in_flight += pieces
        self.sent += sum(map(len, pieces))
        return pieces

    def acknowledge(self, offset: int) -> None:
        if not self.acknowledged <= offset <= self.sent:
            raise LinkError("an acknowledgement is out of range")
        _split_off(self._in_flight, offset - self.acknowledged)
        self.kept -= offset - self.acknowledged
        self.acknowledged = offset

    def resume(self, received: int, acknowledged: int) -> None:
        if not self.acknowledged <= acknowledged <= received <= self.acknowledged + self.kept:
            raise LinkError("the peer resumes at bytes that were never sent")
        self.unsent.extendleft(reversed(self._in_flight))
        self._in_flight = deque(_split_off(self.unsent, received - self.acknowledged))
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
        """Move the window once enough has arrived. Small messages cost no traffic of their own.

        It stops between messages if it can, so that the sender could repeat the next one whole.
        """
        offset = self.received - (len(self.inbox) if len(self.inbox) < WINDOW // 2 else 0)
        if offset - self.acknowledged < LEAST_GRANT:
            return False
        self.acknowledged = offset
        return True
