"""Named objects in a local folder. Nothing else in the package touches the store's files."""

import contextlib
import ctypes
import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.sparse import write_all

_STAGING = "staging"
# Past this many objects one flush of the file system is cheaper than one for each. Below it,
# that flush would mostly wait for other people's files.
_FSYNC_AT_MOST = 32


class Folder:
    """An object's name is `kind/id`, or a bare name. It is there whole and durable, or absent."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open_batches: set[str] = set()

    def get(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            # A bad sector is damage to this one object, and no object is empty.
            if error.errno == errno.EIO:
                return b""
            raise

    def size(self, name: str) -> int | None:
        try:
            return os.stat(f"{self.path}/{name}").st_size
        except FileNotFoundError:
            return None

    def put(self, name: str, data: bytes) -> None:
        with self.batch() as batch:
            batch.commit(name, data)

    @contextlib.contextmanager
    def batch(self) -> Iterator["Batch"]:
        token = secrets.token_hex(8)
        self._open_batches.add(token)
        staging = self.path / _STAGING / token
        try:
            make_folder(staging.parent)
            staging.mkdir(0o700)
            yield Batch(self.path, staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)  # what is left goes at the next clean-up
            self._open_batches.remove(token)

    def delete(self, names: Iterable[str]) -> None:
        """Durable only after `flush`."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def flush(self, kind: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            fsync(self.path / kind)

    def remove_abandoned_batches(self) -> None:
        for token in self.list(_STAGING):
            if token not in self._open_batches:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    shutil.rmtree(self.path / _STAGING / token)

    def list(self, kind: str) -> list[str]:
        try:
            return os.listdir(self.path / kind)
        except FileNotFoundError:
            return []


class Batch:
    """Objects that get their names only once they are durable, so a name can always be trusted."""

    def __init__(self, root: Path, staging: Path) -> None:
        self._root, self._staging = root, staging
        self._names: list[str] = []

    def put(self, name: str, data: bytes) -> None:
        write_new(self._staged(name), data)
        self._names.append(name)

    def commit(self, name: str, data: bytes, *, after: Iterable[str] = ()) -> None:
        """Publishes the batch, and then the object that names it.

        `after` lists the kinds that this object refers to. They are flushed even when the batch
        adds nothing to them, since another batch may have only just done so.
        """
        self.put(name, data)
        if len(self._names) > _FSYNC_AT_MOST:
            _syncfs(self._staging)
        else:
            for staged in self._names:
                fsync(self._staged(staged))
        folders = [self._root / kind for kind in after]
        target = self._root / name
        for folder in (*folders, target.parent):
            make_folder(folder)
        for staged in self._names[:-1]:
            os.rename(self._staged(staged), f"{self._root}/{staged}")
        for folder in folders:
            fsync(folder)
        os.rename(self._staged(name), target)
        fsync(target.parent)

    def _staged(self, name: str) -> str:
        return f"{self._staging}/{name.replace('/', '-')}"


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns a failure of the file system into an error that a user can act on."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise SpaceKernelsError(
                f"Could not {action}: the disk is full.",
                "Earlier snapshots are whole. Free some space and try again.",
            ) from error
        raise SpaceKernelsError(
            f"Could not {action}: {error}.",
            "Check the path, its permissions and the health of its disk.",
        ) from error


def write_new(path: Path | str, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        write_all(fd, data)
    finally:
        os.close(fd)


def fsync(path: Path | str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_folder(path: Path) -> None:
    """Creates a private folder and its parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        fsync(path.parent)


def _syncfs(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(fd) != 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), str(path))
    finally:
        os.close(fd)
