"""The requests that a guest owes a reply. They are on disk too, in case the daemon is killed."""

import contextlib
import copy
import io
import os
from collections import Counter
from pathlib import Path

import msgspec

from space_kernels.link.jupyter import Message
from space_kernels.link.streams import Stream

_Entry = tuple[str, Stream, list[bytes], bytes]  # id, stream, route, header; a lone id ends it
_NOTHING = [b"{}", b"{}", b"{}"]
_SLACK = 2**16


def weight(message: Message) -> int:
    """The most memory that it can take. Parsed JSON can be many times the size of its text."""
    parts, (header, parent, *_) = [*message.route, *message.frames], message.frames
    return sum(map(len, parts)) + 64 * len(parts) + 24 * (len(header) + len(parent))


def _open(path: Path) -> io.FileIO:
    return io.FileIO(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "a+")


def _line(entry: _Entry | str) -> bytes:
    return b"\n" + msgspec.json.encode(entry)  # first, in case a full disk cut the last line short


class Journal:
    """The file is a journal of headers, never of code."""

    def __init__(self, path: Path) -> None:
        self.requests: dict[str, tuple[Stream, Message]] = {}
        self.weights: Counter[Stream] = Counter()
        self._ended: set[str] = set()
        self._path, self._journal = path, _open(path)
        self._journal.seek(0)
        text = self._journal.readall()
        self._size = len(text)
        for line in text.splitlines():
            with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
                match msgspec.json.decode(line, type=_Entry | str):
                    case (_, stream, route, header):
                        self._keep(stream, Message(route, [header, *_NOTHING]))
                    case str(id_):
                        self._forget(id_)

    def _keep(self, stream: Stream, stub: Message) -> None:
        self._forget(stub.id)
        self.requests[stub.id] = stream, stub
        self.weights[stream] += weight(stub)

    def _forget(self, request_id: str) -> bool:
        if found := self.requests.pop(request_id, None):
            self.weights[found[0]] -= weight(found[1])
        return bool(found)

    def _append(self, lines: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop cells
            self._size += self._journal.write(lines)

    def add(self, stream: Stream, request: Message) -> None:
        stub = copy.copy(request)
        stub.frames, stub.parent = [request.frames[0], *_NOTHING], {}
        self._keep(stream, stub)
        self._ended.discard(stub.id)
        self._append(_line((stub.id, stream, stub.route, stub.frames[0])))

    def remove(self, request_id: str) -> None:
        """The journal keeps it until `commit`, by when its client should have the reply."""
        if self._forget(request_id):
            self._ended.add(request_id)
            if len(self._ended) > 100:
                self.commit()

    def take_all(self) -> list[tuple[Stream, Message]]:
        taken = list(self.requests.values())
        for _, request in taken:
            self.remove(request.id)
        return taken

    def commit(self) -> None:
        if not self._ended or self._journal.closed:
            return
        self._append(b"".join(map(_line, self._ended)))
        self._ended.clear()
        if self._size > _SLACK + 4 * self.weights.total():
            with contextlib.suppress(OSError):
                self._compact()

    def _compact(self) -> None:
        owed = self.requests.items()
        text = b"".join(_line((id_, stream, m.route, m.frames[0])) for id_, (stream, m) in owed)
        draft = self._path.with_suffix(".new")
        with _open(draft) as file:
            file.truncate(0)
            if file.write(text) < len(text):
                return
        journal, self._journal = self._journal, _open(draft)
        journal.close()
        draft.replace(self._path)
        self._size = len(text)

    def close(self) -> None:
        self._journal.close()
