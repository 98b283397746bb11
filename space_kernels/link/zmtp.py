"""ZMQ's wire protocol, ZMTP 3 with no security mechanism, for the relay and the agent. No I/O.

libzmq counts messages and not bytes, and holds any number of parts of one. So it could not bound
what one user's client makes a shared daemon keep. In the agent it would add a thread to each hop.
"""

import io
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from space_kernels.link.streams import MOST_PARTS

_SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
_NULL = b"NULL".ljust(20, b"\0")
_GREETING = (_SIGNATURE + b"\3\0" + _NULL).ljust(64, b"\0")
_MORE, _LONG, _COMMAND = 1, 2, 4
_LONG_HEADER = struct.Struct(">BQ")
_SHORT_HEADERS = [bytes((_MORE, size)) for size in range(256)]
_LARGEST_COMMAND, _LONGEST_IDENTITY = 2**13, 255
_LARGEST_COPIED = 2**15


class ProtocolError(Exception):
    pass


class Ready(NamedTuple):
    identity: bytes


class Ping(NamedTuple):
    answer: bytes


class Received(NamedTuple):
    parts: list[bytes]
    whole: bool = True  # if not, it was too large, and these are the parts that came first


def _command(name: bytes, body: bytes) -> bytes:
    return bytes((_COMMAND, 1 + len(name) + len(body), len(name))) + name + body


def _property(name: bytes, value: bytes) -> bytes:
    return bytes((len(name),)) + name + len(value).to_bytes(4) + value


def opening(kind: bytes, identity: bytes = b"") -> bytes:
    named = _property(b"Identity", identity) if identity else b""
    return _GREETING + _command(b"READY", _property(b"Socket-Type", kind) + named)


def encode(parts: Sequence[bytes]) -> list[bytes]:
    """Pieces to write in order. A large part is a piece of its own, so that it is not copied."""
    pieces: list[bytes] = []
    run: list[bytes] = []
    left = len(parts)
    for part in parts:
        left -= 1
        if (size := len(part)) < 256:
            run += _SHORT_HEADERS[size] if left else bytes((0, size)), part
            continue
        run.append(_LONG_HEADER.pack(_LONG | _MORE if left else _LONG, size))
        if size <= _LARGEST_COPIED:
            run.append(part)
        else:
            pieces += b"".join(run), part
            run = []
    return [*pieces, b"".join(run)] if run else pieces


def _identity(properties: bytes) -> bytes:
    while properties:
        name, rest = properties[1 : 1 + properties[0]], properties[1 + properties[0] :]
        end = 4 + int.from_bytes(rest[:4])
        if len(rest) < end:
            raise ProtocolError("a property is cut short")
        if name.lower() == b"identity":
            if end - 4 > _LONGEST_IDENTITY:
                raise ProtocolError("an identity is too long")
            return rest[4:end]
        properties = rest[end:]
    return b""


def _check_greeting(data: bytes) -> None:
    if data[0] != 0xFF or not data[9] & 1 or data[10] < 3 or data[12:32] != _NULL:
        raise ProtocolError("this is not ZMTP 3 without a security mechanism")


class Reader:
    def __init__(self) -> None:
        self._rest = b""  # the start of the greeting, or of a frame's header
        self._greeted = self._ready = False
        self._parts: list[bytes] = []
        self._whole = True
        self._body: io.BytesIO | None = None  # of a frame that comes in pieces
        self._flags = self._awaited = 0  # of that frame
        self.reserved = 0  # for the message under way

    def feed(self, data: bytes, room: int) -> Iterator[Ready | Ping | Received]:
        """A message of more than `room` bytes is passed over as it arrives."""
        data, at = self._rest + data, 0
        end = len(data)
        if not self._greeted and end >= len(_GREETING):
            _check_greeting(data)
            self._greeted, at = True, len(_GREETING)
        while self._greeted and at < end:
            if self._body:
                part, at = self._continue_frame(self._body, data, at)
                if part is None:
                    break
                flags = self._flags
            else:
                flags = data[at]
                start = at + (_LONG_HEADER.size if flags & _LONG else 2)
                if start > end:
                    break
                size = int.from_bytes(data[at + 1 : start])
                self._admit(flags, size, room)
                if (at := start + size) > end:
                    self._body, self._flags, self._awaited, at = io.BytesIO(), flags, size, start
                    continue
                part = data[start:at]
            if flags & _COMMAND:
                yield from self._obey(part)
                continue
            if self._whole:
                self._parts.append(part)
            if not flags & _MORE:
                message = Received(self._parts, self._whole)
                self._parts, self._whole, self.reserved = [], True, 0
                yield message
        self._rest = data[at:]

    def _admit(self, flags: int, size: int, room: int) -> None:
        if flags & _COMMAND:
            if not 0 < size <= _LARGEST_COMMAND or not self._whole:
                raise ProtocolError("a command is malformed")
        elif not self._ready:
            raise ProtocolError("a message came before the handshake")
        elif self._whole and self.reserved + size <= room and len(self._parts) < MOST_PARTS:
            self.reserved += size
        else:
            self._whole = False

    def _continue_frame(self, body: io.BytesIO, data: bytes, at: int) -> tuple[bytes | None, int]:
        """Gives the frame if it is now whole, and where in `data` it got to."""
        size = min(self._awaited, len(data) - at)
        if self._whole:
            body.write(memoryview(data)[at : at + size])
        self._awaited -= size
        if self._awaited:
            return None, at + size
        self._body = None
        return body.getvalue(), at + size  # which does not copy it

    def _obey(self, command: bytes) -> Iterator[Ready | Ping | Received]:
        name, body = command[1 : 1 + command[0]], command[1 + command[0] :]
        if (name == b"READY") == self._ready:
            raise ProtocolError("the handshake must come first, and once")
        if name == b"READY":
            self._ready = True
            yield Ready(_identity(body))
        elif name == b"PING":
            yield Ping(_command(b"PONG", body[2:18]))
        elif name in (b"SUBSCRIBE", b"CANCEL"):  # version 3.0 sends these as messages
            yield Received([bytes((name == b"SUBSCRIBE",)) + body])
