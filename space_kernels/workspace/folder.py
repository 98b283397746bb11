"""Carries out calls on a folder. The host's folder and the guest's private one both use it."""

import contextlib
import errno
import os
import stat
import struct
import time
from collections.abc import Callable
from pathlib import Path

from space_kernels.workspace import calls, records
from space_kernels.workspace.beneath import Beneath, Entry
from space_kernels.workspace.calls import Call, Message, failure
from space_kernels.workspace.rules import Rules, is_staged, safe_mode
from space_kernels.workspace.survey import check_tree


class Folder:
    def __init__(self, root: Path, rules: Rules) -> None:
        self._rules = rules
        self._beneath = Beneath(root, rules)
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
        }

    def handle(self, call: Message) -> Message:
        """Answers one call. A bad one gets an errno."""
        try:
            request = calls.unpack(call)
            if request.operation not in self._operations:
                raise failure(errno.ENOSYS)
            try:
                return [calls.OK, *self._operations[request.operation](request)]
            finally:
                self._beneath.release()
        except OSError as error:
            code = error.errno or errno.EIO
            return [bytes([code if code <= calls.KEEP else errno.EIO])]
        except (OverflowError, ValueError, struct.error):
            return [bytes([errno.EINVAL])]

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
        return self._describe(self._beneath.entry(call.path))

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
        return []

    def _read(self, call: Call) -> Message:
        if call.size > calls.MAX_DATA:
            raise failure(errno.EINVAL)
        fd = self._beneath.reopen(self._beneath.entry(call.path), os.O_RDONLY)
        return [os.pread(fd, call.size, call.offset)]

    def _write(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        append = os.O_APPEND if call.flags & calls.APPEND else 0
        if append and call.flags & calls.AGAIN:
            fd = self._beneath.reopen(entry, os.O_RDONLY)
            if os.pread(fd, len(call.data), call.offset) == call.data:
                return []
        fd = self._open_to_write(entry, append)
        data, done = memoryview(call.data), 0
        while done < len(data):
            # Under O_APPEND, Linux ignores the offset.
            done += os.pwrite(fd, data[done:], call.offset + done)
        return []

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
        return self._describe(entry._replace(status=os.fstat(entry.fd)))

    def _sync(self, call: Call) -> Message:
        entry = self._beneath.entry(call.path)
        if stat.S_ISDIR(entry.status.st_mode):
            os.fsync(self._beneath.open(entry, os.O_DIRECTORY))
        else:
            os.fsync(self._beneath.reopen(entry, os.O_RDONLY))
        return []

    def _readlink(self, call: Call) -> Message:
        return [os.readlink(b"", dir_fd=self._beneath.entry(call.path).fd)]

    def _list(self, call: Call) -> Message:
        fd = self._beneath.open(self._beneath.entry(call.path), os.O_DIRECTORY)
        rules, omitted = self._rules, set(bytes(call.data).split(b"/"))

        def wanted(name: bytes, mode: int) -> bool:
            if name in omitted:
                return False
            return name in (b".", b"..") or (
                rules.lists(call.path + b"/" + name)
                # Some file systems leave the type out of their listings.
                and rules.shows_type(mode or _mode(fd, name))
            )

        return records.listing(fd, call.offset, call.size, rules.inode_mark, wanted)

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
            if stat.S_IFMT(_mode(parent, name)) != kind:
                raise
            if not call.flags & calls.AGAIN:
                if call.flags & calls.EXCLUSIVE or kind != stat.S_IFREG:
                    raise
                self._open(call._replace(mode=os.W_OK))
        return self._stat(call)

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

    def _rename(self, call: Call) -> Message:
        new_path = bytes(call.data)
        try:
            entry = self._movable(call.path)
        except FileNotFoundError:
            if not call.flags & calls.AGAIN:
                raise
            self._beneath.entry(new_path)
            return []
        mode = entry.status.st_mode
        if self._rules.guarded and stat.S_ISLNK(mode):
            raise failure(errno.EPERM)
        parent, name = self._place(new_path, mode)
        self._rules.check_movable(new_path)
        replaced = _mode(parent, name)
        if replaced and not self._rules.shows_type(replaced):
            raise failure(errno.EACCES)
        if self._rules.guarded and stat.S_ISDIR(mode):
            leaving = is_staged(new_path)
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
            raise failure(errno.EROFS)

    def _check_changeable(self, entry: Entry) -> None:
        self._check_writable()
        self._beneath.check_unshared(entry)

    def _open_to_write(self, entry: Entry, flags: int = 0) -> int:
        self._check_changeable(entry)
        fd = self._beneath.reopen(entry, os.O_WRONLY | flags)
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


def _mode(parent: int, name: bytes) -> int:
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
