"""Carries out calls on a folder: one of the host's, or the guest's own for unlinked files."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

from space_kernels.workspace import calls, records
from space_kernels.workspace.beneath import Beneath, Entry
from space_kernels.workspace.calls import Call, Message, Refusal, failure
from space_kernels.workspace.hard_links import HardLinks
from space_kernels.workspace.rules import Rules, safe_mode
from space_kernels.workspace.survey import check_tree


class Folder:
    def __init__(self, root: Path, rules: Rules) -> None:
        self._rules = rules
        self._beneath = Beneath(root, rules)
        self._hard_links = HardLinks(self._beneath.root, rules)
        self._operations: dict[int, Callable[[Call], Message]] = {
            calls.LOOKUP: self._lookup,
            calls.STAT: self._stat,
            calls.ACCESS: self._access,
            calls.OPEN: self._open,
            calls.READ: self._read,
            calls.WRITE: self._write,
            calls.CHANGE: self._change,
            calls.SYNC: self._sync,
            calls.READLINK: self._readlink,
            calls.LIST: self._list,
            calls.MAKE: self._make,
            calls.PROBE: self._probe,
            calls.UNLINK: self._remove,
            calls.RMDIR: self._remove,
            calls.RENAME: self._rename,
            calls.STATFS: self._statfs,
            calls.LINK: self._link,
            calls.OTHER_NAME: self._other_name,
        }

    def handle(self, call: Message) -> Message:
        return calls.reply_to(call, self.perform)

    def perform(self, call: Call) -> Message:
        """Gives the results, or raises."""
        if call.operation not in self._operations:
            raise failure(errno.ENOSYS)
        try:
            return self._operations[call.operation](call)
        finally:
            self._beneath.release()

    def open_to_lock(self, path: bytes) -> int:
        """The caller closes it. A write lock needs a descriptor that could write."""
        try:
            entry = self._beneath.entry(path)
            with contextlib.suppress(OSError):
                self._check_changeable(entry)
                return os.dup(self._beneath.open(entry, os.O_RDWR))
            return os.dup(self._reopen(entry, os.O_RDONLY))
        finally:
            self._beneath.release()

    def describe(self, fd: int) -> Message:
        return self._describe(Entry(b"", -1, b"", fd, os.fstat(fd)))

    def close(self) -> None:
        self._beneath.close()

    def _lookup(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        reply = self._describe(entry)
        size = entry.status.st_size
        if stat.S_ISREG(entry.status.st_mode) and 0 < size <= calls.MAX_INLINE:
            # The guest may only want a stat, which should not count as an access.
            quiet = os.O_NOATIME if entry.status.st_uid == os.geteuid() else 0
            with contextlib.suppress(OSError):
                reply.append(os.read(self._beneath.open(entry, os.O_RDONLY | quiet), size))
        return reply

    def _stat(self, call: Call) -> Message:
        return self._describe(self._opened(call))

    def _opened(self, call: Call) -> Entry:
        """The file that is now at the path of one that the guest may have open."""
        return self._beneath.entry(call.path)

    def _access(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        if call.mode & os.W_OK:
            self._check_changeable(entry)
        if not os.access(entry.alias, call.mode & 0o7):
            raise failure(errno.EACCES)
        return []

    def _open(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        if call.mode & os.W_OK or call.flags & calls.RESIZE:
            self._check_changeable(entry)
            fd = self._beneath.open(entry, os.O_RDWR if call.mode & os.R_OK else os.O_WRONLY)
            if call.flags & calls.RESIZE:
                _disarm(entry)
                os.ftruncate(fd, 0)
        else:
            self._beneath.open(entry, os.O_RDONLY)
        return self.describe(entry.fd)

    def _read(self, call: Call) -> Message:
        if call.size > calls.MAX_DATA:
            raise failure(errno.EINVAL)
        fd = self._reopen(self._opened(call), os.O_RDONLY)
        return [os.pread(fd, call.size, call.offset)]

    def _write(self, call: Call) -> Message:
        entry = self._opened(call)
        append = os.O_APPEND if call.flags & calls.APPEND else 0
        if append and call.flags & calls.AGAIN:
            fd = self._reopen(entry, os.O_RDONLY)
            if os.pread(fd, len(call.data), call.offset) == call.data:
                return []
        fd = self._open_to_write(entry, append)
        data, done = memoryview(call.data), 0
        while done < len(data):
            # Under O_APPEND, Linux ignores the offset.
            done += os.pwrite(fd, data[done:], call.offset + done)
        return self.describe(fd) if call.flags & calls.DESCRIBE else []

    def _change(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        self._check_changeable(entry)
        if call.flags & calls.RESIZE:
            os.ftruncate(self._open_to_write(entry), call.size)
        if call.flags & calls.SET_MODE:
            if stat.S_ISLNK(entry.status.st_mode):
                raise failure(errno.EOPNOTSUPP)
            os.chmod(entry.alias, safe_mode(call.mode, entry.status.st_mode))
        # The alias of a link stands for the link itself, not its target.
        if call.flags & calls.NOW:
            os.utime(entry.alias)
        elif call.flags & (calls.SET_ATIME | calls.SET_MTIME):
            os.utime(entry.alias, ns=_times(call, os.fstat(entry.fd)))
        return self.describe(entry.fd)

    def _sync(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        if stat.S_ISDIR(entry.status.st_mode):
            os.fsync(self._beneath.open(entry, os.O_DIRECTORY))
        else:
            os.fsync(self._reopen(entry, os.O_RDONLY))
        return []

    def _readlink(self, call: Call) -> Message:
        return [os.readlink(b"", dir_fd=self._beneath.entry(call.path).fd)]

    def _list(self, call: Call) -> Message:
        fd = self._beneath.open(self._beneath.entry(call.path), os.O_DIRECTORY)
        rules, omitted = self._rules, set(bytes(call.data).split(b"/"))

        def shown(name: bytes, mode: int) -> tuple[bytes, int] | None:
            is_shown = name in (b".", b"..") or (
                rules.lists(call.path + b"/" + name)
                # Some file systems leave the type out of their listings.
                and rules.shows_type(mode or mode_at(fd, name))
            )
            return (name, mode) if is_shown and name not in omitted else None

        return records.listing(fd, call.offset, call.size, rules.inode_mark, shown)

    def _make(self, call: Call) -> Message:
        parent, name = self._place(call.path, call.mode)
        kind, mode = stat.S_IFMT(call.mode), safe_mode(call.mode)
        try:
            if kind == stat.S_IFREG:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                self._beneath.hold(os.open(name, flags, mode, dir_fd=parent))
            elif kind == stat.S_IFDIR:
                os.mkdir(name, mode, dir_fd=parent)
            elif kind == stat.S_IFLNK:
                os.symlink(call.data, name, dir_fd=parent)
            else:
                os.mknod(name, kind | mode, dir_fd=parent)
        except FileExistsError:
            if stat.S_IFMT(mode_at(parent, name)) != kind:
                raise
            if not call.flags & calls.AGAIN:
                if call.flags & calls.EXCLUSIVE or kind != stat.S_IFREG:
                    raise
                self._open(call._replace(mode=os.W_OK))
        else:
            if call.flags & calls.SET_MODE:
                with contextlib.suppress(OSError):  # some file systems have no modes
                    self._change(call._replace(flags=calls.SET_MODE))
        return self._describe(self._beneath.entry(call.path))

    def _link(self, call: Call) -> Message:
        entry, new_path = self._beneath.entry(call.path), bytes(call.data)
        if not stat.S_ISREG(entry.status.st_mode):
            raise Refusal(errno.EPERM, "host_link")
        parent, name = self._place(new_path, entry.status.st_mode)
        try:
            os.link(entry.alias, name, dst_dir_fd=parent)  # by its alias, which nothing can swap
        except FileExistsError:
            is_done = os.path.samestat(os.lstat(name, dir_fd=parent), entry.status)
            if not (is_done and call.flags & calls.AGAIN):
                raise
        self._hard_links.add(entry, new_path)
        return self.describe(entry.fd)

    def _other_name(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        names = self._hard_links.names_of(entry) if entry.status.st_nlink > 1 else []
        return [next((name for name in names if name != call.path), b"")]

    def _probe(self, call: Call) -> Message:
        self._place(call.path, call.mode)
        return []

    def _remove(self, call: Call) -> Message:
        try:
            entry = self._movable(call.path)
        except FileNotFoundError:
            if call.flags & calls.AGAIN:
                return []
            raise
        remove = os.rmdir if call.operation == calls.RMDIR else os.unlink
        remove(entry.name, dir_fd=entry.parent)
        return []

    def _rename(self, call: Call, into: "Folder | None" = None) -> Message:
        new_path, into = bytes(call.data), into or self
        try:
            entry = self._movable(call.path)
        except FileNotFoundError:
            if not call.flags & calls.AGAIN:
                raise
            into._beneath.entry(new_path)
            return []
        mode = entry.status.st_mode
        if self._rules.guarded and stat.S_ISLNK(mode):
            raise Refusal(errno.EPERM, "host_link")
        parent, name = into._place(new_path, mode)
        into._rules.check_movable(new_path)
        replaced = mode_at(parent, name)
        if replaced and not into._rules.shows_type(replaced):
            raise failure(errno.EACCES)
        if self._rules.guarded and stat.S_ISDIR(mode):
            leaving = into._rules.is_aside(new_path) and not self._rules.is_aside(call.path)
            check_tree(entry.parent, entry.name, call.path, self._rules, leaving=leaving)
        os.rename(entry.name, name, src_dir_fd=entry.parent, dst_dir_fd=parent)
        return []

    def _statfs(self, call: Call) -> Message:
        return [records.space(os.fstatvfs(self._beneath.entry(call.path).fd))]

    def _describe(self, entry: Entry) -> Message:
        return records.entry(
            entry.status,
            readable=os.access(entry.alias, os.R_OK),
            inode_mark=self._rules.inode_mark,
            now_ns=time.time_ns(),
        )

    def _check_writable(self) -> None:
        if not self._rules.writable:
            raise Refusal(errno.EROFS, "read_only")

    def _check_changeable(self, entry: Entry) -> None:
        self._check_writable()
        self._hard_links.check_all_inside(entry)

    def _reopen(self, entry: Entry, flags: int) -> int:
        """Opens a file that the guest has open, which a mode such as 0444 must not take away."""
        try:
            return self._beneath.open(entry, flags)
        except PermissionError:
            if not self._rules.writable or entry.status.st_uid != os.geteuid():
                raise
            self._hard_links.check_all_inside(entry)
        mode = safe_mode(entry.status.st_mode)
        os.chmod(entry.alias, mode | 0o600)
        try:
            return self._beneath.open(entry, flags)
        finally:
            os.chmod(entry.alias, mode)

    def _open_to_write(self, entry: Entry, flags: int = 0) -> int:
        self._check_changeable(entry)
        fd = self._reopen(entry, os.O_WRONLY | flags)
        _disarm(entry)
        return fd

    def _place(self, path: bytes, mode: int) -> tuple[int, bytes]:
        self._check_writable()
        parent, name = self._beneath.parent(path)
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise failure(errno.EPERM)
        self._rules.check_new(path, mode)
        return parent, name

    def _movable(self, path: bytes) -> Entry:
        self._check_writable()
        entry = self._beneath.entry(path)
        if not path:
            raise failure(errno.EBUSY)
        self._rules.check_movable(path)
        return entry


def mode_at(parent: int, name: bytes) -> int:
    try:
        return os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return 0


def _disarm(entry: Entry) -> None:
    # Linux drops setuid on a write, unless the writer is root.
    if entry.status.st_mode & (stat.S_ISUID | stat.S_ISGID):
        os.chmod(entry.alias, safe_mode(entry.status.st_mode))


def _times(call: Call, current: os.stat_result) -> tuple[int, int]:
    atime, atime_ns, mtime, mtime_ns = calls.TIMES.unpack(call.data)
    return (
        atime * 10**9 + atime_ns if call.flags & calls.SET_ATIME else current.st_atime_ns,
        mtime * 10**9 + mtime_ns if call.flags & calls.SET_MTIME else current.st_mtime_ns,
    )
