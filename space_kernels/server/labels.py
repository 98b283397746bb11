"""What a server notes on a kernel in the daemon, so that a later server can take it up."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from space_kernels.protocol.calls import SERVER

_LONGEST = 4096  # the daemon's limit for a label


class Place(msgspec.Struct, frozen=True):
    """Servers in the same place take up each other's kernels."""

    root: str
    server_name: str


class Session(msgspec.Struct, frozen=True):
    id: str
    path: str
    name: str | None
    type: str | None


class Note(msgspec.Struct, frozen=True):
    place: Place
    holder: str  # see server_lock.py
    kernel_name: str
    sessions: tuple[Session, ...]
    version: Literal[1] = 1


def fitted(note: Note) -> Note:
    """The notebook's session comes first, so it is the consoles that are given up."""
    while len(note.sessions) > 1 and len(msgspec.json.encode(note)) > _LONGEST:
        note = msgspec.structs.replace(note, sessions=note.sessions[:-1])
    return note


def read_note(labels: Mapping[str, str]) -> Note | None:
    try:
        return msgspec.json.decode(labels.get(SERVER, ""), type=Note)
    except msgspec.DecodeError:
        return None


def with_note(labels: Mapping[str, str], note: Note | None) -> dict[str, str]:
    others = {name: value for name, value in labels.items() if name != SERVER}
    return others | ({SERVER: msgspec.json.encode(note).decode()} if note else {})
