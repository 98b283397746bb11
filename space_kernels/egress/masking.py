"""Hides secrets in replies. A mask is as long as what it hides, so framing stays true."""

import base64
import json
from collections.abc import Iterable
from urllib.parse import quote_from_bytes

# A shorter piece of base64 would turn up by chance.
_SHORTEST_FRAGMENT = 6


def spellings(value: bytes) -> set[bytes]:
    """The forms in which servers commonly echo a value."""
    escaped = json.dumps(value.decode(errors="replace"))[1:-1].encode()
    forms = {value, escaped, escaped.replace(b"/", b"\\/")}
    forms |= {quote_from_bytes(value, safe).encode() for safe in ("", "/")}
    # Inside Basic credentials the value may start at any of three offsets.
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + value)
        fragment = encoded[(offset * 8 + 5) // 6 : (offset + len(value)) * 8 // 6]
        if len(fragment) >= _SHORTEST_FRAGMENT:
            forms.add(fragment)
    return forms


class Mask:
    def __init__(self, values: Iterable[bytes]) -> None:
        forms = {form for value in values for form in spellings(value)}
        self._forms = sorted(forms, key=len, reverse=True)
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        for form in self._forms:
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
