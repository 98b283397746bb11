"""Turns a sparse file into chunks and a layout, and back."""

import contextlib
import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import layout, sparse
from space_kernels.snapshots.chunks import ChunkReader, ChunkWriter
from space_kernels.snapshots.layout import (
    CHUNK_BYTES,
    CHUNK_PAGES,
    DENSE_PAGES,
    PAGE,
    Kind,
    Layout,
    Pack,
    Piece,
    Span,
)
from space_kernels.snapshots.pages import Pages, open_template, stamp

# Hashing, compression, ciphers and file I/O all release the GIL.
_THREADS = min(4, len(os.sched_getaffinity(0)))
_COMPARED_CHUNKS = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Whole:
    """A sparse file whose holes are zeros."""

    path: Path


@dataclass(frozen=True)
class Template(Whole):
    """One that stays on this host, so that its pages can be read without decrypting them."""


@dataclass(frozen=True)
class Changes:
    """A diff over the parent's file: a hole means unchanged, and written zeros mean zero."""

    path: Path
    # The start and end of each change, in order, for a file whose holes say nothing.
    extents: list[tuple[int, int]] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class MemoryChanges(Changes):
    """A diff of a guest's memory. Its scattered pages are kept together, for the next resume."""

    template: Path  # where the file that it began as may still be
    has_reads: bool  # it also holds pages that the guest only read


@dataclass(frozen=True)
class Unchanged:
    """The same as the parent's file."""


Source = Whole | Changes | Unchanged


def save_whole(source: Whole, writer: ChunkWriter) -> Layout:
    with open(source.path, "rb", buffering=0) as file:
        reads = sparse.read_data(file.fileno())
        # Chunks end at fixed offsets, so that a change in one place leaves the others' ids alone.
        windows = itertools.groupby(
            (span for read in reads for span in layout.without_zeros(*read)),
            key=lambda span: span.page // CHUNK_PAGES,
        )
        packs = (pack for _, spans in windows for pack in layout.pack(spans))
        size = os.fstat(file.fileno()).st_size
        if isinstance(source, Template):
            return Layout(size, _write(packs, writer, Kind.TEMPLATE), stamp(file.fileno()))
        return Layout(size, _write(packs, writer))


def save_changes(source: Changes, base: Layout, reader: ChunkReader, writer: ChunkWriter) -> Layout:
    dirty = bytearray(layout.page_count(base.size))

    def write(reads: Iterable[tuple[int, bytes]], kind: Kind) -> list[Piece]:
        def spans() -> Iterator[Span]:
            for page, data in reads:
                count = len(data) // PAGE
                dirty[page : page + count] = b"\1" * count
                yield from layout.without_zeros(page, data)

        return _write(layout.pack(spans()), writer, kind)

    with contextlib.ExitStack() as stack:
        fd = stack.enter_context(open(source.path, "rb", buffering=0)).fileno()
        if (size := os.fstat(fd).st_size) != base.size:
            raise SpaceKernelsError(
                f"The diff {source.path} is {size} bytes long, but its parent is {base.size}.",
                "Take a full snapshot.",
            )
        if isinstance(source, MemoryChanges):
            if (template := open_template(base, source.template)) is not None:
                stack.callback(os.close, template)
            parent = Pages(base, reader.read, template)
            dense = sparse.read_data(fd, lambda pages: pages >= DENSE_PAGES)
            scattered = sparse.read_data(fd, lambda pages: pages < DENSE_PAGES)
            new = write(_differing(dense, parent, decrypt=source.has_reads), Kind.COLD)
            new += write(_differing(scattered, parent, decrypt=False), Kind.HOT)
        else:
            new = write(sparse.read_data(fd, extents=source.extents), Kind.COLD)
    kept, moved = layout.choose_repack(layout.without_pages(base.pieces, dirty), dirty.count(1))
    reader.require(kept)
    survivors = (span for piece in moved for span in _copied_spans(piece, reader))
    pieces = kept + _write(layout.pack(survivors), writer) + new
    return Layout(size, layout.with_newest_hot(pieces), base.template)


def _differing(
    reads: Iterable[tuple[int, bytes]], parent: Pages, *, decrypt: bool
) -> Iterator[tuple[int, bytes]]:
    """Leaves out the pages that equal the template's, and with `decrypt` any of the parent's."""

    @functools.lru_cache(_COMPARED_CHUNKS)
    def pages_of(piece: Piece) -> dict[int, memoryview]:
        return {
            page + n: data[n * PAGE : (n + 1) * PAGE]
            for page, data in piece.spans(parent.content(piece))
            for n in range(len(data) // PAGE)
        }

    def is_same(page: int, data: bytes, offset: int) -> bool:
        piece = parent.piece_at(page)
        if not piece or not (decrypt or parent.is_in_template(piece)):
            return False
        return data.startswith(pages_of(piece)[page], offset)

    for first, data in reads:
        same = bytes(is_same(first + n, data, n * PAGE) for n in range(len(data) // PAGE))
        for run in re.finditer(b"\0+", same):
            yield first + run.start(), data[run.start() * PAGE : run.end() * PAGE]


def restore(
    source: Layout,
    target: Path,
    read: Callable[[bytes], bytes],
    threads: int = _THREADS,
    over: Layout | None = None,
) -> None:
    """`over` is what the target holds already, of which only what differs is then written."""

    def restore_piece(piece: Piece) -> None:
        sparse.write_spans(fd, piece.spans(read(piece.chunk)), source.size)

    fd = os.open(target, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        if not over or over.size != source.size:
            os.ftruncate(fd, 0)
            os.ftruncate(fd, source.size)
            pieces = source.pieces
        else:
            pieces, stale = layout.difference(over, source)
            zeros = (Span(page, memoryview(bytes(count * PAGE))) for page, count in stale)
            sparse.write_spans(fd, zeros, source.size)
        in_threads(restore_piece, pieces, threads)
    except BaseException:
        # A VMM would load half a memory image without complaint, but it refuses an empty one.
        if not over:  # which a VM may still have mapped
            os.ftruncate(fd, 0)
        raise
    finally:
        os.close(fd)


def _copied_spans(piece: Piece, reader: ChunkReader) -> list[Span]:
    """A view of one page would keep its whole chunk in memory until the new chunk is full."""
    spans = piece.spans(reader.read(piece.chunk))
    return [Span(page, memoryview(bytes(data))) for page, data in spans]


def _write(packs: Iterable[Pack], writer: ChunkWriter, kind: Kind = Kind.COLD) -> list[Piece]:
    def write(pack: Pack) -> Piece:
        return Piece(writer.write(pack.data), len(pack.data) // PAGE, pack.packed_runs, kind)

    return in_threads(write, packs)


def in_threads(
    work: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = _THREADS
) -> list[_Result]:
    """Like `Executor.map`, but it draws only a few items ahead, which bounds memory."""
    # Freeing one large block raises glibc's trim threshold. Otherwise it hands each chunk's buffers
    # back to the kernel, and faulting them in again makes a restore three times slower.
    bytes(4 * CHUNK_BYTES)
    results = []
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(threads, "snapshot") as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                results.append(pending.popleft().result())
        return results + [future.result() for future in pending]
