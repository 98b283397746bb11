"""Where an undo or a redo leads, and what it must reverse. No I/O.

Segments are in the order of real time. The kernel's line is those that led to its present state.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from space_kernels.history.events import Cause, Ran, Start


class Outline(NamedTuple):
    number: int
    start: Start
    cells: list[Ran]
    files: list[bytes]  # the first few
    file_count: int
    hosts: list[str]
    size: int


class Step(NamedTuple):
    """Cells that go back together."""

    segments: list[Outline]  # oldest first
    point: Outline | None  # whose start is before them, if its snapshot is still there

    @property
    def cells(self) -> list[Ran]:
        return [cell for each in self.segments for cell in each.cells]


def _places(segments: Sequence[Outline]) -> dict[int | None, int]:
    return {each.number: place for place, each in enumerate(segments)}


def line(segments: Sequence[Outline]) -> Iterator[Outline]:
    """Newest first."""
    places, place = _places(segments), len(segments) - 1
    while place >= 0:
        yield segments[place]
        while place >= 0 and segments[place].start.cause is not Cause.SNAPSHOT:
            place = places.get(segments[place].start.origin, -1)
        place -= 1


def steps(segments: Sequence[Outline], snapshots: Collection[float]) -> Iterator[Step]:
    """Newest first. `snapshots` are known by when they were taken."""
    gathered: list[Outline] = []
    has_cells = False
    for segment in line(segments):
        gathered.append(segment)
        has_cells = has_cells or bool(segment.cells)
        if has_cells and segment.start.is_quiet and segment.start.taken in snapshots:
            yield Step(gathered[::-1], segment)
            gathered, has_cells = [], False
    if has_cells:
        yield Step(gathered[::-1], None)


def to_redo(segments: Sequence[Outline]) -> list[Outline]:
    """The presents that undos have set aside, and that no cell has outdated. The last is next."""
    stack: list[Outline] = []
    for before, segment in itertools.pairwise(segments):
        if segment.start.cause is Cause.UNDO:
            stack.append(before)
        elif segment.start.cause is Cause.REDO:
            del stack[-1:]
        if segment.cells or segment.start.cause in (Cause.ROLLBACK, Cause.ROLLBACK_WITH_FILES):
            stack = []
    return stack


def to_reverse(segments: Sequence[Outline], target: int) -> Iterator[Outline]:
    """Newest first, back to the start of `target`. What was rewound already is passed over."""
    places, place = _places(segments), len(segments) - 1
    while place >= places[target]:
        yield segments[place]
        while (start := segments[place].start).cause.rewinds_files:
            if places.get(start.origin, -1) < places[target]:
                break
            place = places[start.origin]
        place -= 1


def forgotten(segments: Sequence[Outline]) -> list[Ran]:
    """The cells whose latest run is not in the kernel's line."""
    remembered = {each.number for each in line(segments)}
    latest = {cell.cell: (cell, each.number) for each in segments for cell in each.cells}
    return [cell for id, (cell, number) in latest.items() if id and number not in remembered]


def to_merge(segments: Sequence[Outline], snapshots: Collection[float]) -> list[list[Outline]]:
    """Runs of segments within which nothing can be gone back to. The last one is still open."""
    fixed = {each.start.origin for each in segments}
    groups: list[list[Outline]] = []
    for segment, following in itertools.pairwise(segments):
        is_plain = segment.start.cause is following.start.cause is Cause.SNAPSHOT
        if (
            groups
            and is_plain
            and not (segment.start.taken in snapshots or segment.number in fixed)
        ):
            groups[-1].append(segment)
        else:
            groups.append([segment])
    return [group for group in groups if len(group) > 1]
