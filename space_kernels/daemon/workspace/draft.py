"""Reads a guest's draft, and writes it to the host. All that the guest says is checked."""

import base64
import contextlib
import difflib
import errno
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from space_kernels.base.text import printable
from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.protocol.calls import Applied, DraftChange
from space_kernels.workspace import calls
from space_kernels.workspace.host import names
from space_kernels.workspace.host.visitor import Visitor
from space_kernels.workspace.stamps import Stamp

T = TypeVar("T")
Order = Callable[..., dict[str, Any]]  # to the guest's agent. It blocks, like all of this.
MOST_CHANGES = 100_000
_MOST_PATH_BYTES = 2**25
_PIECE = 2**19
_LARGEST_DIFFED, _MOST_DIFFS, _DIFF_SECONDS = 2**18, 2**23, 10
_CHANGED = "the host has changed it since"
_Mode = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**50)]
_Stamp = tuple[_Mode, _Size, Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]] | None


class Entry(NamedTuple):
    path: bytes
    base: Stamp | None  # what the host had when the kernel first changed it
    stamp: Stamp | None


class _Page(msgspec.Struct):
    entries: list[tuple[str, _Stamp, _Stamp]]


class _Piece(msgspec.Struct):
    data: str
    stamp: _Stamp


class _Refused(Exception):
    pass


def _is_directory(stamp: Stamp | None) -> bool:
    return bool(stamp and stat.S_ISDIR(stamp.mode))


def _is_cache(path: bytes) -> bool:
    return any(name == b"__pycache__" or names.is_cache(name) for name in path.split(b"/"))


def _is_within(path: bytes, folder: bytes) -> bool:
    return (path + b"/").startswith(folder + b"/")


