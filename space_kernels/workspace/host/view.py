"""All of the host that one guest sees: its shared folders, and the directories that lead to them.

Those directories are on no disk. They hold nothing else, and nothing can be written in them.
"""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Sequence
from typing import Protocol

from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace import calls, records
from space_kernels.workspace.calls import Call, Message, Refusal, failure
from space_kernels.workspace.host import names
from space_kernels.workspace.host.keeping import KeepingFolder
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.shares import Share, is_mountable
from space_kernels.workspace.locks import Locks

_ADDS = (calls.MAKE, calls.LINK, calls.RENAME)
_REMOVES = (calls.UNLINK, calls.RMDIR, calls.RENAME)
_DEVICE_SHIFT = 52  # inode numbers from different disks must not clash


class Server(Protocol):
    def handle(self, call: Message) -> tuple[Message, list[Notice]]: ...

    def close(self) -> None: ...


def open_server(shares: Sequence[Share], agent: int) -> Server:
    """For that version of the guest's agent."""
    return View(shares) if agent >= 2 else _OneFolder(shares[0])


class _OneFolder:
    def __init__(self, share: Share) -> None:
        self._folder = share.open()

    def handle(self, call: Message) -> tuple[Message, list[Notice]]:
        return self._folder.handle(call), []

    def close(self) -> None:
        self._folder.close()


