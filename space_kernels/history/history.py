"""One kernel's segments, in a folder of its own. Every call blocks, and any thread may make it."""

import contextlib
import itertools
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from space_kernels.history import events, timeline
from space_kernels.history.events import Cause, Gap, Start
from space_kernels.history.sealed_log import DamagedLog
from space_kernels.history.segment import Segment
from space_kernels.history.timeline import Outline
from space_kernels.snapshots.sealing import Cipher

MOST_CHANGES = 200_000  # in one segment
_MOST_SEGMENTS = 2000
_RECENT_STEPS = 20


class History:
    def __init__(self, folder: Path, cipher: Cipher, limit: int) -> None:
        """`limit` is the bytes that one segment may take."""
        self._folder, self._cipher, self.limit = folder, cipher, limit
        self._closed: list[Outline] = []
        self.current: Segment | None = None
        self.damage: DamagedLog | None = None  # which hides all that came before it
        self._listing = threading.Lock()
        self.rewriting = threading.Lock()  # held by whoever needs the files to stay as they are
        self._recording = threading.Lock()
        self._in_use: Segment | None = None
        self._next = 0
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for number in sorted(int(each.name) for each in folder.iterdir() if each.name.isdigit()):
            self._load(number)

    def _load(self, number: int) -> None:
        if number < self._next:  # a merge was cut short
            self._path(number).unlink()
            return
        is_after_hole, self._next = number > self._next, number + 1
        self._switch_to(None)
        if is_after_hole:
            self._closed = []
        try:
            self.current = Segment.open(self._path(number), self._cipher)
            self._next = self.current.start.last + 1
        except DamagedLog as error:
            self._closed, self.damage = [], error

    def _path(self, number: int) -> Path:
        return self._folder / str(number)

    def _switch_to(self, segment: Segment | None) -> None:
        with self._listing:
            old, self.current = self.current, segment
            if old:
                self._closed.append(old.outline())
                if old is not self._in_use:
                    old.log.close()

    @contextlib.contextmanager
    def recording(self) -> Iterator[Segment | None]:
        """For one call, which ends in the segment that it began in and holds up no snapshot."""
        with self._recording:
            with self._listing:
                segment = self._in_use = self.current
            try:
                yield segment
            finally:
                with self._listing:
                    self._in_use = None
                    if segment and segment is not self.current:
                        number, final = segment.number, segment.outline()
                        self._closed = [final if e.number == number else e for e in self._closed]
                        segment.log.close()

    def begin(self, taken: float, is_quiet: bool, cause: Cause, origin: int | None) -> None:
        """Starts the next segment. After a failure, the last one goes on."""
        if self.current and self.current.has_gap:
            self.current.add(Gap())  # the disk may have been too full for it
        number = self._next
        start = Start(events.FORMAT, taken, is_quiet, cause, origin, number)
        segment = Segment.create(self._path(number), self._cipher, number, start)
        with contextlib.ExitStack() as undo:
            undo.callback(segment.log.close)
            Segment.publish(self._path(number))
            undo.pop_all()
        self._next += 1
        self._switch_to(segment)

    def outlines(self) -> list[Outline]:
        with self._listing:
            return [*self._closed, *([self.current.outline()] if self.current else [])]

    def read(self, outline: Outline) -> contextlib.AbstractContextManager[Segment]:
        """A copy of a segment. Its own thread, or none, must be adding to it."""
        return _closing(Segment.open(self._path(outline.number), self._cipher))

    def recent_points(self, snapshots: Collection[float]) -> set[float]:
        """The snapshots that the next few undos and redos need."""
        outlines = self.outlines()
        steps = itertools.islice(timeline.steps(outlines, snapshots), _RECENT_STEPS)
        points = [*(step.point for step in steps), *timeline.to_redo(outlines)[-_RECENT_STEPS:]]
        return {each.start.taken for each in points if each}

    def thin(self, snapshots: Collection[float], as_of: int) -> None:
        """Keeps what is needed to go back to those, which are all up to the segment `as_of`."""
        outlines = [each for each in self.outlines() if each.number <= as_of][-_MOST_SEGMENTS:]
        first = next((each.number for each in outlines if each.start.taken in snapshots), as_of)
        self.drop_before(first)
        busy = segment.number if (segment := self._in_use) else as_of
        for group in timeline.to_merge([e for e in outlines if e.number >= first], snapshots):
            if group[-1].number < busy:
                self._merge(group)

    def drop_before(self, number: int) -> None:
        with self.rewriting:
            with self._listing:
                self._closed = [each for each in self._closed if each.number >= number]
            for path in self._folder.iterdir():
                if path.name.isdigit() and int(path.name) < number:
                    path.unlink()

    def _merge(self, group: list[Outline]) -> None:
        first, path = group[0], self._path(group[0].number)
        start = msgspec.structs.replace(first.start, last=group[-1].start.last)
        with (
            self.rewriting,
            _closing(Segment.create(path, self._cipher, first.number, start)) as new,
        ):
            for each in group:
                with self.read(each) as segment:
                    new.absorb(segment)
                if len(new.changes) > MOST_CHANGES:
                    path.with_suffix(".new").unlink()
                    return
            new.log.sync()
            Segment.publish(path)
            with self._listing:
                place = self._closed.index(first)
                self._closed[place : place + len(group)] = [new.outline()]
            for each in group[1:]:
                self._path(each.number).unlink()

    def close(self) -> None:
        self._switch_to(None)


@contextlib.contextmanager
def _closing(segment: Segment) -> Iterator[Segment]:
    with contextlib.closing(segment.log):
        yield segment
