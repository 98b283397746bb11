"""Reads the kernel's FUSE requests and answers them, without ever waiting for the host.

One session serves every mount, as the host answers all calls in one order.
"""

import contextlib
import errno
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from guest.mount import protocol as fuse
from guest.mount.draft import Draft
from guest.mount.files import Files
from guest.mount.locks import Locks, Outdated, Wait
from guest.mount.moves import Moves
from guest.mount.nodes import Node, Nodes, Steps, new_root
from guest.mount.protocol import IN_HEADER
from guest.mount.replies import Invalidator, answer
from guest.mount.spares import Spares
from space_kernels.workspace.calls import MAX_DATA, OTHER_GENERATION, TELL, Message, pack, repeated

# Requests to read in one turn of the agent's loop, which has other work too.
_BURST = 16
_PING_SECONDS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25  # between attempts at a lock that others hold
_LONG_WAIT_SECONDS = 3.0
_PING, _RETAKE, _REPORT, _TELL, _DEFERRED = -1, -2, -3, -4, -5  # requests of our own
_ALONE = frozenset(
    {fuse.UNLINK, fuse.RMDIR, fuse.RENAME, fuse.GETLK, fuse.SETLK, fuse.SETLKW, _RETAKE, _REPORT}
)
# If one of these finds nothing, the kernel's cached name is out of date.
_ON_CACHED_NAME = frozenset({fuse.GETATTR, fuse.SETATTR, fuse.OPENDIR, fuse.ACCESS, fuse.STATFS})
_ON_OPEN_FILE = frozenset({fuse.OPEN, fuse.READ, fuse.WRITE, fuse.FSYNC})
_STALE_IF_MISSING = _ON_CACHED_NAME | _ON_OPEN_FILE
_LETS_GO = frozenset({fuse.FLUSH, fuse.RELEASE, fuse.SETLK, fuse.SETLKW})  # even of what is gone

Request = tuple[int, int, Node, bytes]  # opcode, unique, node, body
Work = Steps[Message | Outdated]
_NOBODY = new_root(-1)


def mount_options(fd: int) -> str:
    """Returns the data argument of mount(2), for the file system type "fuse"."""
    return f"fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={MAX_DATA}"


def _tell(node: Node, body: bytes) -> Work:
    difference, path = body.split(b"\0")
    return (yield pack(TELL, path, difference))


