"""Requests that find, make, read and change files.

The kernel may not cache a file's name, so every open and stat begins with a LOOKUP on the host.
That is what makes the folder live, and it lets the rest of the same system call, and a short
while after it, trust what the LOOKUP brought.

A directory's name is cached, which spares a round trip for each step of a path. Its attributes
are not, and whatever is done to it or within it reaches the host by path. If the directory has
changed, ESTALE makes the kernel walk the path afresh.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterable
from weakref import WeakValueDictionary

from guest.mount import protocol as fuse
from guest.mount.locks import Locks
from guest.mount.nodes import Node, Nodes, Steps, new_root
from guest.mount.spares import Spares
from space_kernels.workspace import calls, records
from space_kernels.workspace.calls import CURSOR, FACTS, Message, failure, pack
from space_kernels.workspace.locks import SHARED_MEMORY

_DIRECTORY_NAME_SECONDS = 1
_WAY_NAME_SECONDS = 3600
_FILE_ATTRIBUTES_NS = 100_000_000
_FIRST_UMASK = 0o022

_FILE_ATTR = fuse.ATTR_OUT.pack(_FILE_ATTRIBUTES_NS)
_DIRECTORY_ATTR = fuse.ATTR_OUT.pack(0)
# Through the page cache, a write is copied once more and split at each partly filled page.
_TO_WRITE = fuse.FOPEN_DIRECT_IO
_RIGHTS = (os.R_OK, os.W_OK, os.R_OK | os.W_OK, os.R_OK | os.W_OK)  # by O_ACCMODE
_CHANGES = (
    (fuse.FATTR_MODE, calls.SET_MODE),
    (fuse.FATTR_SIZE, calls.RESIZE),
    (fuse.FATTR_ATIME, calls.SET_ATIME),
    (fuse.FATTR_MTIME, calls.SET_MTIME),
    (fuse.FATTR_ATIME_NOW | fuse.FATTR_MTIME_NOW, calls.NOW),
)


class Files:
    """The busiest requests look for an orphan in line: `Spares.ask` costs a generator."""

    def __init__(self, nodes: Nodes, spares: Spares, locks: Locks) -> None:
        self._nodes, self._spares, self._locks = nodes, spares, locks
        self._listings: dict[int, bytes] = {}
        self.directories = WeakValueDictionary[int, Node]()  # those that were opened, by inode
        self._handles = itertools.count(1)
        self._last_found = new_root(-1)
        # The shared folders and the directories above them. Entering one needs no round trip.
        self.ways: set[bytes] = set()
        self._outside: set[bytes] = set()  # those that are in no shared folder

    def show(self, folders: Iterable[bytes]) -> None:
        roots = tuple(folder + b"/" for folder in folders)
        self.ways = set()
        for path in roots:
            while path := path.rpartition(b"/")[0]:
                self.ways.add(path)
        self._outside = {path for path in self.ways if not (path + b"/").startswith(roots)}

    def lookup(self, parent: Node, body: bytes) -> Steps[Message]:
        name = body[:-1]
        path = parent.path + b"/" + name
        if path in self.ways:
            node = self._nodes.remember(parent, name, stat.S_IFDIR, 0)
            attr = records.empty_directory(path)[0]
            return [fuse.ENTRY_OUT.pack(node.number, _WAY_NAME_SECONDS, 0), attr]
        try:
            reply = yield pack(calls.LOOKUP, path)
        except FileNotFoundError:
            if (known := parent.children.get(name)) and known.opens:
                self._nodes.detach(known)  # so that its next use reaches the host, which says why
            self._nodes.drop(parent, name)
            raise
        return self._enter(parent, name, reply)

    def getattr(self, node: Node, body: bytes) -> Steps[Message]:
        if node.path in self._outside:
            return [_DIRECTORY_ATTR, records.empty_directory(node.path)[0]]
        call = pack(calls.STAT, node.path, mode=node.inode & calls.INODE_BITS if node.opens else 0)
        return _attributes(node, self._spares.call(call) if node.orphan else (yield call))

    def setattr(self, node: Node, body: bytes) -> Steps[Message]:
        valid, size, atime, mtime, atime_ns, mtime_ns, mode = fuse.SETATTR_IN.unpack_from(body)
        flags = sum(flag for bits, flag in _CHANGES if valid & bits == bits)
        if any(fuse.OWNER_IN.unpack_from(body)):
            yield pack(calls.TELL, b"", b"owner")
        if not flags:  # A chown, which succeeds and changes nothing, for the sake of tar.
            return (yield from self.getattr(node, body))
        times = calls.TIMES.pack(atime, atime_ns, mtime, mtime_ns)
        call = pack(calls.CHANGE, node.path, times, flags, mode, size=size)
        reply = yield from self._spares.ask(node, call)
        self._locks.saw(node, reply[1])
        return _attributes(node, reply)

    def access(self, node: Node, body: bytes) -> Steps[Message]:
        (mode,) = fuse.U32.unpack_from(body)
        if mode != os.X_OK or node.path not in self.ways:
            yield from self._spares.ask(node, pack(calls.ACCESS, node.path, mode=mode))
        return []

    def readlink(self, node: Node, body: bytes) -> Steps[Message]:
        return (yield pack(calls.READLINK, node.path))[1:]

    def statfs(self, node: Node, body: bytes) -> Steps[Message]:
        if not node.path:  # a mount that is not in use, which `df` still finds
            return [records.NO_SPACE]
        return (yield from self._spares.ask(node, pack(calls.STATFS, node.path)))[1:]

    def fsync(self, node: Node, body: bytes) -> Steps[Message]:
        yield from self._spares.ask(node, pack(calls.SYNC, node.path))
        return []

    def create(self, parent: Node, body: bytes) -> Steps[Message]:
        open_flags, mode, umask = fuse.CREATE_IN.unpack_from(body)
        name = body[fuse.CREATE_IN.size : -1]
        flags = _masking(umask) | (calls.EXCLUSIVE if open_flags & os.O_EXCL else 0)
        if open_flags & os.O_TRUNC:
            flags |= calls.RESIZE
        entry = yield from self._make(parent, name, mode, flags)
        return [*entry, self._opened(parent.children[name], open_flags & os.O_WRONLY and _TO_WRITE)]

    def mkdir(self, parent: Node, body: bytes) -> Steps[Message]:
        mode, umask = fuse.MKDIR_IN.unpack_from(body)
        name = body[fuse.MKDIR_IN.size : -1]
        return self._make(parent, name, stat.S_IFDIR | mode, calls.EXCLUSIVE | _masking(umask))

    def mknod(self, parent: Node, body: bytes) -> Steps[Message]:
        mode, umask = fuse.MKNOD_IN.unpack_from(body)
        name = body[fuse.MKNOD_IN.size : -1]
        return self._make(parent, name, mode, calls.EXCLUSIVE | _masking(umask))

    def symlink(self, parent: Node, body: bytes) -> Steps[Message]:
        name, target, _ = body.split(b"\0")
        return self._make(parent, name, stat.S_IFLNK, calls.EXCLUSIVE, target)

    def link(self, parent: Node, body: bytes) -> Steps[Message]:
        old, name = self._nodes.by_number[fuse.U64.unpack_from(body)[0]], body[8:-1]
        if old.gone or old.orphan:
            raise failure(errno.ENOENT)
        reply = yield pack(calls.LINK, old.path, parent.path + b"/" + name)
        return self._enter(parent, name, reply)

    def open(self, node: Node, body: bytes) -> Steps[Message]:
        (flags,) = fuse.U32.unpack_from(body)
        if flags & (os.O_ACCMODE | os.O_TRUNC) or not node.readable:
            resize = calls.RESIZE if flags & os.O_TRUNC else 0
            call = pack(calls.OPEN, node.path, b"", resize, _RIGHTS[flags & 3])
            reply = yield from self._spares.ask(node, call)
            node.content, node.version = None, 0
            if resize:
                self._locks.saw(node, reply[1])
        if flags & os.O_WRONLY:
            return [self._opened(node, _TO_WRITE)]
        unchanged = node.version and node.version == node.cached_version
        node.cached_version = node.version
        return [self._opened(node, fuse.FOPEN_KEEP_CACHE if unchanged else 0)]

    def read(self, node: Node, body: bytes) -> Steps[Message]:
        _, offset, size = fuse.READ_IN.unpack_from(body)
        content, node.content = node.content, None
        if content is not None:
            return [content[offset : offset + size]]
        call = pack(calls.READ, node.path, b"", 0, node.inode & calls.INODE_BITS, offset, size)
        return (self._spares.call(call) if node.orphan else (yield call))[1:]

    def write(self, node: Node, body: bytes) -> Steps[Message]:
        offset, write_flags, open_flags = fuse.WRITE_IN.unpack_from(body)
        data = body[fuse.WRITE_IN.size :]
        append = open_flags & os.O_APPEND and not write_flags & fuse.WRITE_CACHE
        flags = calls.APPEND if append else 0
        if node.inode in self._locks.stamps:
            flags |= calls.DESCRIBE
        call = pack(calls.WRITE, node.path, data, flags, node.inode & calls.INODE_BITS, offset)
        reply = self._spares.call(call) if node.orphan else (yield call)
        if len(reply) > 1:
            self._locks.saw(node, reply[1])
        node.content = None
        if write_flags & fuse.WRITE_CACHE and not (node.is_mapped or node.orphan):
            node.is_mapped = True  # only a mapping leaves dirty pages
            if not node.path.endswith(SHARED_MEMORY):
                with contextlib.suppress(OSError):
                    yield pack(calls.TELL, node.path, b"mapped")
        return [fuse.WRITE_OUT.pack(len(data))]

    def release(self, node: Node, body: bytes) -> Steps[Message]:
        node.opens -= 1
        if not node.opens:
            self._nodes.open.remove(node)
            node.content, node.is_mapped = None, False
            node.gone = node.gone or node.parent is None
            if node.orphan:
                self._spares.discard(node.path)
        yield from self._locks.release(fuse.U64.unpack_from(body)[0])
        return []

    def opendir(self, node: Node, body: bytes) -> Steps[Message]:
        yield from self.getattr(node, body)
        if not node.readable:
            raise failure(errno.EACCES)
        self.directories[node.inode] = node
        return [fuse.OPEN_OUT.pack(next(self._handles), 0)]

    def readdir(self, node: Node, body: bytes) -> Steps[Message]:
        handle, offset, size = fuse.READ_IN.unpack_from(body)
        if not offset or handle not in self._listings:
            self._listings[handle] = yield from _listing(node.path)
        # The kernel skips a record that is cut short, and asks for it again.
        return [self._listings[handle][offset : offset + size]]

    def releasedir(self, body: bytes) -> Message:
        (handle,) = fuse.U64.unpack_from(body)
        self._listings.pop(handle, None)
        return []

    def _opened(self, node: Node, flags: int) -> bytes:
        node.opens += 1
        self._nodes.open.add(node)
        return fuse.OPEN_OUT.pack(next(self._handles), flags)

    def _make(
        self, parent: Node, name: bytes, mode: int, flags: int, target: bytes = b""
    ) -> Steps[Message]:
        reply = yield pack(calls.MAKE, parent.path + b"/" + name, target, flags, mode)
        return self._enter(parent, name, reply)

    def _enter(self, parent: Node, name: bytes, reply: Message) -> Message:
        kind, readable, version = FACTS.unpack(reply[2])
        node = self._nodes.remember(parent, name, kind, fuse.U64.unpack_from(reply[1])[0])
        node.readable, node.version = readable, version
        if kind == stat.S_IFDIR:
            return [fuse.ENTRY_OUT.pack(node.number, _DIRECTORY_NAME_SECONDS, 0), reply[1]]
        # Most lookups are not followed by an open, so only the latest keeps its content.
        if not self._last_found.opens:
            self._last_found.content = None
        self._last_found = node
        node.content = reply[3] if len(reply) > 3 else None
        return [fuse.ENTRY_OUT.pack(node.number, 0, _FILE_ATTRIBUTES_NS), reply[1]]


def _masking(umask: int) -> int:
    """A local kernel inherits its user's umask, and is rid of it once it sets its own."""
    return 0 if umask == _FIRST_UMASK else calls.SET_MODE


def _attributes(node: Node, reply: Message) -> Message:
    kind, node.readable, node.version = FACTS.unpack(reply[2])
    node.content = None
    if kind != node.kind:
        raise failure(errno.ESTALE)
    return [_DIRECTORY_ATTR if kind == stat.S_IFDIR else _FILE_ATTR, reply[1]]


def _listing(path: bytes) -> Steps[bytes]:
    found, cursor = bytearray(), CURSOR.pack(0)
    while cursor:
        mode, (offset,) = sum(cursor[CURSOR.size :]), CURSOR.unpack_from(cursor)
        _, page, cursor = yield pack(calls.LIST, path, mode=mode, offset=offset, size=len(found))
        found += page
    return bytes(found)