class View:
    """`handle` blocks and is for one thread. Only locks outlive a call."""

    def __init__(self, shares: Sequence[Share]) -> None:
        """Raises if the workspace cannot be opened. A mount is opened when it is first used."""
        self._shares = {os.fsencode(share.root): share for share in shares}  # the last one wins
        self._roots = sorted(self._shares, key=len, reverse=True)
        self._leading: dict[bytes, set[bytes]] = {}
        for path in self._roots:
            while path:
                path, _, name = path.rpartition(b"/")
                self._leading.setdefault(path, set()).add(name)
        self._folders: dict[bytes, KeepingFolder] = {}
        self._devices: list[int] = []
        self._locks = Locks()
        self._notices: list[Notice] = []
        for root, share in self._shares.items():
            if share.origin == "workspace":
                self._open(root)

    def handle(self, call: Message) -> tuple[Message, list[Notice]]:
        self._notices = []
        if len(call) != 4 or len(call[0]) != calls.HEADER.size:
            return [bytes([errno.EINVAL])], []
        if call[3] and call[3] != self._locks.generation:
            return [bytes([calls.OTHER_GENERATION, call[0][1]])], []
        return calls.reply_to(call[:3], self._perform), self._notices

    def close(self) -> None:
        self._locks.close()
        while self._folders:
            self._folders.popitem()[1].close()

    def _tell(self, reason: str, path: bytes, folder: bytes = b"", detail: str = "") -> None:
        self._notices.append(Notice(reason, os.fsdecode(path), os.fsdecode(folder), detail))

    def _tell_within(self, root: bytes, reason: str, path: bytes) -> None:
        self._tell(reason, root + path, root)

    # Finding the folder.

    def _open(self, root: bytes) -> KeepingFolder:
        share, device = self._shares[root], 0
        with contextlib.suppress(OSError):
            device = os.stat(share.on_host).st_dev
        self._devices += [] if device in self._devices else [device]
        mark = self._devices.index(device) % 256 << _DEVICE_SHIFT
        tell = functools.partial(self._tell_within, root)
        self._folders[root] = share.open_keeping(mark, tell, self._shares.values())
        return self._folders[root]

    def _folder(self, root: bytes) -> KeepingFolder:
        if folder := self._folders.get(root):
            if not folder.is_deleted:
                return folder
            self._folders.pop(root).close()  # the host may have made another in its place
        try:
            return self._open(root)
        except SpaceKernelsError as error:
            self._tell("unavailable", root, detail=str(error))
            raise failure(errno.ENOENT) from None

    def _root_of(self, path: bytes) -> bytes | None:
        within = (root for root in self._roots if (path + b"/").startswith(root + b"/"))
        root = next(within, None)
        if root and root != path and path in self._leading:
            # The way to one shared folder may lead through a hidden name in another.
            return root if self._folder(root).has_directory(path[len(root) :]) else None
        return root

    # Answering.

    def _perform(self, call: Call) -> Message:
        operation = call.operation
        if operation in (calls.PING, calls.RELEASE):
            self._locks.release(bytes(call.data))
            return []
        calls.split(call.path)
        if operation == calls.LOST:
            self._tell("lock_lost", call.path)
            raise failure(errno.EIO)
        if operation == calls.TELL:
            if call.data not in calls.DIFFERENCES:
                raise failure(errno.EINVAL)
            self._tell(bytes(call.data).decode(), call.path, os.path.dirname(call.path))
            return []
        if operation in _REMOVES and call.path in self._leading:
            raise failure(errno.EBUSY)
        root = blamed = self._root_of(call.path)
        if not root:
            return self._outside(call)
        folder, inner = self._folder(root), call._replace(path=call.path[len(root) :])
        try:
            if operation not in (calls.RENAME, calls.LINK):
                return self._within(folder, root, inner)
            calls.split(new := bytes(call.data))
            if new in self._leading or (new in self._shares and operation == calls.RENAME):
                raise failure(errno.EBUSY)
            if not (new_root := self._root_of(new)):
                return self._outside(call._replace(path=new))
            blamed = new_root if self._shares[root].writable else root
            inner = inner._replace(data=new[len(new_root) :])
            if operation == calls.RENAME:
                return folder.rename(inner, self._folder(new_root))
            if new_root != root:
                raise failure(errno.EXDEV)
            return folder.perform(inner)
        except Refusal as refusal:
            if operation != calls.ACCESS and b"/__pycache__" not in call.path:
                self._tell(refusal.reason, call.path, blamed or b"")
            raise

    def _within(self, folder: KeepingFolder, root: bytes, call: Call) -> Message:
        if call.operation == calls.TEST_LOCK:
            return self._locks.test(folder, call)
        if call.operation == calls.LOCK:
            reply = self._locks.lock(folder, call)
            if call.flags & calls.RETAKE and not calls.ATTR.unpack(reply[0])[1]:
                self._tell("lock_retaken", root + call.path)  # an empty file shows no other's work
            return reply
        reply = folder.perform(call)
        if call.operation == calls.READLINK:
            directory = os.path.dirname(root + call.path)
            target = os.path.normpath(os.path.join(directory, reply[0]))
            if b"\0" not in target and not self._root_of(target) and target not in self._leading:
                self._offer(target)
        return [reply[0] and root + reply[0]] if call.operation == calls.OTHER_NAME else reply

    def _outside(self, call: Call) -> Message:
        path, operation = call.path, call.operation
        directory = os.path.dirname(path)
        if operation in _ADDS or operation == calls.CHANGE:
            folder = path if path in self._leading or os.path.isdir(path) else directory
            if b"/__pycache__" not in path and not names.is_cache(os.path.basename(path)):
                self._tell("write_outside", path, folder)
            raise failure(errno.EROFS)
        if path not in self._leading:
            if operation == calls.LOOKUP and directory in self._leading:
                self._offer(path)
            raise failure(errno.ENOENT)
        if operation == calls.LIST:
            self._tell("read_outside", path, path)
            page = b""
            for name in (b".", b"..", *sorted(self._leading[path])):
                page += records.record(len(page), 1, name, stat.S_IFDIR)
            return [page, b""]
        if operation == calls.ACCESS and call.mode & os.W_OK:
            raise failure(errno.EROFS)
        if operation in (calls.LOOKUP, calls.STAT):
            return records.empty_directory(path)
        return [records.NO_SPACE] if operation == calls.STATFS else []

    def _offer(self, path: bytes) -> None:
        """The guest has looked for this. If the host has it, the user may want to share it."""
        directory, name = os.path.split(path)
        if names.is_cache(name) or name == names.KEPT or not os.path.exists(path):
            return
        if name.startswith(b".") and not names.is_data(name):
            self._tell("hidden_outside", path)
        elif is_mountable(os.fsdecode(folder := path if os.path.isdir(path) else directory)):
            self._tell("read_outside", path, folder)
