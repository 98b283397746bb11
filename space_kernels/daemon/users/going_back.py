"""Chooses where an undo, a redo or a rollback with files leads, and says what it did. No I/O."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from space_kernels.errors import NotFound
from space_kernels.history import timeline
from space_kernels.history.events import Ran
from space_kernels.history.timeline import Outline
from space_kernels.protocol import calls
from space_kernels.snapshots.store import Summary

_MOST_STEPS, _MOST_FILES = 100, 20
Snapshots = Mapping[float, Summary]  # by when they were taken


class Destination(NamedTuple):
    segment: Outline
    snapshot: Summary
    cells: list[Ran]  # that it takes back, or brings back
    hosts: list[str]  # that the kernel has reached since


def _hosts(segments: Sequence[Outline]) -> list[str]:
    return [*dict.fromkeys(host for each in segments for host in each.hosts)]


def for_undo(segments: Sequence[Outline], snapshots: Snapshots) -> Destination:
    if not (step := next(timeline.steps(segments, snapshots), None)):
        raise NotFound(
            "There is no cell to undo.",
            "One that ran in the kernel's very first moment has no point before it.",
        )
    if not step.point:
        raise NotFound(
            "The point before that cell is gone, or the cell ran before there was one.",
            "Roll back to a snapshot instead. `space-kernels snapshots` lists them.",
        )
    snapshot = snapshots[step.point.start.taken]
    return Destination(step.point, snapshot, step.cells, _hosts(step.segments))


def for_redo(segments: Sequence[Outline], snapshots: Snapshots) -> Destination:
    stack = timeline.to_redo(segments)
    if not stack or stack[-1].start.taken not in snapshots:
        raise NotFound("There is nothing to redo.", "A redo follows an undo, with no cell between.")
    now = {each.number for each in timeline.line(segments)}
    then = timeline.line([each for each in segments if each.number <= stack[-1].number])
    regained = [*itertools.takewhile(lambda each: each.number not in now, then)]
    cells = [cell for each in reversed(regained) for cell in each.cells]
    return Destination(stack[-1], snapshots[stack[-1].start.taken], cells, [])


def for_rollback(segments: Sequence[Outline], snapshot: Summary) -> Destination:
    if not (first := next((e for e in segments if e.start.taken == snapshot.created), None)):
        raise NotFound(
            f"The snapshot {snapshot.name or snapshot.id} has no history of files on this host.",
            "Roll back without files. A kernel keeps such a history only with undo = true.",
        )
    since = [each for each in timeline.line(segments) if each.number >= first.number][::-1]
    return Destination(first, snapshot, [cell for e in since for cell in e.cells], _hosts(since))


def cell_run(cell: Ran) -> calls.Cell:
    return calls.Cell(cell.cell, cell.line, cell.time, cell.count)


def described(segments: Sequence[Outline], snapshots: Snapshots) -> calls.Past:
    def step(found: timeline.Step) -> calls.Step:
        named = [*dict.fromkeys(path for each in found.segments for path in each.files)]
        unnamed = sum(each.file_count - len(each.files) for each in found.segments)
        return calls.Step(
            snapshots[found.point.start.taken].id if found.point else None,
            [*map(cell_run, found.cells)],
            [*map(os.fsdecode, named[:_MOST_FILES])],
            len(named) + unnamed,
            _hosts(found.segments),
        )

    steps = itertools.islice(timeline.steps(segments, snapshots), _MOST_STEPS)
    redos = [each for each in timeline.to_redo(segments)[-1:] if each.start.taken in snapshots]
    forgotten = [*map(cell_run, timeline.forgotten(segments))]
    return calls.Past([*map(step, steps)], forgotten, bool(redos))
