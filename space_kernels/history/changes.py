"""A segment's changes to files, oldest first, with each run of edits as one. No I/O."""

import itertools
import stat
from collections.abc import Iterator

from space_kernels.history.events import BLOCK, Change, Intent, Kind, Outcome
from space_kernels.workspace.stamps import Stamp


def blocks_within(start: int, end: int, size: int) -> range:
    """Those that hold a byte from `start` to `end` of a file of that size."""
    end = min(end, size)
    return range(start // BLOCK, -(-end // BLOCK)) if start < end else range(0)


def settled(intent: Intent, outcome: Outcome | None) -> list[Change]:
    """Without an outcome, the call may or may not have been made."""
    if outcome:
        intent.changes[-1].after = outcome.after
        intent.changes[0].was_hosts_link = outcome.was_hosts_link
    return intent.changes if not outcome or outcome.has_worked else []


class Changes:
    def __init__(self) -> None:
        self._all: dict[int, Change] = {}  # by their ids, which keeps the order
        self._open: dict[bytes, Change] = {}  # those that a later edit can join

    def __iter__(self) -> Iterator[Change]:
        return iter(self._all.values())

    def __len__(self) -> int:
        return len(self._all)

    def _run_before(self, change: Change) -> Change | None:
        """The change that left the file just as this one finds it."""
        run = self._open.get(change.path)
        if not run or not run.after or run.after != change.before:
            return None
        # Changes under its other names may lie between, and have seen the file as it was then.
        return None if change.is_linked and id(run) != next(reversed(self._all)) else run

    def blocks_needed(self, change: Change, start: int, end: int) -> Iterator[int]:
        """Those to keep before it overwrites or removes these bytes."""
        run = self._run_before(change)
        if run and _is_temporary(run, change):
            return iter(())
        size = change.before.size if change.before else 0
        if not run or change.kind is not Kind.EDITED:
            return iter(blocks_within(start, end, size))
        size = min(size, run.before.size) if run.before and not run.is_lost else 0
        return itertools.filterfalse(run.blocks.__contains__, blocks_within(start, end, size))

    def add(self, change: Change) -> None:
        run = self._run_before(change)
        if run and change.kind is Kind.EDITED:
            size = run.before.size if run.before else 0
            for number, place in change.blocks.items():
                if number * BLOCK < size:
                    run.blocks.setdefault(number, place)
            run.after, run.is_lost = change.after, run.is_lost or (change.is_lost and size > 0)
            return
        self._close(change)
        if run and _is_temporary(run, change):
            del self._all[id(run)]
            return
        self._all[id(change)] = change
        if change.kind in (Kind.MADE, Kind.EDITED) and not _is_directory(change):
            self._open[change.path] = change

    def _close(self, change: Change) -> None:
        self._open.pop(change.path, None)
        if change.is_linked:
            self._open.clear()
        elif change.kind is Kind.RENAMED:
            self._open.pop(change.other, None)
            if _is_directory(change):
                moved = change.path + b"/", change.other + b"/"
                self._open = {p: run for p, run in self._open.items() if not p.startswith(moved)}


def _is_temporary(run: Change, change: Change) -> bool:
    return run.kind is Kind.MADE and change.kind is Kind.REMOVED and not change.is_linked


def _is_directory(change: Change) -> bool:
    return stat.S_ISDIR((change.before or change.after or Stamp(0)).mode)
