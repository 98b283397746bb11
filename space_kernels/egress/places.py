"""The places in a request where a value can stand for a placeholder, and its spelling in each."""

import base64
import binascii
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote_from_bytes

HEADER, QUERY, FORM, JSON = PLACES = ("header", "query", "form", "json")


def for_url(value: bytes) -> bytes:
    return quote_from_bytes(value, "").encode()


def for_json(value: bytes) -> bytes:
    return json.dumps(value.decode(errors="replace"))[1:-1].encode()


@dataclass(frozen=True)
class Place:
    name: str | None  # None where no secret may go
    words: str
    encode: Callable[[bytes], bytes] = bytes
    # Escapes that the value's first letters would complete. Its echo would then pass the mask.
    unfinished: tuple[bytes, ...] = ()

    def swap(self, data: bytes, old: bytes, new: bytes) -> bytes:
        escaped = re.escape(old)
        pattern = escaped + b"".join(b"(?<!%b%b)" % (each, escaped) for each in self.unfinished)
        if self.name == HEADER and (login := _basic_login(data)) and old in login:
            return b"Basic " + base64.b64encode(login.replace(old, new))
        encoded = self.encode(new)
        return re.sub(pattern, lambda _: encoded, data)

    def count(self, data: bytes, old: bytes) -> int:
        return data.count(old) + (_basic_login(data).count(old) if self.name == HEADER else 0)


_PERCENT = (b"%", b"%[0-9A-Fa-f]")
_BACKSLASH = (rb"\\", *(rb"\\u[0-9A-Fa-f]{%d}" % digits for digits in range(4)))

IN_HEADER = Place(HEADER, "a header")
IN_PATH = Place(None, "a URL's path")
IN_QUERY = Place(QUERY, "a query", for_url, _PERCENT)
IN_OTHER_BODY = Place(None, "a body whose Content-Type is neither a form's nor JSON's")
_IN_BODY = {
    b"application/x-www-form-urlencoded": Place(FORM, "a form", for_url, _PERCENT),
    b"multipart/form-data": Place(FORM, "a form"),
    b"application/json": Place(JSON, "a JSON body", for_json, _BACKSLASH),
}


def of_body(content_type: bytes) -> Place:
    kind = content_type.partition(b";")[0].strip().lower()
    return _IN_BODY.get(b"application/json" if kind.endswith(b"+json") else kind, IN_OTHER_BODY)


def _basic_login(value: bytes) -> bytes:
    if value[:6].lower() == b"basic ":
        with contextlib.suppress(binascii.Error):
            return base64.b64decode(value[6:].strip(), validate=True)
    return b""