class FuseSession:
    """`send` queues a call for the host. `spare` is a folder on the guest's own disk."""

    def __init__(self, send: Callable[[Message], None], spare: Path) -> None:
        self._send = send
        self._buffer = memoryview(bytearray(MAX_DATA + 4096))
        self._unanswered: deque[tuple[Message, Request, Work]] = deque()
        self._refused: list[tuple[Message, Request, Work]] = []  # until the locks are retaken
        self._held_back: deque[Request] = deque()
        self._deferred: deque[Callable[[], None]] = deque()
        self._interrupted: dict[int, bool] = {}  # for each request that may wait for a lock
        self._waiting: dict[int, Request] = {}  # between two attempts
        self._waits: dict[int, tuple[Wait, float]] = {}  # and when each becomes a long one
        self._pause, self._next_attempt, self._next_ping = _FIRST_PAUSE, 0.0, 0.0
        self._invalidator = Invalidator()
        self._roots: dict[int, Node] = {}
        self._nodes = Nodes()
        spares = Spares(spare)
        self.draft = Draft(spare / "draft", spares)
        locks = Locks(self._nodes, self.draft.covers)
        files = Files(self._nodes, spares, locks)
        moves = Moves(self._nodes, spares, self._roots)
        self._files, self._locks = files, locks
        self._handlers: dict[int, Callable[[Node, bytes], Work]] = {
            fuse.LOOKUP: files.lookup,
            fuse.GETATTR: files.getattr,
            fuse.SETATTR: files.setattr,
            fuse.ACCESS: files.access,
            fuse.READLINK: files.readlink,
            fuse.STATFS: files.statfs,
            fuse.FSYNC: files.fsync,
            fuse.FSYNCDIR: files.fsync,
            fuse.CREATE: files.create,
            fuse.MKDIR: files.mkdir,
            fuse.MKNOD: files.mknod,
            fuse.SYMLINK: files.symlink,
            fuse.LINK: files.link,
            fuse.OPEN: files.open,
            fuse.READ: files.read,
            fuse.WRITE: files.write,
            fuse.RELEASE: files.release,
            fuse.OPENDIR: files.opendir,
            fuse.READDIR: files.readdir,
            fuse.UNLINK: moves.unlink,
            fuse.RMDIR: moves.rmdir,
            fuse.RENAME: moves.rename,
            fuse.FLUSH: locks.flush,
            fuse.GETLK: locks.test,
            fuse.SETLK: locks.set,
            fuse.SETLKW: locks.set,
            _PING: locks.ping,
            _RETAKE: locks.retake,
            _REPORT: locks.report,
            _TELL: _tell,
        }

    def point(self, device: int, path: bytes) -> None:
        """Says at which path a mount is. `device` is its non-blocking /dev/fuse descriptor."""
        root = self._roots.setdefault(device, new_root(device))
        for name in list(root.children):
            self._nodes.drop(root, name)
        root.path = path

    def show(self, folders: Iterable[bytes], draft: bytes = b"") -> None:
        self._files.show(folders := [*folders])
        if draft:
            self.draft.show(draft, folders)

    def between_requests(self, work: Callable[[], None]) -> None:
        """For a change to the draft, which no request may see halfway."""
        self._deferred.append(work)
        self._take((_DEFERRED, 0, _NOBODY, b""))

    def tell(self, difference: bytes, path: bytes) -> None:
        """Has the host tell the user of one of `calls.DIFFERENCES`."""
        self._take((_TELL, 0, _NOBODY, difference + b"\0" + path))

    def tell_of_directory_lock(self, inode: int) -> None:
        # A shared folder's own node has no inode.
        if node := self._files.directories.get(inode) or self._files.directories.get(0):
            self.tell(b"directory_lock", node.path)

    def on_readable(self, device: int) -> None:
        """Takes requests from the kernel. Raises ENODEV once the file system is unmounted."""
        buffer, root = self._buffer, self._roots[device]
        for _ in range(_BURST):
            try:
                size = os.readv(device, (buffer,))
            except BlockingIOError:
                return
            opcode, unique, number = IN_HEADER.unpack_from(buffer)
            body = bytes(buffer[IN_HEADER.size : size])
            if opcode == fuse.INTERRUPT:
                self._interrupt(fuse.U64.unpack_from(body)[0])
                continue
            if opcode == fuse.SETLKW:
                self._interrupted[unique], self._pause = False, _FIRST_PAUSE
            self._take((opcode, unique, self._nodes.by_number.get(number, root), body))
            if self._unanswered:
                return  # Let the loop send the call: its caller has nothing more to ask.

    def on_reply(self, parts: Message) -> None:
        """Takes the host's reply to the oldest unanswered call."""
        call, request, steps = self._unanswered.popleft()
        if parts[0] and parts[0][0] == OTHER_GENERATION and request[0] != _RETAKE:
            header = call[0][:1] + parts[0][1:2] + call[0][2:]  # it may have become a repeat
            self._refused.append(([header, *call[1:]], request, steps))
        else:
            self._advance(request, steps, parts)
        if self._refused:
            self._recover(has_retaken=request[0] == _RETAKE)
        held_back = self._held_back
        while held_back and not self._must_wait(held_back[0][0]):
            self._start(held_back.popleft())

    def begin_epoch(self) -> None:
        """The VM is a fork, or has gone back in time. Unanswered calls may have taken effect."""
        had_locks = self._locks.lose()
        for call, *_ in self._unanswered:
            self._send(self._locks.seal(repeated(call)))
        if had_locks:
            self._take((_REPORT, 0, _NOBODY, b""))

    def wake(self) -> None:
        """The VM may have been suspended."""
        self._next_ping = 0.0

    def tend(self) -> float | None:
        """Does what is due. Returns the seconds after which more may be."""
        if not (self._waiting or self._locks.generation):
            return None
        now = time.monotonic()
        if self._waiting and now >= self._next_attempt:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._next_attempt = now + self._pause
            for unique in list(self._waiting):
                self._take(self._waiting.pop(unique))
        if now >= self._next_ping:
            self._next_ping = now + _PING_SECONDS
            if self._locks.generation and not self._unanswered:
                self._take((_PING, 0, _NOBODY, b""))
        return (self._next_attempt if self._waiting else self._next_ping) - now

    def _take(self, request: Request) -> None:
        if self._held_back or (self._unanswered and self._must_wait(request[0])):
            self._held_back.append(request)
        else:
            self._start(request)

    def _must_wait(self, opcode: int) -> bool:
        if not self._unanswered:
            return False
        is_alone = opcode in _ALONE or self._unanswered[0][1][0] in _ALONE
        return is_alone or bool(self._refused or self.draft.root)

    def _recover(self, *, has_retaken: bool) -> None:
        if not (self._unanswered or has_retaken):
            self._start((_RETAKE, 0, _NOBODY, b""))
        if not self._unanswered:
            self._unanswered += self._refused
            self._refused.clear()
            for call, *_ in self._unanswered:
                self._send(self._locks.seal(call))

    def _interrupt(self, unique: int) -> None:
        """Any other request is soon answered anyway."""
        if request := self._waiting.pop(unique, None):
            self._finish(request, [], errno.EINTR)
        elif unique in self._interrupted:
            self._interrupted[unique] = True

    def _start(self, request: Request) -> None:
        opcode, _, node, body = request
        if opcode in self._handlers:
            if node.gone and opcode not in _LETS_GO:
                self._finish(request, [], errno.ESTALE)
            else:
                steps = self._handlers[opcode](node, body)
                self._advance(request, self.draft.over(steps) if self.draft.root else steps, None)
        elif opcode == _DEFERRED:
            with contextlib.suppress(OSError):
                self._deferred.popleft()()
        elif opcode == fuse.RELEASEDIR:
            self._finish(request, self._files.releasedir(body))
        elif opcode == fuse.FORGET:
            self._nodes.forget(node.number, fuse.U64.unpack(body)[0])
        elif opcode == fuse.BATCH_FORGET:
            for forgotten, lookups in fuse.FORGET_ONE.iter_unpack(body[8:]):
                self._nodes.forget(forgotten, lookups)
        elif opcode == fuse.INIT:
            self._finish(request, [fuse.init_reply(body)])
        else:  # After ENOSYS, the kernel stops sending such requests.
            self._finish(request, [], errno.ENOTTY if opcode == fuse.IOCTL else errno.ENOSYS)

    def _advance(self, request: Request, steps: Work, reply: Message | None) -> None:
        try:
            if reply is None:
                call = next(steps)
            elif reply[0]:
                call = steps.throw(OSError(reply[0][0], ""))
            else:
                call = steps.send(reply)
        except StopIteration as done:
            self._finish(request, done.value)
        except OSError as error:
            self._fail(request, error.errno or errno.EIO)
        else:
            self._unanswered.append((call, request, steps))
            self._send(self._locks.seal(call))

    def _fail(self, request: Request, code: int) -> None:
        opcode, unique, node, _ = request
        if opcode == fuse.SETLKW and code == errno.EAGAIN:
            code = errno.EINTR if self._interrupted[unique] else self._wait(request)
            if not code:
                return
        elif code == errno.ENOENT and opcode in _STALE_IF_MISSING:
            code = code if node.path in self._files.ways else errno.ESTALE
        self._finish(request, [], code)

    def _wait(self, request: Request) -> int:
        """Sets a request aside for its next attempt, or gives the error with which it must end."""
        unique, wait, now = request[1], request[2:], time.monotonic()
        if unique not in self._waits:
            if self._locks.would_deadlock(wait, (each for each, _ in self._waits.values())):
                return errno.EDEADLK
            self._waits[unique] = wait, now + _LONG_WAIT_SECONDS
        elif now > self._waits[unique][1] and self._locks.may_deadlock_outside(wait):
            self._waits[unique] = wait, math.inf
            self.tell(b"long_wait", request[2].path)
        self._waiting[unique] = request
        return 0

    def _finish(self, request: Request, parts: Message | Outdated, error: int = 0) -> None:
        opcode, unique, node, _ = request
        if opcode == fuse.SETLKW:
            del self._interrupted[unique]
            self._waits.pop(unique, None)
        if self._waiting and opcode in _LETS_GO and not error:
            self._next_attempt = 0.0
        if isinstance(parts, Outdated):
            self._invalidator.answer_after(parts, node.device, unique)
        elif opcode > 0:
            answer(node.device, unique, parts, error)
