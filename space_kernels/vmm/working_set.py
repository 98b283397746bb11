"""Keeps in RAM the pages of a template's memory that its clones use, however long they idle."""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from space_kernels.vmm.memory_file import PAGE

_PRESENT = bytes(bool(top & 0x80) for top in range(256))  # from the top byte of a pagemap entry
_RUN = re.compile(rb"\x01(?:\x00{0,16}+\x01)*+")  # small gaps are bridged: each run is a mapping

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mlock.argtypes = _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def touched(pid: int, file: Path) -> Iterator[tuple[int, int]]:
    """The offset and length of each part of `file` that a process has in its page tables."""
    inode = file.stat().st_ino
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
            span, _, offset, _, number = line.split()[:5]
            if int(number) != inode or not line.endswith(f"/{file.name}"):
                continue
            start, end = (int(address, 16) // PAGE for address in span.split("-"))
            pagemap.seek(start * 8)
            for run in _RUN.finditer(pagemap.read((end - start) * 8)[7::8].translate(_PRESENT)):
                yield int(offset, 16) + run.start() * PAGE, len(run[0]) * PAGE


class WorkingSet:
    """Locks as much as `ulimit -l` allows. The rest can be read ahead when it is wanted."""

    def __init__(self, pid: int, file: Path) -> None:
        runs = list(touched(pid, file))
        self._file, self._size = file, file.stat().st_size
        with file.open("rb") as source:
            self._address = _libc.mmap(
                None, self._size, mmap.PROT_READ, mmap.MAP_SHARED, source.fileno(), 0
            )
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(f"{file} cannot be mapped")
        self.unlocked = [run for run in runs if _libc.mlock(self._address + run[0], run[1])]

    def read_ahead(self) -> None:
        with contextlib.suppress(OSError), self._file.open("rb") as source:
            for offset, length in self.unlocked:
                os.posix_fadvise(source.fileno(), offset, length, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        _libc.munmap(self._address, self._size)
