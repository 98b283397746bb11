"""Files that exist only in RAM, so that a guest's memory never lies on a disk in the clear."""

import contextlib
import functools
import os
from pathlib import Path

from space_kernels import files

PAGE = 4096


class MemoryFile:
    def __init__(self, existing: Path | None = None) -> None:
        source = existing or os.memfd_create("space-kernels")
        self._file = open(source, "r+b", buffering=0)  # noqa: SIM115
        self.fd = self._file.fileno()
        self.path = Path(f"/proc/self/fd/{self.fd}")  # true in a child that inherits it, too

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


@functools.cache
def holes_are_exact() -> bool:
    """False where shared memory uses huge pages, which would turn a diff's holes into zeros."""
    with contextlib.closing(MemoryFile()) as file:
        os.ftruncate(file.fd, 2**23)
        os.pwrite(file.fd, b"x", 2**22 + PAGE)
        return list(files.data_extents(file.fd)) == [(2**22 + PAGE, 2**22 + 2 * PAGE)]
