"""An append-only file of sealed records. Each is bound to its file and its position there."""

import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.sealing import BrokenSeal, Cipher

LARGEST_RECORD = 2**23
_LENGTH = struct.Struct("<I")
_IS_DATA = 1 << 31  # a record that others point to, and that a reading of them all passes over


class DamagedLog(SpaceKernelsError):
    pass


class SealedLog:
    """Nothing is synced, so it outlives its process, and may lose its end with the host."""

    def __init__(self, path: Path, cipher: Cipher, name: str = "") -> None:
        """`name` is the one that the file is to have in the end."""
        self._path, self._cipher = path, cipher
        self._name = f"history/{path.parent.name}/{name or path.name}"
        self._file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
        self.size = 0  # of what has been read or written
        self._has_loose_end = False

    def records(self) -> Iterator[tuple[int, bytes]]:
        """With their positions. Read them all before the first `append`."""
        position, end = 0, os.fstat(self._file.fileno()).st_size
        while position + _LENGTH.size <= end:
            length = self._length_at(position)
            if (following := position + _LENGTH.size + (length & ~_IS_DATA)) > end:
                break
            if not length & _IS_DATA:
                yield position, self.read(position)
            position = following
        self.size, self._has_loose_end = position, position < end

    def skip_to_end(self) -> None:
        """In place of `records`, for whoever has no use for them."""
        for _ in self.records():
            pass

    def read(self, position: int) -> bytes:
        try:
            length = min(self._length_at(position) & ~_IS_DATA, 2 * LARGEST_RECORD)
            sealed = os.pread(self._file.fileno(), length, position + _LENGTH.size)
            return self._cipher.open(f"{self._name}/{position}", sealed, LARGEST_RECORD)
        except (BrokenSeal, struct.error):
            fix = "Roll back without files, or restore that file from a backup."
            raise DamagedLog(f"The history {self._path} is damaged.", fix) from None

    def append(self, record: bytes, *, is_data: bool = False) -> int:
        """Gives its position. After a failure the log is as it was."""
        position = self.size
        sealed = self._cipher.seal(f"{self._name}/{position}", record)
        rest = _LENGTH.pack(len(sealed) | (_IS_DATA if is_data else 0)) + sealed
        end = position + len(rest)
        if self._has_loose_end:  # a record that was cut short
            self._file.truncate(position)
        self._has_loose_end = True
        while rest:
            rest = rest[os.pwrite(self._file.fileno(), rest, end - len(rest)) :]
        self.size, self._has_loose_end = end, False
        return position

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _length_at(self, position: int) -> int:
        return int(_LENGTH.unpack(os.pread(self._file.fileno(), _LENGTH.size, position))[0])
