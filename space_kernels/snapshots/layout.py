"""Which chunk holds which page of a file, and how a diff changes that. No I/O.

A file is a flat list of pieces that never overlap, and a page in no piece is zero. A diff is
folded into its parent's list when it is saved, so no snapshot depends on another.
"""

import enum
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec

PAGE = 4096
CHUNK_PAGES = 256
CHUNK_BYTES = CHUNK_PAGES * PAGE

# A file may have a few nearly empty chunks. Merging them at every save would cost more than it won.
SMALL_PAGES = CHUNK_PAGES // 8
SMALL_ALLOWED = 64
# Data fills long runs of a guest's pages. What the guest needs to run at all lies in short ones.
DENSE_PAGES = 32
MOST_HOT_PAGES = 8192

_RUN = struct.Struct("<IHH")
_ZERO_PAGE = bytes(PAGE)


class Span(NamedTuple):
    """Whole pages that lie together in a file, from page number `page` on."""

    page: int
    data: memoryview


class Kind(enum.IntEnum):
    COLD = 0
    HOT = 1  # a resume is likely to need it at once
    TEMPLATE = 2  # its pages are those of the layout's template


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """The part of one chunk that a file uses. `pages` counts all of the chunk, used or not."""

    chunk: bytes
    pages: int
    packed_runs: bytes
    kind: Kind = Kind.COLD

    def __post_init__(self) -> None:
        if len(self.packed_runs) % _RUN.size:
            raise ValueError("a run is cut short")

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Yields the first page in the file, the first page in the chunk, and a page count."""
        return _RUN.iter_unpack(self.packed_runs)

    def live_pages(self) -> int:
        return sum(count for _, _, count in self.runs())

    def spans(self, chunk: bytes) -> Iterator[Span]:
        view = memoryview(chunk)
        for page, slot, count in self.runs():
            yield Span(page, view[slot * PAGE : (slot + count) * PAGE])


class Layout(msgspec.Struct, frozen=True):
    size: Annotated[int, msgspec.Meta(ge=0, le=PAGE << 32)]  # a run's page number has 32 bits
    pieces: list[Piece]
    template: str = ""  # the `stamp` of the file that it began as


class Pack(NamedTuple):
    """The content of a chunk that has no id yet."""

    data: bytes | memoryview
    packed_runs: bytes


def page_count(size: int) -> int:
    return -(-size // PAGE)


def without_zeros(page: int, data: bytes) -> Iterator[Span]:
    """Yields copies of parts, since a view of one page would keep all of `data` in memory."""
    start = 0
    for offset in range(0, len(data) + PAGE, PAGE):
        if offset == len(data) or data.startswith(_ZERO_PAGE, offset):
            if start < offset:
                yield Span(page + start // PAGE, memoryview(data[start:offset]))
            start = offset + PAGE


def pack(spans: Iterable[Span]) -> Iterator[Pack]:
    """Fills one chunk after another with the spans, wherever in the file they lie."""
    parts: list[memoryview] = []
    runs, slot = bytearray(), 0
    for page, data in spans:
        while data:
            count = min(len(data) // PAGE, CHUNK_PAGES - slot)
            parts.append(data[: count * PAGE])
            runs += _RUN.pack(page, slot, count)
            page, slot, data = page + count, slot + count, data[count * PAGE :]
            if slot == CHUNK_PAGES:
                yield Pack(parts[0] if len(parts) == 1 else b"".join(parts), bytes(runs))
                parts, runs, slot = [], bytearray(), 0
    if parts:
        yield Pack(b"".join(parts), bytes(runs))


def without_pages(pieces: Iterable[Piece], dirty: bytearray) -> list[Piece]:
    """Takes out of the pieces every page whose byte in `dirty` is 1."""
    kept = []
    for piece in pieces:
        runs = bytearray()
        for page, slot, count in piece.runs():
            start, end = page, page + count
            while (start := dirty.find(0, start, end)) != -1:
                stop = dirty.find(1, start, end)
                stop = end if stop == -1 else stop
                runs += _RUN.pack(start, slot + start - page, stop - start)
                start = stop
        if runs:
            kept.append(Piece(piece.chunk, piece.pages, bytes(runs), piece.kind))
    return kept


def difference(old: Layout, new: Layout) -> tuple[list[Piece], list[tuple[int, int]]]:
    """What turns a file of one size into another: pieces to write, and runs of pages to zero."""
    gone, added = [*{*old.pieces} - {*new.pieces}], {*new.pieces} - {*old.pieces}
    held: dict[bytes, list[tuple[int, int, int]]] = {}
    for piece in gone:
        held.setdefault(piece.chunk, []).extend(piece.runs())
    used, to_write = bytearray(page_count(new.size)), []
    for piece in added:
        for page, _, count in piece.runs():
            used[page : page + count] = b"\1" * count
        if not _is_within(piece, held.get(piece.chunk, [])):  # a diff only trims most pieces
            to_write.append(piece)
    stale = without_pages(gone, used)
    return to_write, [(page, count) for piece in stale for page, _, count in piece.runs()]


def _is_within(piece: Piece, runs: list[tuple[int, int, int]]) -> bool:
    known = set(runs)
    return all(
        (page, slot, count) in known
        or any(p - s == page - slot and p <= page <= p + c - count for p, s, c in runs)
        for page, slot, count in piece.runs()
    )


def choose_repack(pieces: Sequence[Piece], changed_pages: int) -> tuple[list[Piece], list[Piece]]:
    """Splits the pieces into those to keep and those whose pages move to new chunks.

    Moving a page out of a chunk that is mostly dead frees more than one dead page, and a change
    kills at most one page for each that it writes. A budget the size of the change therefore
    keeps up with any chain, and no one save pays for the whole file. A template's chunks stay,
    since other kernels keep them alive anyway.
    """
    live = {n: piece.live_pages() for n, piece in enumerate(pieces) if piece.kind != Kind.TEMPLATE}
    crowded = sum(count < SMALL_PAGES for count in live.values()) > SMALL_ALLOWED
    budget = changed_pages + CHUNK_PAGES
    moved = set()
    for index in sorted(live, key=live.__getitem__):
        if live[index] > budget:
            break
        if 2 * live[index] < pieces[index].pages or (crowded and live[index] < SMALL_PAGES):
            moved.add(index)
            budget -= live[index]
    return (
        [piece for index, piece in enumerate(pieces) if index not in moved],
        [piece for index, piece in enumerate(pieces) if index in moved],
    )


def with_newest_hot(pieces: Sequence[Piece]) -> list[Piece]:
    """`pieces` are oldest first. Only as many stay hot as a resume should wait for."""
    room, cooled = MOST_HOT_PAGES, list(pieces)
    for index, piece in reversed([*enumerate(pieces)]):
        if piece.kind == Kind.HOT and (room := room - piece.pages) < 0:
            cooled[index] = msgspec.structs.replace(piece, kind=Kind.COLD)
    return cooled
