"""One segment of a kernel's history, in its file and in memory. Every call blocks."""

import itertools
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from space_kernels.history import events
from space_kernels.history.changes import Changes, settled
from space_kernels.history.events import (
    AnyEvent,
    Change,
    Gap,
    Intent,
    Kind,
    Outcome,
    Ran,
    Reached,
    Start,
)
from space_kernels.history.sealed_log import DamagedLog, SealedLog
from space_kernels.history.timeline import Outline
from space_kernels.snapshots.sealing import Cipher

_MOST_CELLS, _MOST_HOSTS, _MOST_NAMED = 1000, 20, 20


def is_worth_naming(path: bytes) -> bool:
    return b"/__pycache__" not in path


class Segment:
    def __init__(self, log: SealedLog, number: int, start: Start) -> None:
        self.log, self.number, self.start = log, number, start
        self.changes, self.has_gap = Changes(), False
        self._cells: list[Ran] = []
        self._hosts: dict[str, None] = {}
        self._intent: Intent | None = None
        self._lock = threading.Lock()

    @classmethod
    def create(cls, path: Path, cipher: Cipher, number: int, start: Start) -> "Segment":
        """It is written under another name, until `publish`."""
        path.with_suffix(".new").unlink(missing_ok=True)
        log = SealedLog(path.with_suffix(".new"), cipher, path.name)
        try:
            log.append(events.encode(start))
        except OSError:
            log.close()
            raise
        return cls(log, number, start)

    @staticmethod
    def publish(path: Path) -> None:
        path.with_suffix(".new").replace(path)

    @classmethod
    def open(cls, path: Path, cipher: Cipher) -> "Segment":
        log = SealedLog(path, cipher)
        try:
            found = (events.decode(record) for _, record in log.records())
            if not isinstance(start := next(found, None), Start) or start.format != events.FORMAT:
                raise msgspec.DecodeError
            segment = cls(log, int(path.name), start)
            for event in found:
                segment._take(event)
        except (msgspec.DecodeError, DamagedLog):
            log.close()
            cause = f"The history {path} is damaged, or is from a later release."
            raise DamagedLog(cause, "Roll back without files, or upgrade space-kernels.") from None
        segment._settle(None)
        return segment

    def add(self, event: AnyEvent) -> None:
        with self._lock:
            self.log.append(events.encode(event))
            self._take(event)

    def keep(self, block: bytes) -> int:
        with self._lock:
            return self.log.append(block, is_data=True)

    def _take(self, event: AnyEvent) -> None:
        match event:
            case Intent():
                self._settle(None)
                self._intent = event
            case Outcome():
                self._settle(event)
            case Ran():
                self._cells[_MOST_CELLS - 1 :] = [event]
            case Reached() if len(self._hosts) < _MOST_HOSTS:
                self._hosts |= dict.fromkeys(event.hosts[:_MOST_HOSTS])
            case Gap():
                self.has_gap = True

    def _settle(self, outcome: Outcome | None) -> None:
        intent, self._intent = self._intent, None
        for change in settled(intent, outcome) if intent else ():
            self.changes.add(change)

    def absorb(self, other: "Segment") -> None:
        """Its changes follow this one's, and their blocks are copied only where still needed."""
        for change in other.changes:
            wanted = set(self.changes.blocks_needed(change, 0, _end_of(change)))
            kept = {
                n: self.keep(other.log.read(at)) for n, at in change.blocks.items() if n in wanted
            }
            self.add(Intent([msgspec.structs.replace(change, blocks=kept)]))
            self.add(Outcome(True, change.after, change.was_hosts_link))
        for cell in other._cells:
            self.add(cell)
        self.add(Reached([*other._hosts]))
        if other.has_gap:
            self.add(Gap())

    def outline(self) -> Outline:
        with self._lock:
            paths = dict.fromkeys(filter(is_worth_naming, _paths(self.changes)))
            named = [*itertools.islice(paths, _MOST_NAMED)]
            facts = [*self._cells], named, len(paths), [*self._hosts], self.log.size
            return Outline(self.number, self.start, *facts)


def _end_of(change: Change) -> int:
    return (max(change.blocks, default=-1) + 1) * events.BLOCK


def _paths(changes: Changes) -> Iterator[bytes]:
    for change in changes:
        yield change.path
        if change.kind is Kind.RENAMED:
            yield change.other
