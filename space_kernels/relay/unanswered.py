"""The requests that a guest owes a reply. They are on disk too, in case the daemon is killed."""

import contextlib
import copy
import os
from pathlib import Path

import msgspec

from space_kernels.link.jupyter import Message
from space_kernels.link.streams import Stream

_Entry = tuple[str, Stream, list[bytes], bytes]  # id, stream, route, header; a lone id ends it


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Unanswered:
    """The file is a journal of headers, never of code. It is emptied whenever nothing is owed."""

    def __init__(self, path: Path) -> None:
        self.requests: dict[str, tuple[Stream, Message]] = {}
        self._journal = open(path, "a+b", buffering=0, opener=_private)  # noqa: SIM115
        self._journal.seek(0)
        for line in self._journal.read().splitlines():
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                match msgspec.json.decode(line, type=_Entry | str):
                    case (id_, stream, route, header):
                        self.requests[id_] = stream, Message(route, [header, b"{}", b"{}", b"{}"])
                    case str(id_):
                        self.requests.pop(id_, None)

    def _note(self, entry: _Entry | str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop cells
            if self.requests:
                self._journal.write(msgspec.json.encode(entry) + b"\n")
            else:
                os.ftruncate(self._journal.fileno(), 0)

    def add(self, stream: Stream, request: Message) -> None:
        stub = copy.copy(request)
        stub.frames = [*request.frames[:3], b"{}"]  # only its header is needed from here on
        self.requests[request.id] = stream, stub
        self._note((request.id, stream, request.route, request.frames[0]))

    def remove(self, request_id: str) -> bool:
        found = self.requests.pop(request_id, None)
        if found:
            self._note(request_id)
        return bool(found)

    def take_all(self) -> list[tuple[Stream, Message]]:
        taken, self.requests = list(self.requests.values()), {}
        self._note("")
        return taken

    def close(self) -> None:
        self._journal.close()
