"""Tells from a connection's first bytes which protocol it speaks, and to which name."""

import contextlib
import re
import ssl
import weakref

from space_kernels.egress.decisions import Refusal
from space_kernels.egress.streams import Stream

_LONGEST_HELLO = 64 * 1024
_HTTP = re.compile(rb"[A-Z-]+ (/|\* HTTP|https?://|\S+ HTTP/)")
_VERSION = re.compile(rb"\sHTTP/\d", re.IGNORECASE)


def is_tls(start: bytes) -> bool:
    return start[:2] in (b"\x16", b"\x16\x03")


def is_http(start: bytes) -> bool:
    return bool(_HTTP.match(start))


def is_plain_http2(start: bytes) -> bool:
    return start.startswith(b"PRI * HTTP/2.0\r\n")


class FirstLine:
    """Catches an HTTP request that escaped notice, by arriving in pieces or oddly spelt."""

    def __init__(self) -> None:
        self.ended = False
        self._tail = b""

    def shows_http(self, data: bytes) -> bool:
        line, newline, _ = (self._tail + data if self._tail else data.lstrip()).partition(b"\n")
        self.ended, self._tail = bool(newline), line[-8:]
        return bool(_VERSION.search(line))


# What each handshake named, for as long as the handshake lasts.
_names = weakref.WeakKeyDictionary[object, str | None]()


def _note_name(hello: object, name: str | None, _: object) -> int:
    _names.setdefault(hello, name)
    return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME


_PROBE = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_PROBE.sni_callback = _note_name


async def server_name(stream: Stream) -> str | None:
    """The SNI of the ClientHello, which is left in the stream."""
    incoming, seen = ssl.MemoryBIO(), bytearray()
    hello = _PROBE.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with contextlib.suppress(ssl.SSLError):
        while len(seen) < _LONGEST_HELLO and (data := await stream.read(16384)):
            seen += data
            incoming.write(data)
            with contextlib.suppress(ssl.SSLWantReadError):
                hello.do_handshake()
    if hello not in _names:
        raise Refusal("its TLS handshake is malformed or too long")
    stream.unread(bytes(seen))
    return _names[hello]
