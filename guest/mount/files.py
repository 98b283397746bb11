"""Requests that find, make, read and change files.

The kernel may not cache a file's name, so every open and stat begins with a LOOKUP on the host.
That is what makes the folder live, and it lets the rest of the same system call, and a short
while after it, trust what the LOOKUP brought.

A directory's name is cached, which spares a round trip for each step of a path. Its attributes
are not, and whatever is done to it or within it reaches the host by path. If the directory has
changed, ESTALE makes the kernel walk the path afresh.
"""

import errno
import itertools
import os
import stat

from guest.mount import protocol as fuse
from guest.mount.nodes import Node, Nodes, Steps
from guest.mount.private import PrivateFolder, branch, slot
from guest.mount.sides import Sides
from space_kernels.workspace import calls
from space_kernels.workspace.calls import FACTS, Message, failure, pack

_DIRECTORY_NAME_SECONDS = 1
_FILE_ATTRIBUTES_NS = 100_000_000

_FILE_ATTR = fuse.ATTR_OUT.pack(_FILE_ATTRIBUTES_NS)
_DIRECTORY_ATTR = fuse.ATTR_OUT.pack(0)
_OPENED = fuse.OPEN_OUT.pack(0, 0)
_OPENED_UNCHANGED = fuse.OPEN_OUT.pack(0, fuse.FOPEN_KEEP_CACHE)
# Through the page cache, a write is copied once more and split at each partly filled page.
_OPENED_TO_WRITE = fuse.OPEN_OUT.pack(0, fuse.FOPEN_DIRECT_IO)
_RIGHTS = (os.R_OK, os.W_OK, os.R_OK | os.W_OK, os.R_OK | os.W_OK)  # by O_ACCMODE
_CHANGES = (
    (fuse.FATTR_MODE, calls.SET_MODE),
    (fuse.FATTR_SIZE, calls.RESIZE),
    (fuse.FATTR_ATIME, calls.SET_ATIME),
    (fuse.FATTR_MTIME, calls.SET_MTIME),
    (fuse.FATTR_ATIME_NOW | fuse.FATTR_MTIME_NOW, calls.NOW),
)


