"""flock and POSIX locks. The host holds each for real, so they bind the host and other kernels.

The host's locks end with its server, as at a suspend. The next server refuses every call until
the locks are taken again, which succeeds only if all are free and their files are unchanged.
Otherwise they are lost, as they always are in a fork and after a rollback. What a lost lock
guarded then fails, until its holder lets go.
"""

import contextlib
import errno
import fcntl
import itertools
import struct
from collections.abc import Callable, Iterable

from guest.mount import protocol as fuse
from guest.mount.nodes import Node, Nodes, Steps
from space_kernels.workspace import calls
from space_kernels.workspace.calls import ATTR, FACTS, Message, failure, pack
from space_kernels.workspace.ranges import END, Range, assigned

_CHANGES = frozenset(
    {calls.WRITE, calls.CHANGE, calls.MAKE, calls.LINK, calls.UNLINK, calls.RMDIR, calls.RENAME}
)
_NEEDS_LOCK = frozenset({calls.READ, calls.WRITE, calls.CHANGE, calls.LOCK})
_NAME = struct.Struct("<Q")

Wait = tuple[Node, bytes]  # a request for a lock: its file and its body


class Outdated(list[Node]):
    """In place of a reply: success, once the kernel has forgotten these files' pages."""


class _Holder:
    lost = False
    handle = 0  # through which it last locked

    def __init__(self, name: bytes, node: Node, owner: int, is_flock: bool) -> None:
        self.name, self.node, self.owner, self.is_flock = name, node, owner, is_flock
        self.ranges: list[Range] = []

    def call(self, operation: int, wanted: Range, flags: int = 0) -> Message:
        size = 0 if wanted.end == END else wanted.end - wanted.start + 1
        flags |= calls.FLOCK if self.is_flock else 0
        return pack(operation, self.node.path, self.name, flags, wanted.kind, wanted.start, size)


def _same_file(one: Node, other: Node) -> bool:
    return one.inode == other.inode and one.orphan == other.orphan


def _stamp(attr: bytes) -> tuple[int, ...]:
    inode, size, _, _, mtime, _, _, mtime_ns, *_ = ATTR.unpack(attr)
    return inode & calls.INODE_BITS, size, mtime, mtime_ns


