"""A file that the user named for a command's result."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from space_kernels.errors import SpaceKernelsError


class OutputFile:
    """Only its content changes, and only once the new content is whole."""

    def __init__(self, path: Path) -> None:
        """Links are followed now, so that one made later, by a kernel, leads nowhere."""
        self._is_stream = path.is_fifo() or path.is_char_device()
        self._path = path if self._is_stream else Path(os.path.realpath(path))
        needed = self._path if self._is_stream else self._path.parent
        if path.is_dir() or not os.access(needed, os.W_OK):
            raise SpaceKernelsError(
                f"Cannot write {path}.", "Name a file in a folder that you can write to."
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        if self._is_stream:
            with self._path.open("wb") as stream:
                yield stream
            return
        draft, old = self._path.with_name(f".{secrets.token_hex(8)}.partial"), self._old()
        mode = 0o600 if old else 0o666
        try:
            with open(draft, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                is_alike = not old or self._make_alike(draft, old)
                yield file
                file.flush()
                os.fsync(file.fileno())
                if is_alike or not os.access(self._path, os.W_OK):
                    draft.replace(self._path)
                else:
                    self._copy_in(file)
        finally:
            draft.unlink(missing_ok=True)

    def _old(self) -> os.stat_result | None:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG((old := self._path.lstat()).st_mode):
                return old
        return None

    def _make_alike(self, draft: Path, old: os.stat_result) -> bool:
        """False if the draft cannot stand in for a file of that owner, or with other names."""
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except OSError:
            return False
        finally:
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                shutil.copystat(self._path, draft)  # with its access control list
        return old.st_nlink == 1

    def _copy_in(self, draft: BinaryIO) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
            # A full disk is found before any of the old content has gone.
            os.posix_fallocate(file.fileno(), 0, draft.tell() or 1)
            draft.seek(0)
            shutil.copyfileobj(draft, file)
            file.truncate()