class Files:
    """The busiest requests choose their side in line: `Sides.ask` costs a generator."""

    def __init__(self, nodes: Nodes, private: PrivateFolder, sides: Sides) -> None:
        self._nodes = nodes
        self._private = private
        self._sides = sides
        self._listings: dict[int, bytes] = {}
        self._handles = itertools.count(1)
        self._last_found = nodes.by_number[fuse.ROOT]

    def lookup(self, parent: Node, body: bytes) -> Steps[Message]:
        name = body[:-1]
        private, path = self._nodes.locate(parent, name)
        call = pack(calls.LOOKUP, path)
        try:
            reply = self._private.call(call) if private else (yield call)
        except FileNotFoundError:
            self._nodes.drop(parent, name)
            raise
        return self._enter(parent, name, private, path, reply)

    def getattr(self, node: Node, body: bytes) -> Steps[Message]:
        call = pack(calls.STAT, node.path)
        return _attributes(node, self._private.call(call) if node.private else (yield call))

    def setattr(self, node: Node, body: bytes) -> Steps[Message]:
        valid, size, atime, mtime, atime_ns, mtime_ns, mode = fuse.SETATTR_IN.unpack_from(body)
        flags = sum(flag for bits, flag in _CHANGES if valid & bits == bits)
        times = calls.TIMES.pack(atime, atime_ns, mtime, mtime_ns)
        # With no flags it is a chown, which succeeds and changes nothing, for the sake of tar.
        call = pack(calls.CHANGE if flags else calls.STAT, node.path, times, flags, mode, size=size)
        return _attributes(node, (yield from self._sides.ask(node.private, call)))

    def access(self, node: Node, body: bytes) -> Steps[Message]:
        (mode,) = fuse.U32.unpack_from(body)
        if node.number != fuse.ROOT or mode != os.X_OK:  # each start enters the root
            yield from self._sides.ask(node.private, pack(calls.ACCESS, node.path, mode=mode))
        return []

    def readlink(self, node: Node, body: bytes) -> Steps[Message]:
        return (yield from self._sides.ask(node.private, pack(calls.READLINK, node.path)))[1:]

    def statfs(self, node: Node, body: bytes) -> Steps[Message]:
        return (yield from self._sides.ask(node.private, pack(calls.STATFS, node.path)))[1:]

    def fsync(self, node: Node, body: bytes) -> Steps[Message]:
        yield from self._sides.ask(node.private, pack(calls.SYNC, node.path))
        return []

    def create(self, parent: Node, body: bytes) -> Steps[Message]:
        open_flags, mode = fuse.CREATE_IN.unpack_from(body)
        name = body[fuse.CREATE_IN.size : -1]
        flags = calls.EXCLUSIVE if open_flags & os.O_EXCL else 0
        if open_flags & os.O_TRUNC:
            flags |= calls.RESIZE
        entry = yield from self._make(parent, name, mode, flags)
        parent.children[name].opens += 1
        return [*entry, _OPENED_TO_WRITE if open_flags & os.O_WRONLY else _OPENED]

    def mkdir(self, parent: Node, body: bytes) -> Steps[Message]:
        name, mode = body[8:-1], stat.S_IFDIR | fuse.U32.unpack_from(body)[0]
        entry = yield from self._make(parent, name, mode, calls.EXCLUSIVE)
        node = parent.children[name]
        if not node.private:
            # The host removed an earlier directory of this name, but not its private entries.
            self._private.discard(branch(node.path))
        return entry

    def mknod(self, parent: Node, body: bytes) -> Steps[Message]:
        return self._make(parent, body[16:-1], fuse.U32.unpack_from(body)[0], calls.EXCLUSIVE)

    def symlink(self, parent: Node, body: bytes) -> Steps[Message]:
        name, target, _ = body.split(b"\0")
        return self._make(parent, name, stat.S_IFLNK, calls.EXCLUSIVE, target)

    def open(self, node: Node, body: bytes) -> Steps[Message]:
        (flags,) = fuse.U32.unpack_from(body)
        if flags & (os.O_ACCMODE | os.O_TRUNC) or not node.readable:
            resize = calls.RESIZE if flags & os.O_TRUNC else 0
            call = pack(calls.OPEN, node.path, b"", resize, _RIGHTS[flags & 3])
            yield from self._sides.ask(node.private, call)
            node.content, node.version = None, 0
        node.opens += 1
        if flags & os.O_WRONLY:
            return [_OPENED_TO_WRITE]
        unchanged = node.version and node.version == node.cached_version
        node.cached_version = node.version
        return [_OPENED_UNCHANGED if unchanged else _OPENED]

    def read(self, node: Node, body: bytes) -> Steps[Message]:
        _, offset, size = fuse.READ_IN.unpack_from(body)
        content, node.content = node.content, None
        if content is not None:
            return [content[offset : offset + size]]
        call = pack(calls.READ, node.path, b"", 0, 0, offset, size)
        return (self._private.call(call) if node.private else (yield call))[1:]

    def write(self, node: Node, body: bytes) -> Steps[Message]:
        offset, write_flags, open_flags = fuse.WRITE_IN.unpack_from(body)
        data = body[fuse.WRITE_IN.size :]
        append = open_flags & os.O_APPEND and not write_flags & fuse.WRITE_CACHE
        call = pack(calls.WRITE, node.path, data, calls.APPEND if append else 0, 0, offset)
        if node.private:
            self._private.call(call)
        else:
            yield call
        node.content = None
        return [fuse.WRITE_OUT.pack(len(data))]

    def release(self, node: Node, body: bytes) -> Message:
        node.opens -= 1
        if not node.opens:
            node.content = None
            if node.orphan:
                node.gone = True
                self._private.discard(node.path)
        return []

    def opendir(self, node: Node, body: bytes) -> Steps[Message]:
        yield from self.getattr(node, body)
        if not node.readable:
            raise failure(errno.EACCES)
        return [fuse.OPEN_OUT.pack(next(self._handles), 0)]

    def readdir(self, node: Node, body: bytes) -> Steps[Message]:
        handle, offset, size = fuse.READ_IN.unpack_from(body)
        if not offset or handle not in self._listings:
            self._listings[handle] = yield from self._sides.listing(node.private, node.path)
        # The kernel skips a record that is cut short, and asks for it again.
        return [self._listings[handle][offset : offset + size]]

    def releasedir(self, node: Node, body: bytes) -> Message:
        self._listings.pop(fuse.U64.unpack_from(body)[0], None)
        return []

    def _make(
        self, parent: Node, name: bytes, mode: int, flags: int, target: bytes = b""
    ) -> Steps[Message]:
        path = parent.path + b"/" + name
        if not parent.private:
            try:
                reply = yield pack(calls.MAKE, path, target, flags, mode)
            except OSError as error:
                if error.errno != calls.KEEP:
                    raise
                path = slot(path)
                self._private.make_room(path)
            else:
                return self._enter(parent, name, False, path, reply)
        reply = self._private.call(pack(calls.MAKE, path, target, flags, mode))
        return self._enter(parent, name, True, path, reply)

    def _enter(
        self, parent: Node, name: bytes, private: bool, path: bytes, reply: Message
    ) -> Message:
        kind, readable, version = FACTS.unpack(reply[2])
        node = self._nodes.remember(parent, name, kind, private, path)
        node.readable, node.version = readable, version
        if kind == stat.S_IFDIR:
            return [fuse.ENTRY_OUT.pack(node.number, _DIRECTORY_NAME_SECONDS, 0), reply[1]]
        # Most lookups are not followed by an open, so only the latest keeps its content.
        if not self._last_found.opens:
            self._last_found.content = None
        self._last_found = node
        node.content = reply[3] if len(reply) > 3 else None
        return [fuse.ENTRY_OUT.pack(node.number, 0, _FILE_ATTRIBUTES_NS), reply[1]]


def _attributes(node: Node, reply: Message) -> Message:
    kind, node.readable, node.version = FACTS.unpack(reply[2])
    node.content = None
    if kind != node.kind:
        raise failure(errno.ESTALE)
    return [_DIRECTORY_ATTR if kind == stat.S_IFDIR else _FILE_ATTR, reply[1]]
