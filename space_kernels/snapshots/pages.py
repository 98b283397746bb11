"""Reads a stored file by the page, in any order."""

import os
from array import array
from collections.abc import Callable
from pathlib import Path

from space_kernels.snapshots.layout import PAGE, Kind, Layout, Piece, page_count


def stamp(file: Path | int) -> str:
    """A template that is built again has the same name, and other content."""
    status = os.stat(file)
    return f"{status.st_ino} {status.st_mtime_ns}"


def open_template(layout: Layout, path: Path | None) -> int | None:
    """A descriptor, if `path` is still the very file that the layout began as."""
    try:
        fd = os.open(path, os.O_RDONLY) if path and layout.template else None
    except OSError:
        return None
    if fd is not None and stamp(fd) != layout.template:
        os.close(fd)
        return None
    return fd


class Pages:
    def __init__(self, layout: Layout, read: Callable[[bytes], bytes], template: int | None):
        """`read` opens a chunk, and `template` comes from `open_template`."""
        self._pieces, self._read, self._template = layout.pieces, read, template
        self._owners = array("I", [0]) * page_count(layout.size)  # the piece's index, plus one
        for number, piece in enumerate(layout.pieces, start=1):
            owner = array("I", [number])
            for page, _, count in piece.runs():
                self._owners[page : page + count] = owner * count

    def piece_at(self, page: int) -> Piece | None:
        return self._pieces[number - 1] if (number := self._owners[page]) else None

    def is_in_template(self, piece: Piece) -> bool:
        return piece.kind == Kind.TEMPLATE and self._template is not None

    def content(self, piece: Piece) -> bytes:
        """Its chunk. Where that comes from the template, only the piece's own pages are filled."""
        if self._template is None or not self.is_in_template(piece):
            return self._read(piece.chunk)
        chunk = memoryview(bytearray(piece.pages * PAGE))
        for page, slot, count in piece.runs():
            part = chunk[slot * PAGE : (slot + count) * PAGE]
            if os.preadv(self._template, [part], page * PAGE) < len(part):
                return self._read(piece.chunk)
        return bytes(chunk)
