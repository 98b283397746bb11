"""Keeps the kernel's changes to a folder on the guest's own disk, and reads the rest from the host.

The host shares that folder read-only, so nothing here is a guard. One request runs at a time.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from guest.mount.nodes import Steps
from guest.mount.spares import Spares
from space_kernels.workspace import calls, records
from space_kernels.workspace.calls import ATTR, CURSOR, DIRENT, Call, Message, failure, pack
from space_kernels.workspace.folder import Folder
from space_kernels.workspace.rules import Rules
from space_kernels.workspace.stamps import Stamp

T = TypeVar("T")
_NOT_ON_FILES = (calls.PING, calls.RELEASE, calls.TELL, calls.LOST)
_GIVE_ENTRIES = (calls.LOOKUP, calls.STAT, calls.OPEN, calls.CHANGE, calls.MAKE, calls.LINK)
_MISSING = (errno.ENOENT, errno.ESTALE)
_INODE, _MTIME, _MTIME_NS = 0, 4, 7  # in ATTR


class Draft:
    """Paths are the guest's. The copy of each is at the same path below `folder`."""

    def __init__(self, folder: Path, spares: Spares) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._disk, self._own, self._spares = os.fsencode(folder), Folder(folder, Rules()), spares
        self.root = b""
        self._others: tuple[bytes, ...] = ()
        # What the host had when the kernel first changed a path. One with no copy is deleted.
        self._bases: dict[bytes, Stamp | None] = {}
        self._inodes: dict[int, int] = {}  # a copy keeps its number, which SQLite checks
        self._handlers: dict[int, Callable[[Call], Steps[Message]]] = {
            calls.WRITE: self._edit,
            calls.CHANGE: self._edit,
            calls.MAKE: self._make,
            calls.LINK: self._link,
            calls.UNLINK: self._remove,
            calls.RMDIR: self._remove,
            calls.RENAME: self._rename,
            calls.LIST: self._list,
        }

    def show(self, root: bytes, shared: list[bytes]) -> None:
        self.root = root
        self._others = tuple(each + b"/" for each in shared if each.startswith(root + b"/"))
        os.makedirs(self._disk + os.path.dirname(root), exist_ok=True)

    def covers(self, path: bytes) -> bool:
        path += b"/"
        return (
            bool(self.root)
            and path.startswith(self.root + b"/")
            and not path.startswith(self._others)
        )

    def over(self, steps: Steps[T]) -> Steps[T]:
        """The same work, with its calls on this folder made on the draft."""
        try:
            call = next(steps)
            while True:
                try:
                    reply = yield from self._perform(call)
                except OSError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result

    def _perform(self, message: Message) -> Steps[Message]:
        call = calls.unpack(message)
        is_covered = self.covers(call.path) and call.operation not in _NOT_ON_FILES
        if call.operation in (calls.RENAME, calls.LINK) and self.covers(call.data) != is_covered:
            raise failure(errno.EXDEV)
        if not is_covered:
            return (yield message)
        is_emptied = call.operation == calls.OPEN and call.flags & calls.RESIZE
        handler = self._edit if is_emptied else self._handlers.get(call.operation, self._read)
        reply = yield from handler(call)
        return reply

    def _on_copy(self, call: Call) -> Message:
        reply = [calls.OK, *self._own.perform(call)]
        if call.operation in _GIVE_ENTRIES:
            inode, *rest = ATTR.unpack(reply[1])
            reply[1] = ATTR.pack(self._inodes.get(inode, inode), *rest)
        return reply

    # Reading.

    def _read(self, call: Call) -> Steps[Message]:
        if call.operation == calls.STATFS:
            return self._on_copy(call._replace(path=b""))
        if call.path not in self._bases:
            if call.operation in (calls.SYNC, calls.OTHER_NAME):
                return [calls.OK, b""]
            if call.operation in (calls.OPEN, calls.ACCESS) and call.mode & os.W_OK:
                call = call._replace(mode=call.mode & ~os.W_OK)
            try:
                return (yield pack(call.operation, call.path, call.data, *call[1:5]))
            except OSError as error:  # the host may have a file where the draft has a directory
                is_below_copy = os.path.dirname(call.path) in self._bases
                raise (
                    failure(errno.ENOENT) if error.errno in _MISSING and is_below_copy else error
                ) from None
        reply = self._on_copy(call)
        if call.operation in (calls.LOOKUP, calls.STAT) and _is_directory(Stamp.of_attr(reply[1])):
            reply[1] = _with_later_time(reply[1], (yield from _attr_on_host(call.path)))
        return reply

    def _list(self, call: Call) -> Steps[Message]:
        if call.path not in self._bases:
            return (yield pack(call.operation, call.path, call.data, *call[1:5]))
        page = bytearray()
        for name, (inode, mode) in (yield from self._entries(call.path)).items():
            page += records.record(len(page), inode, name, mode)
        return [calls.OK, bytes(page), b""]

    def _entries(self, path: bytes) -> Steps[dict[bytes, tuple[int, int]]]:
        """The inode and type of each name in a directory."""
        found, cursor = dict.fromkeys((b".", b".."), (1, stat.S_IFDIR)), CURSOR.pack(0)
        while cursor:
            mode, (offset,) = sum(cursor[CURSOR.size :]), CURSOR.unpack_from(cursor)
            try:
                _, page, cursor = yield pack(calls.LIST, path, mode=mode, offset=offset)
            except OSError as error:
                if error.errno not in _MISSING or path not in self._bases:
                    raise
                break
            found |= {n: e for n, e in _parsed(page) if path + b"/" + n not in self._bases}
        for name in os.listdir(self._disk + path) if path in self._bases else ():
            status = os.lstat(self._disk + path + b"/" + name)
            inode = status.st_ino ^ Rules.inode_mark
            found[name] = self._inodes.get(inode, inode), status.st_mode
        return found

    def stamp_of_copy(self, path: bytes) -> Stamp | None:
        try:
            return Stamp.of_attr(self._own.perform(calls.unpack(pack(calls.STAT, path)))[0])
        except OSError:
            return None

    def _stamp(self, path: bytes) -> Steps[Stamp | None]:
        if path in self._bases:
            return self.stamp_of_copy(path)
        return Stamp.of_attr(attr) if (attr := (yield from _attr_on_host(path))) else None

    def _base(self, path: bytes) -> Steps[Stamp | None]:
        return self._bases[path] if path in self._bases else (yield from self._stamp(path))

    # Changing.

    def _copy(self, path: bytes, *, is_emptied: bool = False) -> Steps[None]:
        """Of a directory, only itself."""
        if path in self._bases:
            return
        if path != self.root:
            yield from self._copy(os.path.dirname(path))
        if not (attr := (yield from _attr_on_host(path))):
            raise failure(errno.ENOENT)
        stamp, place = Stamp.of_attr(attr), self._disk + path
        if stat.S_ISREG(stamp.mode) and not is_emptied:
            self._spares.move((yield from self._spares.copy(path)), place)
        else:
            target = (yield pack(calls.READLINK, path))[1] if stat.S_ISLNK(stamp.mode) else b""
            self._on_copy(Call(calls.MAKE, calls.SET_MODE, stamp.mode, 0, 0, path, target))
            if _is_directory(stamp):
                os.chmod(place, stamp.mode)  # with any setgid bit, or it would count as changed
            else:
                os.utime(place, ns=(stamp.mtime_ns,) * 2, follow_symlinks=False)
        self._inodes[os.lstat(place).st_ino ^ Rules.inode_mark] = ATTR.unpack(attr)[_INODE]
        self._bases[path] = stamp

    def _edit(self, call: Call) -> Steps[Message]:
        is_emptied = call.operation != calls.WRITE and call.flags & calls.RESIZE and not call.size
        yield from self._copy(call.path, is_emptied=bool(is_emptied))
        return self._on_copy(call)

    def _make(self, call: Call) -> Steps[Message]:
        if found := (yield from self._stamp(call.path)):
            if call.flags & calls.EXCLUSIVE or not stat.S_ISREG(found.mode):
                raise failure(errno.EEXIST)
            opening = call._replace(operation=calls.OPEN, flags=call.flags & calls.RESIZE, mode=0)
            return (yield from (self._edit if opening.flags else self._read)(opening))
        yield from self._copy(os.path.dirname(call.path))
        self._own.perform(call)
        self._bases.setdefault(call.path, None)
        self._inodes.pop(os.lstat(self._disk + call.path).st_ino ^ Rules.inode_mark, None)
        return self._on_copy(call._replace(operation=calls.STAT))

    def _link(self, call: Call) -> Steps[Message]:
        if (yield from self._stamp(call.data)):
            raise failure(errno.EEXIST)
        yield from self._copy(call.path)
        yield from self._copy(os.path.dirname(call.data))
        reply = self._on_copy(call)
        self._bases.setdefault(call.data, None)
        return reply

    def _check_removable(self, path: bytes) -> Steps[Stamp | None]:
        if path == self.root or any(each.startswith(path + b"/") for each in self._others):
            raise failure(errno.EBUSY)
        stamp = yield from self._stamp(path)
        if _is_directory(stamp) and len((yield from self._entries(path))) > 2:
            raise failure(errno.ENOTEMPTY)
        return stamp

    def _remove(self, call: Call) -> Steps[Message]:
        if not (stamp := (yield from self._check_removable(call.path))):
            raise failure(errno.ENOENT)
        yield from self._copy(parent := os.path.dirname(call.path))
        if call.path in self._bases:
            self._on_copy(call)
        os.utime(self._disk + parent)
        if not self._bases.setdefault(call.path, stamp):
            del self._bases[call.path]
        return [calls.OK]

    def _rename(self, call: Call) -> Steps[Message]:
        old, new = call.path, call.data
        if old == self.root or any(each.startswith(old + b"/") for each in self._others):
            raise failure(errno.EBUSY)
        yield from self._check_removable(new)
        moved, bases = [old], {}
        for path in moved:  # which grows
            yield from self._copy(path)
            bases[new + path[len(old) :]] = yield from self._base(new + path[len(old) :])
            if _is_directory(self.stamp_of_copy(path)):
                names = (yield from self._entries(path)).keys() - {b".", b".."}
                moved += (path + b"/" + name for name in names)
        yield from self._copy(os.path.dirname(new))
        self._on_copy(call)
        self._bases |= bases
        for path in moved:
            if not (self._bases[path] or self.stamp_of_copy(path)):
                del self._bases[path]
        return [calls.OK]

    # For the host.

    def changes(self, after: bytes) -> Iterator[tuple[bytes, Stamp | None, Stamp | None]]:
        """In order: each path, what the host had there, and what the draft has."""
        for path in sorted(each for each in self._bases if each > after):
            base, stamp = self._bases[path], self.stamp_of_copy(path)
            if base != stamp or (stamp and not _is_directory(stamp)):
                yield path, base, stamp

    def content(self, path: bytes, offset: int, size: int) -> bytes:
        is_link = stat.S_ISLNK((self.stamp_of_copy(path) or Stamp(0)).mode)
        call = Call(calls.READLINK if is_link else calls.READ, 0, 0, offset, size, path, b"")
        return self._own.perform(call)[0]

    def applied(self, path: bytes, stamp: Stamp | None, on_host: Stamp | None) -> None:
        """The host now has what the draft had. If it still does, the host's is used from now on."""
        if path in self._bases:
            self._bases[path] = on_host
            if self.stamp_of_copy(path) == stamp and not _is_directory(stamp):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(self._disk + path)
                del self._bases[path]


def _attr_on_host(path: bytes) -> Steps[bytes | None]:
    try:
        return (yield pack(calls.STAT, path))[1]
    except OSError as error:
        if error.errno not in _MISSING:
            raise
        return None


def _is_directory(stamp: Stamp | None) -> bool:
    return bool(stamp and stat.S_ISDIR(stamp.mode))


def _with_later_time(attr: bytes, other: bytes | None) -> bytes:
    """Python's imports and git list a directory again only once its time has changed."""
    ours, theirs = [*ATTR.unpack(attr)], ATTR.unpack(other or attr)
    ours[_MTIME], ours[_MTIME_NS] = max((each[_MTIME], each[_MTIME_NS]) for each in (ours, theirs))
    return ATTR.pack(*ours)


def _parsed(page: bytes) -> Iterator[tuple[bytes, tuple[int, int]]]:
    at = 0
    while at < len(page):
        inode, _, length, kind = DIRENT.unpack_from(page, at)
        at += DIRENT.size
        yield page[at : at + length], (inode, kind << 12)
        at += length + -length % 8
