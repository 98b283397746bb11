"""Reads and writes sparse files by the page, without touching their holes."""

import os
from collections.abc import Callable, Iterable, Iterator

from space_kernels.base.files import data_extents
from space_kernels.snapshots.layout import CHUNK_PAGES, PAGE, Span, page_count


def read_data(
    fd: int,
    wanted: Callable[[int], bool] = lambda pages: True,
    extents: Iterable[tuple[int, int]] | None = None,
) -> Iterator[tuple[int, bytes]]:
    """Yields a page number and the pages from there, cut at every multiple of CHUNK_PAGES.

    `wanted` is asked about the length of each run of data.
    """
    page = 0
    for start, stop in data_extents(fd) if extents is None else extents:
        page, end = max(page, start // PAGE), page_count(stop)  # two extents can share a page
        page = page if wanted(end - page) else end
        while page < end:
            count = min(end - page, CHUNK_PAGES - page % CHUNK_PAGES)
            yield page, _read(fd, page * PAGE, count * PAGE)
            page += count


def write_spans(fd: int, spans: Iterable[Span], size: int) -> None:
    for page, data in spans:
        offset = page * PAGE
        write_all(fd, data[: size - offset], offset)


def write_all(fd: int, data: bytes | memoryview, offset: int = 0) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def _read(fd: int, offset: int, length: int) -> bytes:
    data = b""
    while len(data) < length and (more := os.pread(fd, length - len(data), offset + len(data))):
        data += more
    # A file may end inside its last page.
    return data.ljust(length, b"\0")
