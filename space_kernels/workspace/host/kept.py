"""Finds, exports and deletes what kernels keep for a folder. `names` has the format.

A kernel chose every name and may be changing them still, so each is opened from its directory's
descriptor, and no link is followed.
"""

import contextlib
import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import BinaryIO, NamedTuple

from space_kernels.workspace.calls import MAX_PATH
from space_kernels.workspace.host import names

_DEEPEST = 200  # each level holds a descriptor and some stack
_KEPT = os.fsdecode(names.KEPT)
_IGNORE = ".gitignore"
# So that unpacking it in the project cannot put a kernel's git hooks in place.
_TOP_OF_ARCHIVE = PurePath("kept")
_KINDS = {stat.S_IFDIR: "folder", stat.S_IFLNK: "link", stat.S_IFIFO: "pipe"}
_KINDS |= {stat.S_IFSOCK: "socket", stat.S_IFREG: "file"}
_TAR_TYPES = {"folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE, "pipe": tarfile.FIFOTYPE}

OnSkipped = Callable[[PurePath, str], None]


class Entry(NamedTuple):
    path: PurePath  # as kernels see it
    parent: int  # open until the walk moves on
    name: str
    status: os.stat_result
    kind: str
    target: str | None = None


class Summary(NamedTuple):
    path: str
    kind: str
    size: int
    target: str | None


@contextlib.contextmanager
def _directory(name: str, parent: int | None, flags: int = os.O_NOFOLLOW) -> Iterator[int]:
    fd = os.open(name, os.O_DIRECTORY | flags, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


def _file(name: str, parent: int) -> BinaryIO:
    return open(os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb")


def _entry(path: PurePath, parent: int, name: str, *, is_special: bool = False) -> Entry:
    status = os.lstat(name, dir_fd=parent)
    kind, target = stat.S_IFMT(status.st_mode), None
    if kind == stat.S_IFLNK:
        target = os.readlink(name, dir_fd=parent)
    elif kind == stat.S_IFREG and is_special:
        with _file(name, parent) as file:
            kind, stored = names.unpack_special(file.read(MAX_PATH))
        target = os.fsdecode(stored.partition(b"\0")[0]) if kind == stat.S_IFLNK else None
    return Entry(path, parent, name, status, _KINDS.get(kind, "device"), target)


class Kept:
    """What is kept at `path`, or anywhere beneath it. `skip` hears of all that is passed over."""

    def __init__(self, path: str, skip: OnSkipped) -> None:
        self._path, self._skip = PurePath(os.path.abspath(path)), skip

    @contextlib.contextmanager
    def _skipping(self, path: PurePath) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self._skip(path, error.strerror or str(error))

    def _kept_in(self, parent: int, path: PurePath, only: str | None = None) -> Iterator[Entry]:
        with self._skipping(path / _KEPT), _directory(_KEPT, parent) as fd:
            for name in sorted(os.listdir(fd)):
                seen = os.fsdecode(names.seen_name(stored := os.fsencode(name)) or b"")
                if seen and only in (None, seen):
                    with self._skipping(path / seen):
                        is_special = stored.startswith(names.SPECIAL)
                        yield _entry(path / seen, fd, name, is_special=is_special)

    def _inside(self, folder: Entry, *, all_kept: bool) -> Iterator[Entry]:
        """Each entry, before those within it. Or else only the outermost that are kept."""
        with self._skipping(folder.path), _directory(folder.name, folder.parent) as fd:
            if len(folder.path.parts) > _DEEPEST:
                raise OSError(errno.ELOOP, f"It is more than {_DEEPEST} folders deep")
            for kept in self._kept_in(fd, folder.path):
                yield from self._whole(kept) if all_kept else [kept]
            with os.scandir(fd) as found:
                wanted = [e.name for e in found if all_kept or e.is_dir(follow_symlinks=False)]
            for name in sorted(set(wanted) - {_KEPT}):
                with self._skipping(folder.path / name):
                    entry = _entry(folder.path / name, fd, name)
                    yield from (
                        self._whole(entry) if all_kept else self._inside(entry, all_kept=False)
                    )

    def _whole(self, entry: Entry) -> Iterator[Entry]:
        yield entry
        if entry.kind == "folder":
            yield from self._inside(entry, all_kept=True)

    def _outermost(self) -> Iterator[Entry]:
        # The path itself is the user's choice, so it may lead through links.
        with _directory(str(self._path.parent), None, os.O_PATH) as parent:
            yield from self._kept_in(parent, self._path.parent, only=self._path.name)
        if os.path.isdir(self._path):
            with _directory(str(self._path), None, os.O_PATH) as fd:
                yield from self._inside(_entry(self._path, fd, "."), all_kept=False)

    def summaries(self) -> list[Summary]:
        def size(entry: Entry) -> int:
            return sum(each.status.st_size for each in self._whole(entry) if each.kind == "file")

        return sorted(Summary(str(e.path), e.kind, size(e), e.target) for e in self._outermost())

    def export(self, output: BinaryIO) -> None:
        """Writes a tar file in which no member lies beneath a link, or has the name of another."""
        folders: set[PurePath] = set()
        taken: set[PurePath] = set()
        specials = []
        with tarfile.open(fileobj=output, mode="w") as archive:
            for entry in (each for top in self._outermost() for each in self._whole(top)):
                folders.update(entry.path.parents)
                if entry.kind in ("link", "pipe"):
                    specials.append(entry)
                elif entry.kind in ("folder", "file"):
                    taken.add(entry.path)
                    self._add(archive, entry)
                else:
                    self._skip(entry.path, f"A tar file cannot hold a {entry.kind}")
            for entry in specials:
                if entry.path in folders or entry.path in taken:
                    self._skip(entry.path, f"Another entry has the name of this {entry.kind}")
                else:
                    taken.add(entry.path)
                    self._add(archive, entry)

    def _add(self, archive: tarfile.TarFile, entry: Entry) -> None:
        member = tarfile.TarInfo(str(_TOP_OF_ARCHIVE / entry.path.relative_to(self._path.parent)))
        member.mode, member.mtime = entry.status.st_mode & 0o755, int(entry.status.st_mtime)
        member.type, member.linkname = _TAR_TYPES.get(entry.kind, member.type), entry.target or ""
        content = None
        if entry.kind == "file":
            try:
                content = _file(entry.name, entry.parent)
            except OSError as error:
                return self._skip(entry.path, error.strerror or str(error))
            member.size = os.fstat(content.fileno()).st_size
        with content or contextlib.nullcontext():
            return archive.addfile(member, content)

    def delete(self) -> None:
        for top in self._outermost():
            with self._skipping(top.path):
                if top.kind == "folder":
                    self._delete_folder(top)
                else:
                    os.unlink(top.name, dir_fd=top.parent)
                _tidy(top.parent)

    def _delete_folder(self, top: Entry) -> None:
        for folder in (each for each in self._whole(top) if each.kind == "folder"):
            if folder.status.st_mode & 0o700 != 0o700:  # as in Go's module cache
                with _directory(folder.name, folder.parent, os.O_PATH | os.O_NOFOLLOW) as fd:
                    os.chmod(f"/proc/self/fd/{fd}", 0o700)
        try:
            shutil.rmtree(top.name, dir_fd=top.parent)
        except RecursionError:
            self._skip(top.path, f"It is too deep. Use `rm -r` on the {_KEPT} beside it")


def _tidy(kept: int) -> None:
    """Removes a `.space-kernels` directory that keeps nothing."""
    if os.listdir(kept) == [_IGNORE]:
        os.unlink(_IGNORE, dir_fd=kept)
        with contextlib.suppress(OSError), _directory("..", kept, os.O_PATH) as parent:
            os.rmdir(_KEPT, dir_fd=parent)
