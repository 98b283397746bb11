"""Puts files back as they were at the start of a segment.

Its own changes are recorded like the kernel's. That is what a redo reverses, and what lets a rewind
that was cut short simply begin again.
"""

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field

from space_kernels.history import timeline
from space_kernels.history.events import BLOCK, Change, Kind
from space_kernels.history.history import History
from space_kernels.history.recorder import NOT_KEPT, Recorder
from space_kernels.history.sealed_log import DamagedLog, SealedLog
from space_kernels.history.segment import is_worth_naming
from space_kernels.workspace import calls
from space_kernels.workspace.calls import Message, pack
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.view import Server
from space_kernels.workspace.host.visitor import Visitor
from space_kernels.workspace.stamps import Stamp

CHANGED = "someone else has changed it since"
NOTEBOOK = "it is the open notebook"
TOO_LARGE = "its old content was too large to keep, or could not be read"
NOW_KEPT = "a kernel cannot make a real link on the host, so only kernels see it again"


@dataclass
class Report:
    restored: set[bytes] = field(default_factory=set)
    left: dict[bytes, str] = field(default_factory=dict)  # and why
    irreversible: set[str] = field(default_factory=set)  # what it replaced was too large to keep
    has_gap: bool = False


class _Left(Exception):
    pass


class _Watching(Recorder):
    def __init__(self, server: Server, history: History, report: Report) -> None:
        super().__init__(server, lambda: history)
        self._report = report

    def handle(self, message: Message) -> tuple[Message, list[Notice]]:
        reply, notices = super().handle(message)
        self._report.irreversible |= {each.path for each in notices if each.reason == NOT_KEPT}
        return reply, notices


def rewind(
    history: History, server: Server, target: int, is_notebook: Callable[[bytes], bool]
) -> Report:
    """Nothing else may be changing files through this history."""
    report = Report()
    files = Visitor(_Watching(server, history, report))
    with history.rewriting:
        outlines = history.outlines()
        if all(each.number != target for each in outlines):
            return Report(has_gap=True)
        for outline in timeline.to_reverse(outlines, target):
            try:
                with history.read(outline) as segment:
                    report.has_gap |= segment.has_gap
                    for change in reversed([*segment.changes]):
                        _attempt(files, change, segment.log, is_notebook, report)
            except DamagedLog:
                report.has_gap = True
    report.restored = set(filter(is_worth_naming, report.restored - report.left.keys()))
    report.left = {path: why for path, why in report.left.items() if is_worth_naming(path)}
    return report


def _attempt(
    files: Visitor,
    change: Change,
    log: SealedLog,
    is_notebook: Callable[[bytes], bool],
    report: Report,
) -> None:
    place = change.other if change.kind is Kind.RENAMED else change.path
    try:
        now = files.stamp(place)
        if now and is_notebook(place):
            raise _Left(NOTEBOOK)
        if _reverse(files, change, now, log):
            report.restored |= {change.path, place}
        if change.was_hosts_link:
            raise _Left(NOW_KEPT)
    except _Left as reason:
        report.left.setdefault(place, str(reason))
    except DamagedLog:
        report.left.setdefault(place, "its history is damaged")
    except OSError as error:
        is_others_doing = error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE)
        report.left.setdefault(
            place,
            CHANGED if is_others_doing else f"the host refused ({os.strerror(error.errno or 0)})",
        )


def _is_as_left(change: Change, now: Stamp) -> bool:
    """With no outcome on record, there is only the file's type to go by."""
    if change.after and (change.kind is Kind.EDITED or not stat.S_ISDIR(change.after.mode)):
        return now == change.after
    known = change.after or change.before or now
    return stat.S_IFMT(known.mode) == stat.S_IFMT(now.mode)


def _reverse(files: Visitor, change: Change, now: Stamp | None, log: SealedLog) -> bool:
    """False if there was nothing to do."""
    path, before = change.path, change.before
    if change.kind is Kind.REMOVED:
        assert before
        if now and (now == before or (stat.S_ISDIR(now.mode) and stat.S_ISDIR(before.mode))):
            return False
        if now:
            raise _Left(CHANGED)
        _bring_back(files, change, before, log)
        return True
    if not now and (not before or not change.after):
        return False
    if not now or not _is_as_left(change, now):
        raise _Left(CHANGED)
    if not before:
        files.remove(path, now)
    elif change.kind is Kind.RENAMED:
        if files.stamp(path):
            if not change.after:  # the call was never made
                return False
            raise _Left(CHANGED)
        files.ask(pack(calls.RENAME, change.other, path))
    else:
        _check_blocks(change, log)
        _write_blocks(files, change, before, log)
    return True


def _check_blocks(change: Change, log: SealedLog) -> None:
    """So that no file is left half restored."""
    if change.is_lost:
        raise _Left(TOO_LARGE)
    for position in change.blocks.values():
        log.read(position)


def _write_blocks(files: Visitor, change: Change, before: Stamp, log: SealedLog) -> None:
    for number, position in sorted(change.blocks.items()):
        block = log.read(position)[: before.size - number * BLOCK]
        if change.kind is Kind.EDITED or block != bytes(len(block)):  # holes stay holes
            files.write(change.path, number * BLOCK, block)
    files.give(change.path, before)


def _bring_back(files: Visitor, change: Change, before: Stamp, log: SealedLog) -> None:
    if change.other and not stat.S_ISLNK(before.mode):
        files.ask(pack(calls.LINK, change.other, change.path))
        return
    _check_blocks(change, log)
    files.make(change.path, before.mode, change.other)
    _write_blocks(files, change, before, log)
