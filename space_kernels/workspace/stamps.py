"""What is compared to tell whether a file has changed. All of it can be put back."""

import os
import stat
from typing import NamedTuple

from space_kernels.workspace import calls


class Stamp(NamedTuple):
    mode: int
    size: int = 0
    mtime_ns: int = 0

    @classmethod
    def of(cls, mode: int, size: int, mtime_ns: int) -> "Stamp":
        """A directory's size and time follow its entries, which have stamps of their own."""
        return cls(mode) if stat.S_ISDIR(mode) else cls(mode, size, mtime_ns)

    @classmethod
    def of_attr(cls, attr: bytes) -> "Stamp":
        _, size, _, _, mtime, _, _, mtime_ns, _, mode, _, _ = calls.ATTR.unpack(attr)
        return cls.of(mode, size, mtime * 10**9 + mtime_ns)

    @classmethod
    def of_status(cls, status: os.stat_result) -> "Stamp":
        return cls.of(status.st_mode, status.st_size, status.st_mtime_ns)

    @property
    def times(self) -> bytes:
        """For a call with SET_MTIME."""
        return calls.TIMES.pack(0, 0, *divmod(self.mtime_ns, 10**9))
