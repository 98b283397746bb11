"""HTTP/1.1 messages. h11 parses them, and they are framed anew, so both ends read them alike."""

import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass

import h11

from space_kernels.egress.decisions import Refusal
from space_kernels.egress.streams import CHUNK, Stream

Headers = list[tuple[bytes, bytes]]

CHUNKED = (b"Transfer-Encoding", b"chunked")
LAST_CHUNK = b"0\r\n\r\n"

_LONGEST_HEAD = 64 * 1024
_MOST_HEADERS = 256
_JOINED = 16  # or a flood of tiny chunks would keep the event loop to itself
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection te trailer upgrade "
    b"transfer-encoding content-length http2-settings".split()
)


@dataclass(repr=False)
class Outgoing:
    """A request as it is made ready for the server. A body that is streamed is not in it."""

    method: str
    target: str
    headers: Headers
    body: bytes | None = None


class Message:
    """One message's head, and the means to read its body."""

    def __init__(
        self,
        stream: Stream,
        parser: h11.Connection,
        head: h11.Request | h11.Response | h11.InformationalResponse,
    ) -> None:
        self._stream, self._parser = stream, parser
        self.fields = list(head.headers)
        self.headers: Headers = [
            field for field in head.headers.raw_items() if field[0].lower() not in _HOP_BY_HOP
        ]
        self.chunked = bool(self.get(b"transfer-encoding"))
        self.length = int(length) if (length := self.get(b"content-length")) else None
        self.modern = head.http_version == b"1.1"
        self.keeps_alive = self.modern and b"close" not in self.tokens(b"connection")
        # Request smuggling lives on two parsers settling these differently (RFC 9112, 6.1).
        if self.chunked and (self.length is not None or not self.modern):
            raise h11.RemoteProtocolError("ambiguous framing")
        if len(self.fields) > _MOST_HEADERS or not head.http_version.startswith(b"1."):
            raise h11.RemoteProtocolError("too many headers, or not HTTP/1")

    def get(self, name: bytes) -> bytes:
        return b",".join(value for key, value in self.fields if key == name)

    def tokens(self, name: bytes) -> list[bytes]:
        return self.get(name).lower().replace(b",", b" ").split()

    def end(self) -> None:
        """Gives back to the stream what was read beyond this point."""
        self._stream.unread(self._parser.trailing_data[0])

    async def body(self, length: int | None) -> AsyncIterator[bytes]:
        """Trailers are dropped. A body of known length skips the parser, and its copying."""
        has_more = length is None
        while has_more:
            pieces, event = [], await _next(self._stream, self._parser, CHUNK)
            # Chunks that arrived together go on together, which saves a write and a turn for each.
            while isinstance(event, h11.Data):
                pieces.append(event.data)
                event = self._parser.next_event() if len(pieces) < _JOINED else h11.NEED_DATA
            has_more = event is h11.NEED_DATA
            if pieces:
                yield b"".join(pieces)
        self.end()
        while length:
            if not (data := await self._stream.read(length)):
                raise ConnectionResetError("the body was cut short")
            length -= len(data)
            yield data


class Request(Message):
    def __init__(self, stream: Stream, parser: h11.Connection, head: h11.Request) -> None:
        super().__init__(stream, parser, head)
        self.method, self.target = head.method.decode(), head.target.decode()
        self.has_body = self.chunked or bool(self.length)
        self.opens_websocket = (
            self.method == "GET" and not self.has_body and self.tokens(b"upgrade") == [b"websocket"]
        )


class Response(Message):
    def __init__(
        self, stream: Stream, parser: h11.Connection, head: h11.Response | h11.InformationalResponse
    ) -> None:
        super().__init__(stream, parser, head)
        self.status, self.reason = head.status_code, head.reason


async def read_request(stream: Stream) -> Request:
    parser = h11.Connection(h11.SERVER, _LONGEST_HEAD)
    head = await _next(stream, parser)
    if not isinstance(head, h11.Request):
        raise ConnectionResetError("no request came")
    return Request(stream, parser, head)


async def read_response(stream: Stream, method: str) -> Response:
    parser = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
    # The parser needs only the method, and leave to switch protocols, which the caller judges.
    parser.send(h11.Request(method=method, target="/", headers=[("Host", "_"), ("Upgrade", "_")]))
    if not await stream.peek():
        raise ConnectionResetError("no response came")
    head = await _next(stream, parser)
    assert isinstance(head, h11.Response | h11.InformationalResponse)
    return Response(stream, parser, head)


async def _next(stream: Stream, parser: h11.Connection, step: int = 8192) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await stream.read(step))
    return event


def head(start: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([start, *map(b": ".join, headers), b"", b""])


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def without(headers: Headers, names: Iterable[bytes]) -> Headers:
    unwanted = set(names)
    return [field for field in headers if field[0].lower() not in unwanted]


class Decoder:
    """Undoes a Content-Encoding in pieces of bounded size."""

    def __init__(self, codings: list[bytes]) -> None:
        if codings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise Refusal("the reply is compressed in a way that cannot be checked", status=502)
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self.complete = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        full = False
        while data or full:
            if self._zlib.eof:
                self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = self._zlib.decompress(data, CHUNK)
            except zlib.error:
                raise Refusal("the reply's compression is damaged", status=502) from None
            self.complete = self._zlib.eof
            data = self._zlib.unused_data if self.complete else self._zlib.unconsumed_tail
            full = len(piece) == CHUNK and not self.complete
            yield piece
