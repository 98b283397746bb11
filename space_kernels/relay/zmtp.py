"""ZMQ's wire protocol, ZMTP 3 with no security mechanism, for the end that listens. It does no I/O.

libzmq counts messages and not bytes, and holds any number of parts of one. So it could not bound
what one user's client makes a shared daemon keep.
"""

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


def opening(kind: bytes) -> bytes:
    return _GREETING + _command(b"READY", b"\x0bSocket-Type" + len(kind).to_bytes(4) + kind)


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


class Reader:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._greeted = self._ready = False
        self._parts: list[bytes] = []
        self._whole = True
        self._flags: int | None = None  # of the frame whose body is awaited
        self._awaited = 0
        self.reserved = 0  # for the message under way

    def feed(self, data: bytes, room: int) -> Iterator[Ready | Ping | Received]:
        """A message of more than `room` bytes is passed over as it arrives."""
        buffer = self._buffer
        buffer += data
        if not self._greeted and not self._read_greeting():
            return
        while self._flags is not None or self._read_header(room):
            assert self._flags is not None
            flags, size = self._flags, self._awaited
            if not self._whole:
                self._awaited -= min(size, len(buffer))
                del buffer[: size - self._awaited]
                if self._awaited:
                    return
            elif len(buffer) < size:
                return
            else:
                with memoryview(buffer) as view:
                    self._parts.append(view[:size].tobytes())
                del buffer[:size]
            self._flags = None
            if flags & _COMMAND:
                yield from self._obey(self._parts.pop())
            elif not flags & _MORE:
                message = Received(self._parts, self._whole)
                self._parts, self._whole, self.reserved = [], True, 0
                yield message

    def _read_greeting(self) -> bool:
        buffer = self._buffer
        if len(buffer) < len(_GREETING):
            return False
        if buffer[0] != 0xFF or not buffer[9] & 1 or buffer[10] < 3 or buffer[12:32] != _NULL:
            raise ProtocolError("this is not ZMTP 3 without a security mechanism")
        del buffer[: len(_GREETING)]
        self._greeted = True
        return True

    def _read_header(self, room: int) -> bool:
        buffer = self._buffer
        length = _LONG_HEADER.size if buffer and buffer[0] & _LONG else 2
        if len(buffer) < length:
            return False
        flags, size = buffer[0], int.from_bytes(buffer[1:length])
        del buffer[:length]
        if flags & _COMMAND:
            if not 0 < size <= _LARGEST_COMMAND or not self._whole:
                raise ProtocolError("a command is malformed")
        elif not self._ready:
            raise ProtocolError("a message came before the handshake")
        elif self._whole and self.reserved + size <= room and len(self._parts) < MOST_PARTS:
            self.reserved += size
        else:
            self._whole = False
        self._flags, self._awaited = flags, size
        return True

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
