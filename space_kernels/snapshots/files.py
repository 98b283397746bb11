"""Turns a sparse file into chunks and a layout, and back."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import layout, sparse
from space_kernels.snapshots.chunks import ChunkReader, ChunkWriter
from space_kernels.snapshots.layout import CHUNK_BYTES, CHUNK_PAGES, PAGE, Layout, Pack, Piece, Span

# Hashing, compression, ciphers and file I/O all release the GIL.
_THREADS = min(4, len(os.sched_getaffinity(0)))

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Whole:
    """A sparse file whose holes are zeros."""

    path: Path


@dataclass(frozen=True)
class Changes:
    """A diff over the parent's file: a hole means unchanged, and written zeros mean zero."""

    path: Path


@dataclass(frozen=True)
class Unchanged:
    """The same as the parent's file."""


Source = Whole | Changes | Unchanged


def save_whole(path: Path, writer: ChunkWriter) -> Layout:
    with open(path, "rb", buffering=0) as file:
        reads = sparse.read_data(file.fileno())
        # Chunks end at fixed offsets, so that a change in one place leaves the others' ids alone.
        windows = itertools.groupby(
            (span for read in reads for span in layout.without_zeros(*read)),
            key=lambda span: span.page // CHUNK_PAGES,
        )
        packs = (pack for _, spans in windows for pack in layout.pack(spans))
        return Layout(os.fstat(file.fileno()).st_size, _write(packs, writer))


def save_changes(path: Path, base: Layout, reader: ChunkReader, writer: ChunkWriter) -> Layout:
    dirty = bytearray(layout.page_count(base.size))

    def changed(fd: int) -> Iterator[Span]:
        for page, data in sparse.read_data(fd):
            count = len(data) // PAGE
            dirty[page : page + count] = b"\1" * count
            yield from layout.without_zeros(page, data)

    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size != base.size:
            raise SpaceKernelsError(
                f"The diff {path} is {size} bytes long, but its parent is {base.size}.",
                "Take a full snapshot.",
            )
        new = _write(layout.pack(changed(file.fileno())), writer)
    kept, moved = layout.choose_repack(layout.without_pages(base.pieces, dirty), dirty.count(1))
    reader.require(kept)
    survivors = (span for piece in moved for span in _copied_spans(piece, reader))
    return Layout(size, kept + _write(layout.pack(survivors), writer) + new)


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
        os.ftruncate(fd, 0)
        raise
    finally:
        os.close(fd)


def _copied_spans(piece: Piece, reader: ChunkReader) -> list[Span]:
    """A view of one page would keep its whole chunk in memory until the new chunk is full."""
    spans = piece.spans(reader.read(piece.chunk))
    return [Span(page, memoryview(bytes(data))) for page, data in spans]


def _write(packs: Iterable[Pack], writer: ChunkWriter) -> list[Piece]:
    def write(pack: Pack) -> Piece:
        return Piece(writer.write(pack.data), len(pack.data) // PAGE, pack.packed_runs)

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
