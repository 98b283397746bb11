"""The pages that a process has written over a file that it maps copy-on-write."""

import hashlib
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

from space_kernels.base import files
from space_kernels.vmm.memory_file import PAGE, MemoryFile

# The top byte of a pagemap entry has: 0x80 present, 0x40 swapped, 0x20 still the file's own page.
_WRITTEN = bytes(bool(top & 0xC0 and not top & 0x20) for top in range(256))
_UNWRITTEN = re.compile(rb"\x00+")
_STEP = 2**20
_RUN = re.compile(rb"\x01{1,%d}" % (_STEP // PAGE))
_DIGEST = 16


def _address(pid: int, mapped: os.stat_result) -> int:
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        span, _, offset, _, inode = line.split()[:5]
        start, end = (int(number, 16) for number in span.split("-"))
        if (int(inode), int(offset, 16), end - start) == (mapped.st_ino, 0, mapped.st_size):
            return start
    raise OSError("the guest's memory is not among the VMM's mappings")


def copy_written_pages(pid: int, base: int, target: int) -> bytes:
    """`base` is a descriptor of the mapped file. Returns a 1 or a 0 for each page."""
    mapped = os.fstat(base)
    start = _address(pid, mapped)
    os.ftruncate(target, mapped.st_size)
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap, open(f"/proc/{pid}/mem", "rb") as memory:
        pagemap.seek(start // PAGE * 8)
        written = pagemap.read(mapped.st_size // PAGE * 8)[7::8].translate(_WRITTEN)
        if len(written) * PAGE != mapped.st_size:
            raise OSError("QEMU exited")
        for run in re.finditer(rb"\x01+", written):
            _copy(memory.fileno(), start, target, run.start() * PAGE, run.end() * PAGE)
    return written


def copy_other_pages(written: bytes, base: int, target: int) -> None:
    """Complete `target` with the pages of `base` that were never written over."""
    for start, end in files.data_extents(base):
        for run in _UNWRITTEN.finditer(written, start // PAGE, -(-end // PAGE)):
            _copy(base, 0, target, run.start() * PAGE, run.end() * PAGE)


def make_private(pid: int, base: int, runs: Iterable[tuple[int, int]]) -> None:
    """Give a stopped process its own copy of these pages, so that the file's may change."""
    start = _address(pid, os.fstat(base))
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for page, count in runs:
            address = start + page * PAGE
            _copy(memory.fileno(), 0, memory.fileno(), address, address + count * PAGE)


def _copy(source: int, shift: int, target: int, start: int, end: int) -> None:
    while start < end:
        if not (data := os.pread(source, min(_STEP, end - start), shift + start)):
            raise OSError("the VMM exited")
        start += os.pwrite(target, data, start)


class Digests:
    """Turns a copy of all written pages into a diff, for a VMM that tracks no dirty pages."""

    def __init__(self) -> None:
        self._stored, self._taken = MemoryFile(), MemoryFile()  # by page
        self._was_written = self._is_written = b""

    def take(self, written: bytes, capture: int, *, leave_out_stored: bool) -> None:
        self._taken.clear()
        self._is_written = written
        with mmap.mmap(capture, 0) as holes:  # never read, so it adds nothing to our memory
            for run in _RUN.finditer(written):
                page, count = run.start(), len(run[0])
                data = memoryview(os.pread(capture, count * PAGE, page * PAGE))
                pages = (data[n * PAGE : (n + 1) * PAGE] for n in range(count))
                new = [hashlib.sha256(each).digest()[:_DIGEST] for each in pages]
                os.pwrite(self._taken.fd, b"".join(new), page * _DIGEST)
                old = os.pread(self._stored.fd, count * _DIGEST, page * _DIGEST)
                same = bytes(old.startswith(each, n * _DIGEST) for n, each in enumerate(new))
                for part in _RUN.finditer(same if leave_out_stored else b""):
                    holes.madvise(
                        mmap.MADV_REMOVE, (page + part.start()) * PAGE, len(part[0]) * PAGE
                    )

    def copy_reverted_pages(self, base: int, capture: int) -> None:
        """Those that were written when last stored, and have since been given back to the host."""
        for run in re.finditer(rb"\x01+", self._was_written):
            for part in _UNWRITTEN.finditer(self._is_written, *run.span()):
                _copy(base, 0, capture, part.start() * PAGE, part.end() * PAGE)

    def mark_stored(self) -> None:
        self._stored, self._taken = self._taken, self._stored
        self._was_written = self._is_written
        self._taken.clear()

    def close(self) -> None:
        self._stored.close()
        self._taken.close()
