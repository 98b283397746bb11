"""A kernel's files, as its own code sees them: its disk, its workspace and its draft."""

import asyncio
import builtins
import contextlib
import errno
import io
import os
import posixpath
import re
import secrets
import stat
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, BinaryIO

import msgspec

from space_kernels.client.daemon import log
from space_kernels.sdk import worker
from space_kernels.sdk.commands import as_bytes
from space_kernels.sdk.remote import Remote
from space_kernels.sdk.worker import PIECE, Count, Nothing
from space_kernels.workspace.rules import link_stays_within

Path = str | os.PathLike[str]
_AT_ONCE = 4
_MOST_ENTRIES, _DEEPEST, _LONGEST_PATH = 1_000_000, 128, 4096
_IN_NO_NAME = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # the surrogates that stand for no byte


@dataclass(frozen=True)
class FileInfo:
    """`is_dir` follows a symlink. In a listing, `link` is a symlink's target."""

    name: str
    path: str
    size: int
    mode: int
    modified: datetime
    is_dir: bool
    link: str | None


class _Entry(msgspec.Struct):
    path: str
    mode: Annotated[int, msgspec.Meta(ge=0, lt=2**16)]
    size: Count
    modified: float
    is_dir: bool
    link: str | None


class _Page(msgspec.Struct):
    entries: list[_Entry]
    more: bool = False


def _info(entry: _Entry) -> FileInfo:
    name = entry.path.rpartition("/")[2]
    if _IN_NO_NAME.search(entry.path + (entry.link or "")) or len(entry.path) > _LONGEST_PATH:
        raise worker.malformed()
    modified = datetime.fromtimestamp(entry.modified if 0 <= entry.modified < 2**36 else 0, UTC)
    return FileInfo(name, entry.path, entry.size, entry.mode, modified, entry.is_dir, entry.link)


def _failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class AsyncFiles:
    """A relative path starts from the kernel's first folder. Failures are Python's own OSErrors.

    With `user`, a call has only the rights of that user of the image.
    """

    def __init__(self, remote: Callable[[], Remote]) -> None:
        self._remote = remote

    async def _ask(self, op: str, path: Path, data: bytes = b"", **request: Any) -> bytes:
        return (await worker.ask(self._remote(), Nothing, op, data, path=_text(path), **request))[1]

    async def read(self, path: Path, *, user: str | None = None, max_size: int = 2**30) -> bytes:
        """A file that is larger than `max_size` raises an OSError. `download` takes any."""
        content = bytearray()
        async for piece in self._pieces(path, user):
            content += piece
            if len(content) > max_size:
                raise _failure(errno.EFBIG, _text(path))
        return bytes(content)

    async def _pieces(self, path: Path, user: str | None) -> AsyncIterator[bytes]:
        offset = 0
        while True:
            piece = await self._ask("read", path, offset=offset, size=PIECE, user=user)
            yield piece
            if len(piece) < PIECE:
                return
            offset += len(piece)

    async def write(self, path: Path, data: str | bytes, *, user: str | None = None) -> None:
        """Make or replace a file, and make the folders above it."""
        source = io.BytesIO(as_bytes(data, "data"))
        await self._write(path, source, user, None, f"write {_text(path)}")

    async def _write(
        self, path: Path, source: BinaryIO, user: str | None, mode: int | None, step: str
    ) -> None:
        piece = source.read(PIECE)
        await self._ask("write", path, piece, offset=0, user=user, mode=mode, step=step)
        sending: deque[asyncio.Future[bytes]] = deque()
        try:
            offset = len(piece)
            while piece := source.read(PIECE):
                if len(sending) == _AT_ONCE:
                    await sending.popleft()
                writing = self._ask("write", path, piece, offset=offset, user=user)
                sending.append(asyncio.ensure_future(writing))
                offset += len(piece)
            while sending:
                await sending.popleft()
        finally:
            await asyncio.gather(*sending, return_exceptions=True)

    async def stat(self, path: Path, *, user: str | None = None) -> FileInfo:
        page, _ = await worker.ask(self._remote(), _Page, "stat", path=_text(path), user=user)
        if len(page.entries) != 1:
            raise worker.malformed()
        return _info(page.entries[0])

    async def list(self, path: Path = ".", *, user: str | None = None) -> builtins.list[FileInfo]:
        """A folder's entries, by name."""
        found: builtins.list[FileInfo] = []
        while len(found) <= _MOST_ENTRIES:
            request: dict[str, Any] = {"path": _text(path), "user": user}
            request["after"] = found[-1].name if found else ""
            page, _ = await worker.ask(self._remote(), _Page, "list", **request)
            for entry in map(_info, page.entries):
                if entry.name in (".", "..") or entry.name <= (found[-1].name if found else ""):
                    raise worker.malformed()
                found.append(entry)
            if not (page.more and page.entries):
                return found
        raise _failure(errno.E2BIG, _text(path))

    async def mkdir(self, path: Path, *, user: str | None = None) -> None:
        """Make a folder and those above it, unless it is there."""
        await self._ask("make_directory", path, user=user, step=f"mkdir {_text(path)}")

    async def remove(self, path: Path, *, user: str | None = None) -> None:
        """Remove a file, a symlink, or a folder with all that is in it."""
        await self._ask("remove", path, user=user, step=f"remove {_text(path)}")

    async def upload(self, source: Path, target: Path) -> None:
        """Copy a file or a folder of the host's, so that the copy is at `target` in the kernel."""
        await self._upload(os.fspath(source), _text(target), f"upload {_text(target)}")

    async def _upload(self, source: str, target: str, step: str = "") -> None:
        mode = (os.stat if step else os.lstat)(source).st_mode
        if stat.S_ISLNK(mode):
            await self._ask("link", target, os.fsencode(os.readlink(source)))
        elif stat.S_ISDIR(mode):
            await self._ask("make_directory", target, step=step)
            for name in sorted(os.listdir(source)):
                await self._upload(os.path.join(source, name), posixpath.join(target, name))
        elif stat.S_ISREG(mode) or step:
            with open(source, "rb") as file:
                await self._write(target, file, None, mode & 0o777, step)
        else:
            log.warning("%r was not uploaded: it is no plain file.", source)

    async def download(self, source: Path, target: Path) -> None:
        """Copy a file or a folder of the kernel's, so that the copy is at `target` on the host.

        Nothing is written outside `target`. A link that could lead out is left out, with a warning.
        """
        entry, (folder, name) = await self.stat(source), os.path.split(os.path.realpath(target))
        os.makedirs(folder, exist_ok=True)
        fd = os.open(folder, os.O_DIRECTORY)
        try:
            await _Download(self).copy(entry, _text(source), fd, name or ".", 0)
        finally:
            os.close(fd)