class Locks:
    def __init__(self, nodes: Nodes, is_drafted: Callable[[bytes], bool]) -> None:
        self._nodes, self._is_drafted = nodes, is_drafted
        self._holders: list[_Holder] = []
        self._names = itertools.count(1)
        self._lost: list[_Holder] = []
        self.generation = b""  # of the server that holds the locks, if there are any
        self.stamps: dict[int, tuple[int, ...]] = {}  # of locked files by inode, as we left them

    def saw(self, node: Node, attr: bytes) -> None:
        """Takes a file's attributes after a change of our own."""
        if node.inode in self.stamps and not node.orphan:
            self.stamps[node.inode] = _stamp(attr)

    def seal(self, call: Message) -> Message:
        """The call as it is to be sent now."""
        for holder in self._lost:
            operation, flags = call[0][:2]
            changes = operation in _CHANGES or (operation == calls.OPEN and flags & calls.RESIZE)
            # An exclusive lock on one file often guards others.
            is_exclusive = any(each.kind == fcntl.F_WRLCK for each in holder.ranges)
            if (changes and is_exclusive) or (
                call[1] == holder.node.path and operation in _NEEDS_LOCK
            ):
                return [*pack(calls.LOST, holder.node.path), b""]
        return [*call, self.generation]

    # Requests.

    def test(self, node: Node, body: bytes) -> Steps[Message]:
        holder, wanted = self._parse(node, body)
        found = next(iter(self._in_the_way(holder, wanted).values()), None)
        if not (found or self._is_own(node)):
            try:
                reply = yield holder.call(calls.TEST_LOCK, wanted)
                found = Range.sized(*calls.RANGE.unpack(reply[1]))
            except BlockingIOError:
                found = Range(0, END, fcntl.F_WRLCK)
        return [fuse.FILE_LOCK.pack(*(found or wanted._replace(kind=fcntl.F_UNLCK)))]

    def set(self, node: Node, body: bytes) -> Steps[Message | Outdated]:
        """It never waits: the session asks again for a request that would."""
        holder, wanted = self._parse(node, body)
        if wanted.kind == fcntl.F_UNLCK:
            return (yield from self._unlock(holder, wanted))
        if holder.is_flock and holder.ranges not in ([], [wanted]):
            yield from self._drop([holder])  # as Linux does, before it converts one
        if node.gone:
            raise failure(errno.ESTALE)
        if self._in_the_way(holder, wanted):
            raise failure(errno.EAGAIN)
        outdated = Outdated()
        if not self._is_own(node):
            _, attr, facts, self.generation, changed = yield holder.call(calls.LOCK, wanted)
            self.stamps[node.inode] = _stamp(attr)
            if changed[0]:
                outdated = self._outdate(node, FACTS.unpack(facts)[2])
        holder.ranges = assigned(holder.ranges, wanted)
        if holder not in self._holders:
            self._holders.append(holder)
        return outdated or []

    def flush(self, node: Node, body: bytes) -> Steps[Message]:
        """Closing any descriptor of a file ends a process's POSIX locks on it."""
        if self._holders:
            (owner,) = fuse.FLUSH_IN.unpack_from(body)
            own = (each for each in self._holders if each.owner == owner and not each.is_flock)
            yield from self._drop([each for each in own if _same_file(each.node, node)])
        return []

    def release(self, handle: int) -> Steps[None]:
        if self._holders:
            yield from self._drop([each for each in self._holders if each.handle == handle])

    def would_deadlock(self, request: Wait, waiting: Iterable[Wait]) -> bool:
        """Whether its owner would wait for itself. Like Linux, it follows POSIX locks only."""
        holder, wanted = self._parse(*request)
        if holder.is_flock:
            return False
        awaited: dict[int, set[int]] = {}
        for other, its_range in itertools.starmap(self._parse, waiting):
            if not other.is_flock:
                awaited.setdefault(other.owner, set()).update(self._in_the_way(other, its_range))
        ahead = set(self._in_the_way(holder, wanted))
        while ahead and holder.owner not in ahead:
            ahead |= awaited.pop(ahead.pop(), set())
        return bool(ahead)

    def may_deadlock_outside(self, request: Wait) -> bool:
        """Whether it waits for the host or another kernel, which could be waiting for us."""
        return bool(self.generation) and not self._in_the_way(*self._parse(*request))

    def _parse(self, node: Node, body: bytes) -> tuple[_Holder, Range]:
        handle, owner, start, end, kind, flags = fuse.LOCK_IN.unpack_from(body)
        is_flock = bool(flags & fuse.LOCK_FLOCK)
        for holder in self._holders:
            if (holder.owner, holder.is_flock) == (owner, is_flock) and _same_file(
                holder.node, node
            ):
                break
        else:
            holder = _Holder(_NAME.pack(next(self._names)), node, owner, is_flock)
        holder.handle = handle
        return holder, Range(start, end, kind)

    def _in_the_way(self, holder: _Holder, wanted: Range) -> dict[int, Range]:
        """By their owners in this kernel."""
        return {
            other.owner: held
            for other in self._holders
            if other is not holder and other.is_flock == holder.is_flock
            if _same_file(other.node, holder.node)
            for held in other.ranges
            if held.excludes(wanted)
        }

    def _outdate(self, node: Node, version: int) -> Outdated:
        """The last holder may have changed the file."""
        outdated = Outdated()
        for each in self._nodes.open:
            if _same_file(each, node) and not (version and version == each.cached_version):
                each.content, each.cached_version = None, version
                outdated.append(each)
        return outdated

    def _unlock(self, holder: _Holder, wanted: Range) -> Steps[Message]:
        if holder in self._holders:
            holder.ranges = assigned(holder.ranges, wanted)
            if not holder.ranges:
                yield from self._drop([holder])
            elif not (holder.lost or self._is_own(holder.node)):
                with contextlib.suppress(OSError):
                    yield holder.call(calls.LOCK, wanted)
        return []

    def _drop(self, holders: list[_Holder]) -> Steps[None]:
        for holder in holders:
            self._holders.remove(holder)
            holder.ranges, holder.lost = [], False
        self._lost = [each for each in self._lost if each.lost]
        locked = {each.node.inode for each in self._holders if not each.lost}
        self.stamps = {inode: stamp for inode, stamp in self.stamps.items() if inode in locked}
        self.generation = self.generation if self.stamps else b""
        for holder in holders:
            yield from _release(holder)

    # Keeping them.

    def ping(self, node: Node, body: bytes) -> Steps[Message]:
        """A new server learns of the locks only when a call reaches it."""
        return (yield pack(calls.PING, b""))

    def retake(self, node: Node, body: bytes) -> Steps[Message]:
        self.generation = b""
        try:
            for holder in self._on_host():
                for held in holder.ranges:
                    _, attr, _, self.generation, _ = yield holder.call(
                        calls.LOCK, held, calls.RETAKE
                    )
                    if _stamp(attr) != self.stamps.get(holder.node.inode):
                        raise failure(errno.ESTALE)
        except OSError:
            self.lose()
            yield from self.report(node, body)
        return []

    def lose(self) -> bool:
        """Returns whether there was anything to lose."""
        had = self._on_host()
        for holder in had:
            holder.lost = True
        self._lost += had
        self.generation, self.stamps = b"", {}
        return bool(had)

    def report(self, node: Node, body: bytes) -> Steps[Message]:
        for holder in list(self._lost):
            yield from _release(holder)
            with contextlib.suppress(OSError):
                yield pack(calls.LOST, holder.node.path)
        return []

    def _on_host(self) -> list[_Holder]:
        return [each for each in self._holders if not (each.lost or self._is_own(each.node))]

    def _is_own(self, node: Node) -> bool:
        """Whether nobody outside this kernel sees what it writes to the file."""
        return node.orphan or self._is_drafted(node.path)


def _release(holder: _Holder) -> Steps[None]:
    with contextlib.suppress(OSError):
        yield pack(calls.RELEASE, b"", holder.name)
