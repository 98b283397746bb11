"""The output of each cell's latest run, for a page that was not there to see it."""

import bisect
import contextlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from space_kernels.history.sealed_log import LARGEST_RECORD, DamagedLog, SealedLog
from space_kernels.snapshots.sealing import Cipher

FORMAT = 1
# Of a run's output we keep the start, and the end, which has its traceback.
HEAD, TAIL = 16 * 2**20, 2 * 2**20
MOST_BYTES, MOST_RUNS = 128 * 2**20, 2000
_PREFIX = "output-"
_OVERHEAD = 100  # of one message, in memory and on disk
_PAGE = 2**20
BEGAN, ENDED = "execute_input", "idle"


class Request(msgspec.Struct, array_like=True):
    format: int
    id: str
    cell: str
    code: str  # its start


class Piece(msgspec.Struct, array_like=True):
    number: int  # counts those that were left out too
    type: str
    content: bytes  # JSON, as the kernel sent it


class Run:
    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.request = path, request
        self.count: int | None = None
        self.has_ended = False
        self.size = self.next_number = self._tail_size = 0
        self._places: list[tuple[int, int]] = []  # the number and position of each in the file
        self._tail: deque[Piece] = deque()

    def took(self, piece: Piece, position: int) -> None:
        self.next_number = max(self.next_number, piece.number + 1)
        self.size += len(piece.content) + _OVERHEAD
        if piece.type == BEGAN:
            self.count = int(piece.content)
        elif piece.type == ENDED:
            self.has_ended = True
        self._places.append((piece.number, position))

    def to_store(self, type: str, content: bytes, *, is_full: bool) -> list[Piece]:
        piece, self.next_number = Piece(self.next_number, type, content), self.next_number + 1
        if type == ENDED:
            tail, self._tail, self._tail_size = self._tail, deque(), 0
            return [*tail, piece]
        if len(content) > LARGEST_RECORD - _OVERHEAD:
            return []
        if type == BEGAN or (self.size < HEAD and not (is_full or self._tail)):
            return [piece]
        self._tail.append(piece)
        self._tail_size += len(content) + _OVERHEAD
        while self._tail_size > TAIL and len(self._tail) > 1:
            self._tail_size -= len(self._tail.popleft().content) + _OVERHEAD
        return []

    def pieces(self, log: SealedLog, first: int) -> Iterator[Piece]:
        for index in range(bisect.bisect(self._places, (first, -1)), len(self._places)):
            yield msgspec.msgpack.decode(log.read(self._places[index][1]), type=Piece)
        yield from (each for each in self._tail if each.number >= first)


class Outputs:
    """Making one reads its folder. After that, each call is brief enough for an event loop."""

    def __init__(self, folder: Path, cipher: Cipher) -> None:
        self._folder, self._cipher = folder, cipher
        self.runs: dict[str, Run] = {}  # by request, oldest first
        self._size = 0
        self._open: tuple[Run, SealedLog] | None = None
        folder.mkdir(0o700, parents=True, exist_ok=True)
        numbers = sorted(int(each.name[len(_PREFIX) :]) for each in folder.glob(f"{_PREFIX}*"))
        self._next = max(numbers, default=0) + 1
        for number in numbers:
            with contextlib.suppress(DamagedLog, msgspec.DecodeError, StopIteration):
                self._load(folder / f"{_PREFIX}{number}")

    def _load(self, path: Path) -> None:
        with contextlib.closing(SealedLog(path, self._cipher)) as log:
            records = log.records()
            run = Run(path, msgspec.msgpack.decode(next(records)[1], type=Request))
            if run.request.format == FORMAT:
                for position, record in records:
                    run.took(msgspec.msgpack.decode(record, type=Piece), position)
                run.next_number += run.size >= HEAD and not run.has_ended  # its tail is lost
                self.runs[run.request.id] = run
                self._size += run.size

    def begin(self, id: str, cell: str, code: str) -> None:
        self.forget(
            [key for key, run in self.runs.items() if run.request.cell == cell or key == id]
        )
        self.forget([*self.runs][: max(0, len(self.runs) + 1 - MOST_RUNS)])
        run = Run(self._folder / f"{_PREFIX}{self._next}", Request(FORMAT, id, cell, code))
        self._next += 1
        with contextlib.closing(SealedLog(run.path, self._cipher)) as log:
            log.append(msgspec.msgpack.encode(run.request))
        self.runs[id] = run

    def add(self, id: str, type: str, content: bytes) -> None:
        if not (run := self.runs.get(id)):
            return
        if (type == BEGAN and run.count is not None) or (type == ENDED and run.has_ended):
            return
        if self._size > MOST_BYTES:
            self._make_room()
        for piece in run.to_store(type, content, is_full=self._size > MOST_BYTES):
            run.took(piece, self._log_of(run).append(msgspec.msgpack.encode(piece)))
            self._size += len(piece.content) + _OVERHEAD
        if type == ENDED:
            self.close()

    def _make_room(self) -> None:
        for id, run in [*self.runs.items()]:
            if self._size > MOST_BYTES and run.has_ended:
                self.forget([id])

    def _log_of(self, run: Run) -> SealedLog:
        if not self._open or self._open[0] is not run:
            self.close()
            self._open = run, SealedLog(run.path, self._cipher)
            self._open[1].skip_to_end()
        return self._open[1]

    def read(self, run: Run, first: int) -> list[Piece]:
        """A page of them, from that number on."""
        found, size = [], 0
        with contextlib.closing(SealedLog(run.path, self._cipher)) as log:
            for piece in run.pieces(log, first):
                found.append(piece)
                if (size := size + len(piece.content) + _OVERHEAD) > _PAGE:
                    break
        return found

    def forget(self, ids: list[str]) -> None:
        for id in ids:
            if run := self.runs.pop(id, None):
                if self._open and self._open[0] is run:
                    self.close()
                self._size -= run.size
                run.path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None
