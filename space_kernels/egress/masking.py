"""Hides secrets in replies. A mask is as long as what it hides, so framing stays true."""

import base64
import functools
import html
import json
import re
from collections.abc import Iterable
from urllib.parse import quote_from_bytes

from space_kernels.egress.places import for_json, for_url

# A shorter piece of base64 would turn up by chance.
_SHORTEST_FRAGMENT = 6
# What common libraries leave unescaped in a URL.
_LEFT_IN_URLS = ("", "/", "!'()*", "!$'()*,/:;?@", "!$&'()*+,/:;=?@")


def _for_html(value: bytes) -> bytes:
    return html.escape(value.decode("latin-1")).encode("latin-1")


def _escaped(value: bytes) -> set[bytes]:
    in_urls = {quote_from_bytes(value, safe).encode() for safe in _LEFT_IN_URLS}
    in_urls |= {form.replace(b"%20", b"+") for form in in_urls}
    in_urls.add(re.sub(rb"%..", lambda escape: escape[0].lower(), for_url(value)))
    text = value.decode(errors="replace")
    in_json = {for_json(value), json.dumps(text, ensure_ascii=False)[1:-1].encode()}
    for form in list(in_json):  # as PHP and Go write it
        in_json.add(form.replace(b"/", b"\\/"))
        in_json.add(re.sub(rb"[<>&]", lambda sign: b"\\u%04x" % sign[0][0], form))
    return {value, *in_urls, *in_json, _for_html(value)}


def _in_base64(value: bytes) -> set[bytes]:
    """Inside Basic credentials or a cursor, the value may start at any of three offsets."""
    fragments = {
        encode(bytes(offset) + value)[(offset * 8 + 5) // 6 : (offset + len(value)) * 8 // 6]
        for offset in range(3)
        for encode in (base64.b64encode, base64.urlsafe_b64encode)
    }
    return {fragment for fragment in fragments if len(fragment) >= _SHORTEST_FRAGMENT}


@functools.lru_cache(maxsize=256)
def _spellings(value: bytes) -> dict[bytes, bytes]:
    """The forms in which servers commonly echo a value, each with a part of it to look for first.

    Most forms share that part, so a reply is searched once for all of them.
    """
    once = {value, for_url(value), for_json(value), _for_html(value)}
    forms = {form for each in once for form in _escaped(each)} | _in_base64(value)
    shared = max(re.split(rb"[^\w.-]", value), key=len)
    return {form: shared if shared in form else form for form in forms}


def swap_back(link: bytes, value: bytes, placeholder: bytes) -> bytes:
    path, mark, query = link.partition(b"?")
    for form in sorted(_escaped(value), key=len, reverse=True):
        query = query.replace(form, placeholder)
    return path + mark + query


class Mask:
    def __init__(self, values: Iterable[bytes], exact: Iterable[bytes] = ()) -> None:
        """`exact` are hidden only as they are spelt."""
        self._clues = {form: form for form in exact}
        for value in values:
            self._clues |= _spellings(value)
        self._forms = sorted(self._clues, key=len, reverse=True)
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        found = {clue for clue in set(self._clues.values()) if clue in data}
        for form in self._forms if found else ():
            if self._clues[form] in found:
                data = data.replace(form, b"*" * len(form))
        return data

    def feed(self, data: bytes) -> bytes:
        """Holds back only an end that could begin a secret, so that event streams still flow."""
        data = self.whole(self._held + data)
        cut = min((_start_of_partial(data, form) for form in self._forms), default=len(data))
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


def _start_of_partial(data: bytes, form: bytes) -> int:
    start = data.find(form[0], max(0, len(data) - len(form) + 1))
    while start >= 0 and not form.startswith(data[start:]):
        start = data.find(form[0], start + 1)
    return len(data) if start < 0 else start
