"""Reads what a process has written over a file that it maps copy-on-write."""

import os
import re
from pathlib import Path

from space_kernels.base import files
from space_kernels.vmm.memory_file import PAGE

# The top byte of a pagemap entry has: 0x80 present, 0x40 swapped, 0x20 still the file's own page.
_WRITTEN = bytes(bool(top & 0xC0 and not top & 0x20) for top in range(256))
_UNWRITTEN = re.compile(rb"\x00+")
_STEP = 2**20


def _address(pid: int, mapped: os.stat_result) -> int:
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        span, _, offset, _, inode = line.split()[:5]
        start, end = (int(number, 16) for number in span.split("-"))
        if (int(inode), int(offset, 16), end - start) == (mapped.st_ino, 0, mapped.st_size):
            return start
    raise OSError("the guest's memory is not among QEMU's mappings")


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


def _copy(source: int, shift: int, target: int, start: int, end: int) -> None:
    while start < end:
        if not (data := os.pread(source, min(_STEP, end - start), shift + start)):
            raise OSError("QEMU exited")
        start += os.pwrite(target, data, start)
