"""File operations that several packages share."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

_FICLONE = 0x40049409


def data_extents(fd: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def copy_sparse(source: Path, target: Path) -> None:
    with source.open("rb", buffering=0) as reader, target.open("wb", buffering=0) as writer:
        with contextlib.suppress(OSError):  # most file systems cannot share extents
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
            return
        _copy_extents(reader.fileno(), writer.fileno(), data_extents(reader.fileno()))


def copy_extents(source: Path, target: Path, extents: Iterable[tuple[int, int]]) -> None:
    """`target` gets the size of `source`, and keeps what it has outside the extents."""
    target.touch()
    with source.open("rb", buffering=0) as reader, target.open("r+b", buffering=0) as writer:
        _copy_extents(reader.fileno(), writer.fileno(), extents)


def _copy_extents(source: int, target: int, extents: Iterable[tuple[int, int]]) -> None:
    os.ftruncate(target, os.fstat(source).st_size)
    for start, end in extents:
        os.lseek(target, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(target, source, start, end - start)):
            start += sent


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM):
            raise
        shutil.copy(source, target)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, data: bytes, mode: int = 0o600, *, durable: bool = False) -> None:
    fd, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(fd, "wb") as file:
            file.write(data)
            os.fchmod(fd, mode)
            if durable:  # after a power cut it is whole or absent, and never empty
                file.flush()
                os.fsync(fd)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def publish_folder(draft: Path, target: Path) -> None:
    """Give a finished folder its name, so that a power cut cannot leave it half written."""
    for path in draft.iterdir():
        sync(path)
    draft.rename(target)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that a crash cannot leave half of it under its name."""
    shutil.rmtree(folder.rename(folder.with_name(f"draft-{folder.name}")))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
