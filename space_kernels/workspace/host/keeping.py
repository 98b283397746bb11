"""A host folder in which a kernel can make any entry. `names` says where each is stored."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from space_kernels.workspace import calls, records
from space_kernels.workspace.beneath import Entry
from space_kernels.workspace.calls import CURSOR, MAX_PATH, Call, Message, Refusal, failure
from space_kernels.workspace.folder import Folder, mode_at
from space_kernels.workspace.host import names
from space_kernels.workspace.host.names import KEPT, KeepingRules

_IGNORE = b".gitignore"  # so that the host's git never sees what is kept
_ON_SPECIALS = (calls.LOOKUP, calls.STAT, calls.CHANGE, calls.ACCESS, calls.READLINK, calls.STATFS)
_ON_OPEN_FILES = (calls.STAT, calls.READ, calls.WRITE)
_IN_KEPT_ENTRIES = b"\1"  # after a cursor
_ATTEMPTS = 3


class KeepingFolder(Folder):
    """`tell` takes the reason for a notice, and its path."""

    _rules: KeepingRules

    def __init__(self, root: Path, rules: KeepingRules, tell: Callable[[str, bytes], None]) -> None:
        super().__init__(root, rules)
        self._tell = tell
        self._own: dict[int, Callable[[Call], Message]] = {
            calls.MAKE: self._make_any,
            calls.LINK: self._link_any,
            calls.UNLINK: self._remove_any,
            calls.RMDIR: self._remove_any,
            calls.LIST: self._list_all,
        }

    @property
    def is_deleted(self) -> bool:
        return not os.fstat(self._beneath.root).st_nlink

    def perform(self, call: Call) -> Message:
        with self._checked(call.path):
            return self._own.get(call.operation, self._on_entry)(call)

    def rename(self, call: Call, into: "KeepingFolder") -> Message:
        new = bytes(call.data)
        with self._checked(call.path), into._checked(new):
            old = self._find(call.path)
            is_special = old != self._rules.stored(call.path)
            if call.flags & calls.AGAIN and not self._exists(old):
                is_special = into._find(new) != into._rules.stored(new)
            stored, other = into._places(new, is_special)
            self._check_writable()
            if is_special and into._exists(other) and into._is_directory(other):
                raise failure(errno.EISDIR)
            if into._find(new) != into._rules.stored(new):
                into._tell("no_longer_kept", new)
            moving = call._replace(path=old, data=stored)
            try:
                into._add(new, stored, lambda: self._rename(moving, into))
            finally:
                self._tidy(old)
            if into._exists(other):
                into._remove(call._replace(operation=calls.UNLINK, path=other))
                into._tidy(other)
            self._gone(call.path, old)
            return []

    def open_to_lock(self, path: bytes) -> int:
        calls.split(path)
        return super().open_to_lock(self._rules.stored(path))

    def has_directory(self, path: bytes) -> bool:
        with contextlib.suppress(OSError), self._checked(path):
            return self._is_directory(self._rules.stored(path))
        return False

    @contextlib.contextmanager
    def _checked(self, path: bytes) -> Iterator[None]:
        calls.split(path)  # before `stored` could make a plain name of ".."
        try:
            yield
        finally:
            self._beneath.release()

    # Finding entries.

    def _exists(self, stored: bytes) -> bool:
        try:
            return bool(self._beneath.entry(stored))
        except OSError:
            return False

    def _is_directory(self, stored: bytes) -> bool:
        return stat.S_ISDIR(self._beneath.entry(stored).status.st_mode)

    def _find(self, path: bytes) -> bytes:
        """The host's own entry comes before a kept link of the same name."""
        stored, special = self._places(path, False)
        return special if not self._exists(stored) and self._exists(special) else stored

    def _places(self, path: bytes, is_special: bool) -> tuple[bytes, bytes]:
        """Where such an entry goes, and where one of the other sort would be."""
        stored, special = self._rules.stored(path), self._rules.stored_special(path)
        return (special, stored) if is_special else (stored, special)

    def _on_entry(self, call: Call) -> Message:
        try:
            reply = super().perform(call._replace(path=self._rules.stored(call.path)))
        except FileNotFoundError:
            special = self._rules.stored_special(call.path)
            if call.operation in _ON_SPECIALS and self._exists(special):
                return self._on_special(call._replace(path=special))
            if call.operation == calls.LOOKUP:
                self._missed(call.path)
            elif call.operation in _ON_OPEN_FILES and call.mode:
                self._tell("vanished", call.path)
            raise
        if call.operation == calls.CHANGE and call.flags & calls.SET_MODE:
            self._check_mode(call, reply)
        return [names.seen_path(reply[0])] if call.operation == calls.OTHER_NAME else reply

    def _opened(self, call: Call) -> Entry:
        entry = super()._opened(call)
        if call.mode and call.mode != entry.status.st_ino & calls.INODE_BITS:
            self._tell("replaced", names.seen_path(call.path))
        return entry

    def _check_mode(self, call: Call, reply: Message) -> None:
        *_, mode, _, _ = calls.ATTR.unpack(reply[0])
        if call.mode & ~mode & (stat.S_ISUID | stat.S_ISGID):
            self._tell("setuid", call.path)

    def _on_special(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        kind, target = names.unpack_special(os.read(self._reopen(entry, os.O_RDONLY), MAX_PATH))
        if call.operation == calls.READLINK:
            return [target]
        if kind != stat.S_IFLNK and call.operation in (calls.LOOKUP, calls.MAKE):
            self._tell("own_pipe", names.seen_path(call.path))
        if call.operation in (calls.ACCESS, calls.STATFS):
            return self._operations[call.operation](call)
        if call.operation == calls.CHANGE:
            if kind == stat.S_IFLNK and call.flags & calls.SET_MODE:
                raise failure(errno.EOPNOTSUPP)
            self._change(call._replace(flags=call.flags & ~calls.RESIZE))
        rights = 0o777 if kind == stat.S_IFLNK else stat.S_IMODE(os.fstat(entry.fd).st_mode)
        return records.retyped(self.describe(entry.fd), kind | rights, len(target))

    def _hidden_at(self, path: bytes) -> str | None:
        """Why the guest is not shown what the host has at this path, if it has anything."""
        directory, _, name = path.rpartition(b"/")
        try:
            mode = mode_at(self._beneath.entry(self._rules.stored(directory)).fd, name)
        except OSError:
            return None
        if not mode or name == KEPT or names.is_cache(name):
            return None
        if self._rules.conceals(path):
            return "concealed"
        if self._rules.hides(name):
            return "hidden"
        return None if self._rules.shows_type(mode) else "host_special"

    def _missed(self, path: bytes) -> None:
        directory, _, name = path.rpartition(b"/")
        if reason := self._hidden_at(path):
            if self._rules.shows_git:  # which would take ENOENT for a deletion, and commit it
                raise Refusal(errno.EACCES, reason)
            self._tell(reason, path)
        elif name.startswith(b".") and self._exists(
            b"/".join((self._rules.stored(directory), KEPT, names.DOT + name[1:]))
        ):
            self._tell("kept_earlier", path)  # before the profile showed this name

    def _list_all(self, call: Call) -> Message:
        stored = self._rules.stored(call.path)
        kept = stored + b"/" + KEPT
        if not call.mode:
            page, cursor = self._list(call._replace(path=stored))
            if not cursor and self._keeps_any(stored):
                cursor = CURSOR.pack(0) + _IN_KEPT_ENTRIES
            return [page, cursor]
        try:
            directory = self._beneath.entry(stored).fd
            fd = self._beneath.open(self._beneath.entry(kept), os.O_DIRECTORY)
        except OSError:
            return [b"", b""]

        def shown(entry: bytes, mode: int) -> tuple[bytes, int] | None:
            if not (name := names.seen_name(entry)):
                return None
            if entry.startswith(names.DOT):
                return (name, mode) if self._rules.hides(name) else None
            is_covered = not self._rules.hides(name) and mode_at(directory, name)
            return None if is_covered else (name, 0)

        page, cursor = records.listing(fd, call.offset, call.size, self._rules.inode_mark, shown)
        return [page, cursor and cursor + _IN_KEPT_ENTRIES]

    def _keeps_any(self, stored: bytes) -> bool:
        """Raises for a directory that can be read but not searched: its listing would be short."""
        try:
            return bool(self._beneath.entry(stored + b"/" + KEPT))
        except PermissionError:
            fd = self._beneath.open(self._beneath.entry(stored), os.O_DIRECTORY)
            with os.scandir(fd) as entries:
                if any(os.fsencode(entry.name) == KEPT for entry in entries):
                    raise
        except OSError:
            pass
        return False

    # Adding and removing them.

    def _make_any(self, call: Call) -> Message:
        is_special = names.is_special(call.mode)
        stored, other = self._places(call.path, is_special)
        if self._exists(other) and (is_special or not self._exists(stored)):
            raise failure(errno.EEXIST)
        make = self._make_special if is_special else self._make
        reply = self._add(call.path, stored, lambda: make(call._replace(path=stored)))
        self._check_mode(call, reply)
        return reply

    def _make_special(self, call: Call) -> Message:
        content = names.pack_special(call.mode, bytes(call.data))
        if len(content) > MAX_PATH:
            raise failure(errno.ENAMETOOLONG)
        mode = stat.S_IFREG | (0o644 if stat.S_ISLNK(call.mode) else call.mode & 0o777)
        flags = call.flags & (calls.AGAIN | calls.SET_MODE) | calls.EXCLUSIVE
        self._make(call._replace(flags=flags, mode=mode))
        try:
            self._write(Call(calls.WRITE, 0, 0, 0, 0, call.path, content))
        except OSError:
            self._remove(call._replace(operation=calls.UNLINK))
            raise
        return self._on_special(call)

    def _link_any(self, call: Call) -> Message:
        old, new = self._find(call.path), bytes(call.data)
        calls.split(new)
        is_special = old != self._rules.stored(call.path)
        stored, other = self._places(new, is_special)
        if self._exists(other):
            raise failure(errno.EEXIST)
        reply = self._add(new, stored, lambda: self._link(call._replace(path=old, data=stored)))
        return self._on_special(call._replace(path=stored)) if is_special else reply

    def _remove_any(self, call: Call) -> Message:
        stored = self._find(call.path)
        try:
            self._remove(call._replace(path=stored))
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            self._tidy(b"/".join((stored, KEPT, b"")))  # which a server that was killed can leave
            self._check_nothing_hidden(stored)
            self._remove(call._replace(path=stored))
        self._tidy(stored)
        self._gone(call.path, stored)
        return []

    def _check_nothing_hidden(self, stored: bytes) -> None:
        fd = self._beneath.open(self._beneath.entry(stored), os.O_DIRECTORY)
        with os.scandir(fd) as entries:
            paths = [stored + b"/" + os.fsencode(e.name) for e in itertools.islice(entries, 100)]
        if paths and not any(map(self._rules.reaches, paths)):
            raise Refusal(errno.ENOTEMPTY, "holds_hidden")

    def _add(self, path: bytes, stored: bytes, work: Callable[[], Message]) -> Message:
        """Runs `work`, which makes the entry `stored`."""
        if not names.is_kept_entry(stored):
            return work()
        self._place(self._rules.stored(path.rpartition(b"/")[0]) + b"/" + KEPT, stat.S_IFDIR)
        if self._rules.conceals(path):
            raise Refusal(errno.EACCES, "concealed")
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._make_room(stored)
                reply = work()
                break
            except OSError as error:
                self._tidy(stored)
                # Another kernel's server may have just removed the directory, as it was empty.
                if error.errno != errno.ENOENT or not attempts_left:
                    raise
        self._touch_directory_of(path)
        directory, _, name = path.rpartition(b"/")
        if not (names.is_cache(name) or self._rules.is_aside(self._rules.stored(directory))):
            self._tell("shadows" if self._hidden_at(path) else "kept", path)
        return reply

    def _gone(self, path: bytes, stored: bytes) -> None:
        if names.is_kept_entry(stored):
            self._touch_directory_of(path)
            self._tell("no_longer_kept", path)

    def _touch_directory_of(self, path: bytes) -> None:
        """Python's imports and git list a directory again only once its time has changed."""
        with contextlib.suppress(OSError):
            os.utime(self._beneath.entry(self._rules.stored(path.rpartition(b"/")[0])).alias)

    def _make_room(self, stored: bytes) -> None:
        kept = stored.rpartition(b"/")[0]
        if not self._exists(ignore := kept + b"/" + _IGNORE):
            parent, name = self._beneath.parent(kept)
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=parent)
            self._make(Call(calls.MAKE, 0, stat.S_IFREG | 0o644, 0, 0, ignore, b""))
            self._write(Call(calls.WRITE, 0, 0, 0, 0, ignore, b"*\n"))

    def _tidy(self, stored: bytes) -> None:
        """Removes the `.space-kernels` directory that held an entry, if it holds no other."""
        if not (names.is_kept_entry(stored) and self._rules.writable):
            return
        with contextlib.suppress(OSError):
            kept = self._beneath.entry(stored.rpartition(b"/")[0])
            with os.scandir(self._beneath.open(kept, os.O_DIRECTORY)) as entries:
                if any(os.fsencode(entry.name) != _IGNORE for entry in entries):
                    return
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_IGNORE, dir_fd=kept.fd)
            try:
                os.rmdir(kept.name, dir_fd=kept.parent)
            except OSError:  # another kernel has just put something in it
                self._make_room(stored)