def _parents(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _malformed() -> SpaceKernelsError:
    return SpaceKernelsError("The guest's account of its draft is malformed.", "Roll it back.")


class GuestDraft:
    def __init__(self, order: Order, root: str, size: int) -> None:
        """`size` is that of the guest's disk, which no honest draft exceeds."""
        self._order, self.root, self._room = order, os.fsencode(root), size

    def _ask(self, kind: type[T], op: str, **arguments: Any) -> T:
        try:
            return msgspec.convert(self._order(op, **arguments), kind)
        except msgspec.ValidationError:
            raise _malformed() from None

    def entries(self) -> Iterator[Entry]:
        """Parents come first. Caches are left out."""
        last, count, size = b"", 0, 0
        while page := self._ask(_Page, "draft_changes", after=last.hex()).entries:
            for name, base, stamp in page:
                try:
                    calls.split(path := bytes.fromhex(name))
                except (OSError, ValueError):
                    raise _malformed() from None
                if path <= last or not _is_within(path, self.root):
                    raise _malformed()
                last, count, size = path, count + 1, size + len(path)
                if count > MOST_CHANGES or size > _MOST_PATH_BYTES:
                    cause = f"The draft has over {MOST_CHANGES:,} changes."
                    raise SpaceKernelsError(cause, "Delete some in the kernel, such as a venv.")
                if not _is_cache(path[len(self.root) :]):
                    yield Entry(path, base and Stamp(*base), stamp and Stamp(*stamp))

    def pieces(self, entry: Entry) -> Iterator[tuple[int, bytes]]:
        assert entry.stamp
        for offset in range(0, entry.stamp.size, _PIECE):
            arguments = {"path": entry.path.hex(), "offset": offset, "size": _PIECE}
            piece = self._ask(_Piece, "draft_read", **arguments)
            try:
                data = base64.b64decode(piece.data)
            except ValueError:
                raise _malformed() from None
            if piece.stamp != entry.stamp or len(data) != min(_PIECE, entry.stamp.size - offset):
                raise _Refused("the kernel is still changing it")
            if (room := self._room - len(data)) < 0:
                raise _Refused("the draft is larger than the kernel's disk")
            self._room = room
            yield offset, data

    def applied(self, entry: Entry, on_host: Stamp | None) -> None:
        self._order("draft_applied", path=entry.path.hex(), stamp=entry.stamp, on_host=on_host)

    def relative(self, path: bytes) -> str:
        return os.fsdecode(path[len(self.root) + 1 :]) or "."


def _stamp_on_host(files: Visitor, path: bytes) -> Stamp | None:
    with contextlib.suppress(PermissionError):
        return files.stamp(path)
    return None


def _is_done(entry: Entry, on_host: Stamp | None) -> bool:
    if _is_directory(on_host) and _is_directory(entry.stamp) and not _is_directory(entry.base):
        return True
    return on_host == entry.stamp != entry.base


def has_unapplied(draft: GuestDraft, files: Visitor) -> bool:
    return any(not _is_done(each, _stamp_on_host(files, each.path)) for each in draft.entries())


def _text(content: Callable[[], bytes], stamp: Stamp | None) -> list[str] | None:
    if not stamp:
        return []
    if stat.S_ISREG(stamp.mode) and stamp.size <= _LARGEST_DIFFED:
        with contextlib.suppress(UnicodeError, OSError, _Refused):
            if "\0" not in (text := content().decode()):
                lines = text.split("\n")
                last = [lines[-1] + "\n\\ No newline at end of file\n"] if lines[-1] else []
                return [line + "\n" for line in lines[:-1]] + last
    return None


def _diff(draft: GuestDraft, files: Visitor, entry: Entry, on_host: Stamp | None) -> str | None:
    """Against the host's file as it is now."""
    old = _text(lambda: files.read(entry.path, 0, _LARGEST_DIFFED), on_host)
    new = _text(lambda: b"".join(data for _, data in draft.pieces(entry)), entry.stamp)
    if old is None or new is None:
        return None
    name = draft.relative(entry.path)
    return "".join(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}"))


def changes(draft: GuestDraft, files: Visitor) -> list[DraftChange]:
    """A directory is listed only if nothing in it is."""
    on_host = {each: _stamp_on_host(files, each.path) for each in draft.entries()}
    pending = [each for each, stamp in on_host.items() if not _is_done(each, stamp)]
    parents = {parent for each in pending for parent in _parents(each.path)}
    found, room, deadline = [], _MOST_DIFFS, time.monotonic() + _DIFF_SECONDS
    for entry in pending:
        if entry.path in parents and all(_is_directory(s) for s in entry[1:] if s):
            continue
        has_time = room > 0 and time.monotonic() < deadline
        diff = _diff(draft, files, entry, on_host[entry]) if has_time else None
        room -= len(diff or "")
        kind = "added" if not entry.base else "modified" if entry.stamp else "deleted"
        found.append(
            DraftChange(draft.relative(entry.path), kind, diff, on_host[entry] != entry.base)
        )
    return found


def _chosen(draft: GuestDraft, entries: list[Entry], paths: Sequence[str]) -> list[Entry]:
    chosen: set[bytes] = set()
    for path in paths:
        wanted = os.path.normpath(os.path.join(draft.root, os.fsencode(path)))
        if not (below := [each.path for each in entries if _is_within(each.path, wanted)]):
            raise NotFound(
                f"The draft has no change to {printable(path)}.", "See: space-kernels changes"
            )
        chosen.update(below, _parents(wanted))
    return [each for each in entries if each.path in chosen or not paths]


def apply(draft: GuestDraft, files: Visitor, paths: Sequence[str]) -> Applied:
    """Each file arrives whole or not at all."""
    everything = [*draft.entries()]
    chosen = _chosen(draft, everything, paths)
    unchosen = {*everything} - {*chosen}
    still_needed = {parent for each in unchosen for parent in _parents(each.path)}
    removals = [e for e in reversed(chosen) if not e.stamp and e.path not in still_needed]
    result = Applied([], {}, [])
    for entry in (*removals, *(each for each in chosen if each.stamp)):
        name = draft.relative(entry.path)
        try:
            if not _is_done(entry, files.stamp(entry.path)):
                _write(draft, files, entry)
                result.paths.append(name)
                if any(each.reason in ("kept", "shadows") for each in files.notices):
                    result.kept.append(name)
            draft.applied(entry, files.stamp(entry.path))
        except _Refused as reason:
            result.refused[name] = str(reason)
        except OSError as error:
            is_in_use = error.errno == errno.ENOTEMPTY
            why = "the host has more in it" if is_in_use else os.strerror(error.errno or 0)
            result.refused[name] = why
    result.paths.sort()
    return result


def _require_base(files: Visitor, entry: Entry) -> None:
    if files.stamp(entry.path) != entry.base:
        raise _Refused(_CHANGED)


def _write(draft: GuestDraft, files: Visitor, entry: Entry) -> None:
    path, base, stamp = entry
    _require_base(files, entry)
    if not stamp:
        assert base
        files.remove(path, base)
    elif not _is_directory(stamp):
        _replace(draft, files, entry, stamp)
    elif _is_directory(base):
        files.give(path, stamp)
    else:
        if base:
            files.remove(path, base)
        files.make(path, stamp.mode)


def _replace(draft: GuestDraft, files: Visitor, entry: Entry, stamp: Stamp) -> None:
    staged = os.path.dirname(entry.path) + b"/space-kernels-" + secrets.token_hex(8).encode()
    is_link = stat.S_ISLNK(stamp.mode)
    if is_link and stamp.size > calls.MAX_PATH:
        raise _malformed()
    files.make(
        staged, stamp.mode, b"".join(data for _, data in draft.pieces(entry)) if is_link else b""
    )
    try:
        for offset, data in draft.pieces(entry) if stat.S_ISREG(stamp.mode) else ():
            if data != bytes(len(data)):  # holes stay holes
                files.write(staged, offset, data)
        files.give(staged, stamp)
        if stat.S_ISREG(stamp.mode):
            files.ask(calls.pack(calls.SYNC, staged))
        _require_base(files, entry)
        if entry.base and _is_directory(entry.base):
            files.remove(entry.path, entry.base)
        files.ask(calls.pack(calls.RENAME, staged, entry.path))
    except BaseException:
        with contextlib.suppress(OSError):
            files.remove(staged, stamp)
        raise