def _text(path: Path) -> str:
    if "\0" in (text := os.fsdecode(path)):
        raise ValueError("embedded null byte")
    if not text or len(text) > _LONGEST_PATH:
        raise _failure(errno.ENAMETOOLONG if text else errno.ENOENT, text[:100])
    return text


class _Download:
    """It goes from descriptor to descriptor, and follows no link on the host."""

    def __init__(self, files: AsyncFiles) -> None:
        self._files, self._entries = files, 0

    async def copy(self, entry: FileInfo, source: str, folder: int, name: str, depth: int) -> None:
        self._entries += 1
        if depth > _DEEPEST or self._entries > _MOST_ENTRIES:
            raise _failure(errno.E2BIG, source)
        if stat.S_ISDIR(entry.mode):
            await self._copy_folder(source, folder, name, depth)
        elif stat.S_ISREG(entry.mode):
            await self._copy_file(entry, source, folder, name)
        elif depth and entry.link and link_stays_within(os.fsencode(entry.link), depth - 1):
            os.symlink(entry.link, staged := _staging_name(), dir_fd=folder)
            with _replacing(folder, staged, name):
                pass
        elif depth:
            log.warning(
                "%r was not downloaded: it is no plain file, or a link that leads out.", source
            )
        else:
            raise _failure(errno.EINVAL, source)

    async def _copy_folder(self, source: str, parent: int, name: str, depth: int) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        fd = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            for each in await self._files.list(source):
                await self.copy(each, posixpath.join(source, each.name), fd, each.name, depth + 1)
        finally:
            os.close(fd)

    async def _copy_file(self, entry: FileInfo, source: str, folder: int, name: str) -> None:
        flags, staged = os.O_WRONLY | os.O_CREAT | os.O_EXCL, _staging_name()
        fd = os.open(staged, flags, entry.mode & 0o777, dir_fd=folder)
        with _replacing(folder, staged, name), open(fd, "wb") as file:
            async for piece in self._files._pieces(source, None):
                file.write(piece)
                if file.tell() > entry.size:  # it grows, and may never end
                    break


def _staging_name() -> str:
    return f".space-kernels-{secrets.token_hex(8)}"


@contextlib.contextmanager
def _replacing(folder: int, staged: str, name: str) -> Any:
    try:
        yield
        os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(staged, dir_fd=folder)
        raise
