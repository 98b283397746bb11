"""Stands between a guest and its folders, and keeps what each call is about to destroy."""

import contextlib
import itertools
import os
import stat
from collections.abc import Callable

from space_kernels.base.units import format_size
from space_kernels.history.events import BLOCK, Change, Gap, Intent, Kind, Outcome
from space_kernels.history.history import MOST_CHANGES, History
from space_kernels.history.segment import Segment
from space_kernels.workspace import calls
from space_kernels.workspace.calls import ATTR, Call, Message, pack
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.view import Server
from space_kernels.workspace.host.visitor import Visitor
from space_kernels.workspace.stamps import Stamp

NOT_KEPT, NOT_RECORDED = "not_kept", "not_recorded"
_EDITS = (calls.WRITE, calls.CHANGE, calls.OPEN, calls.MAKE)
_CHANGES = frozenset({*_EDITS, calls.LINK, calls.UNLINK, calls.RMDIR, calls.RENAME})
_END = 2**63
_ROOM_FOR_EVENTS = 2**26  # beyond the limit, which is for blocks
_INODE, _LINKS = 0, 10  # in ATTR


def _parsed(message: Message) -> Call | None:
    """None unless it can change a file."""
    if len(message) != 4 or not message[0] or message[0][0] not in _CHANGES:
        return None
    try:
        call = calls.unpack(message[:3])
    except OSError:
        return None
    return None if call.operation == calls.OPEN and not call.flags & calls.RESIZE else call


def _overwritten(call: Call) -> tuple[int, int]:
    if call.operation == calls.WRITE:
        return (0, 0) if call.flags & calls.APPEND else (call.offset, call.offset + len(call.data))
    if not call.flags & calls.RESIZE:
        return 0, 0
    return call.size if call.operation == calls.CHANGE else 0, _END


class Recorder:
    """A call goes ahead even if it cannot be recorded. A notice then says so."""

    def __init__(self, server: Server, history: Callable[[], History | None]) -> None:
        self._server, self._history, self._files = server, history, Visitor(server)
        self._limit = 0

    def close(self) -> None:
        self._server.close()

    def handle(self, message: Message) -> tuple[Message, list[Notice]]:
        if not (call := _parsed(message)):
            return self._server.handle(message)
        if not (history := self._history()):
            return self._server.handle(message)
        self._limit = history.limit
        with history.recording() as segment:
            if not segment:
                return self._server.handle(message)
            changes, problem = [], ""
            try:
                changes = self._announce(segment, call)
            except (OSError, ValueError) as error:
                problem = str(getattr(error, "strerror", None) or error)
            reply, notices = self._server.handle(message)
            has_worked = bool(reply) and not reply[0]
            try:
                self._conclude(segment, changes, has_worked, notices)
            except (OSError, ValueError) as error:
                problem = str(getattr(error, "strerror", None) or error)
            if has_worked and problem:
                _note_gap(segment)
                notices = [*notices, Notice(NOT_RECORDED, "", detail=problem)]
            for change in changes if has_worked else ():
                if change.is_lost:
                    path, limit = os.fsdecode(change.path), format_size(self._limit)
                    notices = [*notices, Notice(NOT_KEPT, path, detail=limit)]
            return reply, notices

    def _announce(self, segment: Segment, call: Call) -> list[Change]:
        if len(segment.changes) >= MOST_CHANGES:
            raise ValueError(f"It changed over {MOST_CHANGES:,} files")
        if segment.log.size > self._limit + _ROOM_FOR_EVENTS:
            raise ValueError("It made too many changes")
        try:
            changes = self._foresee(segment, call)
        except PermissionError:  # the way there is shut, so the call will fail too
            return []
        if changes:
            segment.add(Intent(changes))
        return changes

    def _conclude(
        self, segment: Segment, changes: list[Change], has_worked: bool, notices: list[Notice]
    ) -> None:
        if changes:
            last = changes[-1]
            after = self._files.stamp(last.other if last.kind is Kind.RENAMED else last.path)
            is_partly_done = last.kind is Kind.EDITED and after != last.before
            kept = (each.path for each in notices if each.reason == "no_longer_kept")
            was_kept = os.fsdecode(changes[0].path) in kept
            is_link = changes[0].kind is Kind.REMOVED and _is_symlink(changes[0].before)
            segment.add(Outcome(has_worked or is_partly_done, after, is_link and not was_kept))

    def _foresee(self, segment: Segment, call: Call) -> list[Change]:
        path, other = call.path, bytes(call.data) if call.operation not in _EDITS else b""
        if not (attr := self._files.attr(path)):
            return [Change(Kind.MADE, path, None)] if call.operation == calls.MAKE else []
        if call.operation == calls.MAKE and call.flags & (calls.EXCLUSIVE | calls.AGAIN):
            return []
        if call.operation in _EDITS:
            change = _change(Kind.EDITED, path, attr)
            self._keep_blocks(segment, change, *_overwritten(call))
            return [change]
        if call.operation in (calls.UNLINK, calls.RMDIR):
            return [self._removal(segment, path, attr)]
        replaced = self._files.attr(other)
        if call.operation == calls.LINK:
            return [] if replaced else [Change(Kind.LINKED, other, None, is_linked=True)]
        if replaced and ATTR.unpack(replaced)[_INODE] == ATTR.unpack(attr)[_INODE]:
            return []  # which does nothing
        renaming = _change(Kind.RENAMED, path, attr, other)
        return [self._removal(segment, other, replaced), renaming] if replaced else [renaming]

    def _removal(self, segment: Segment, path: bytes, attr: bytes) -> Change:
        change = _change(Kind.REMOVED, path, attr)
        if _is_symlink(change.before):
            change.other = self._files.ask(pack(calls.READLINK, path))[: calls.MAX_PATH]
        elif change.is_linked:
            with contextlib.suppress(OSError):
                change.other = self._files.ask(pack(calls.OTHER_NAME, path))[: calls.MAX_PATH]
        if not change.other:
            self._keep_blocks(segment, change, 0, _END)
        return change

    def _keep_blocks(self, segment: Segment, change: Change, start: int, end: int) -> None:
        if not (change.before and stat.S_ISREG(change.before.mode)):
            return
        room = max(0, self._limit - segment.log.size)
        blocks = segment.changes.blocks_needed(change, start, end)
        needed = [*itertools.islice(blocks, room // BLOCK + 2)]
        if sum(min(BLOCK, change.before.size - n * BLOCK) for n in needed) > room:
            change.is_lost = True
            return
        for number in needed:
            try:
                block = self._files.read(change.path, number * BLOCK, BLOCK)
            except OSError:  # as for another user's file, which can be deleted but not read
                change.is_lost = True
                return
            change.blocks[number] = segment.keep(block)


def _change(kind: Kind, path: bytes, attr: bytes, other: bytes = b"") -> Change:
    stamp = Stamp.of_attr(attr)
    is_linked = ATTR.unpack(attr)[_LINKS] > 1 and not stat.S_ISDIR(stamp.mode)
    return Change(kind, path, stamp, other=other, is_linked=is_linked)


def _is_symlink(stamp: Stamp | None) -> bool:
    return bool(stamp and stat.S_ISLNK(stamp.mode))


def _note_gap(segment: Segment) -> None:
    if not segment.has_gap:
        segment.has_gap = True
        with contextlib.suppress(OSError, ValueError):
            segment.add(Gap())
