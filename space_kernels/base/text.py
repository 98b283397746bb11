"""Reads text from guests and users, and keeps it inert in terminals and logs."""

import re
from pathlib import Path

import webencodings

from space_kernels.errors import BadInput

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop colours and spell out every other control character but newline and tab."""
    plain = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), plain)


def last_lines(data: bytes, count: int = 25) -> str:
    return "\n".join(printable(data[-8192:].decode(errors="replace")).splitlines()[-count:])


def file_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8192))
        return last_lines(file.read(8192))


def decode_file(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says: PowerShell writes UTF-16."""
    text: str = webencodings.decode(data, "utf-8", errors)[0]
    return text


def as_utf8(data: bytes, origin: str) -> bytes:
    """For a value that need not be text: without a byte order mark, its bytes stay as they are."""
    try:
        return decode_file(data, "surrogateescape").encode(errors="surrogateescape")
    except UnicodeError:
        raise BadInput(f"{origin} begins as UTF-16, but is not.", "Save it as UTF-8.") from None
