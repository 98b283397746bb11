"""Tells whether the server that holds a kernel still runs.

An attachment cannot: when the daemon restarts, every kernel is without one for a moment.
"""

import fcntl
import uuid
from pathlib import Path
from typing import BinaryIO


class ServerLock:
    """A locked file for each server. The lock ends with the process, however that ends."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._name = folder, uuid.uuid4().hex
        self._file: BinaryIO | None = None

    def _path(self, name: str) -> Path:
        return self._folder / f"space-kernels-{name}.lock"

    def announce(self) -> str:
        if not self._file:
            self._file = self._path(self._name).open("wb")
            fcntl.flock(self._file, fcntl.LOCK_EX)
        return self._name

    def withdraw(self) -> None:
        if self._file:
            self._path(self._name).unlink(missing_ok=True)
            self._file.close()

    def is_another_server(self, name: str) -> bool:
        if name == self._name or not name.isalnum():
            return False
        try:
            with self._path(name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self._path(name).unlink()
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
