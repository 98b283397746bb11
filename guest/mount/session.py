"""Reads the kernel's FUSE requests and answers them, without ever waiting for the host."""

import errno
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

from guest.mount import protocol as fuse
from guest.mount.files import Files
from guest.mount.moves import Moves
from guest.mount.nodes import Node, Nodes, Steps
from guest.mount.private import PrivateFolder
from guest.mount.protocol import IN_HEADER, OUT_HEADER
from guest.mount.sides import Sides
from space_kernels.workspace.calls import MAX_DATA, Message, repeated

# Requests to read in one turn of the agent's loop, which has other work too.
_BURST = 16
_ALONE = frozenset({fuse.UNLINK, fuse.RMDIR, fuse.RENAME})
# If one of these finds nothing, the kernel's cached name is out of date.
_ON_CACHED_NAME = frozenset({fuse.GETATTR, fuse.SETATTR, fuse.OPENDIR, fuse.ACCESS, fuse.STATFS})
_ON_OPEN_FILE = frozenset({fuse.OPEN, fuse.READ, fuse.WRITE, fuse.FSYNC})
_STALE_IF_MISSING = _ON_CACHED_NAME | _ON_OPEN_FILE
# Any other unknown request gets ENOSYS, after which the kernel stops sending it. FLUSH is one:
# each write is on the host before it returns, so close has nothing to wait for.
_REFUSALS = {fuse.IOCTL: errno.ENOTTY, fuse.LINK: errno.EPERM}


def mount_options(fd: int) -> str:
    """Returns the data argument of mount(2), for the file system type "fuse"."""
    return f"fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={MAX_DATA}"


def widen_readahead(mountpoint: Path) -> None:
    """Lifts readahead from 128 KiB, which INIT can only lower. Needs /proc and /sys.

    Call it once, after mount(2). It sends no request to the mount.
    """
    mounts = map(str.split, Path("/proc/self/mountinfo").read_text().splitlines())
    device = {fields[4]: fields[2] for fields in mounts}[str(mountpoint)]
    Path("/sys/class/bdi", device, "read_ahead_kb").write_text(str(fuse.READAHEAD >> 10))


class FuseSession:
    """`fd` is a non-blocking /dev/fuse descriptor. `send` queues a call for the host."""

    def __init__(self, fd: int, send: Callable[[Message], None], private: Path) -> None:
        self._fd = fd
        self._send = send
        self._buffer = memoryview(bytearray(MAX_DATA + 4096))
        self._unanswered: deque[tuple[Message, int, int, Steps[Message]]] = deque()
        self._held_back: deque[tuple[int, int, int, bytes]] = deque()
        folder = PrivateFolder(private)
        self._nodes = Nodes(folder)
        sides = Sides(folder)
        files = Files(self._nodes, folder, sides)
        moves = Moves(self._nodes, folder, sides)
        self._immediate: dict[int, Callable[[Node, bytes], Message]] = {
            fuse.RELEASE: files.release,
            fuse.RELEASEDIR: files.releasedir,
        }
        self._stepwise: dict[int, Callable[[Node, bytes], Steps[Message]]] = {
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
            fuse.OPEN: files.open,
            fuse.READ: files.read,
            fuse.WRITE: files.write,
            fuse.OPENDIR: files.opendir,
            fuse.READDIR: files.readdir,
            fuse.UNLINK: moves.unlink,
            fuse.RMDIR: moves.rmdir,
            fuse.RENAME: moves.rename,
        }

    def on_readable(self) -> None:
        """Takes requests from the kernel. Raises ENODEV once the file system is unmounted."""
        buffer = self._buffer
        for _ in range(_BURST):
            try:
                size = os.readv(self._fd, (buffer,))
            except BlockingIOError:
                return
            opcode, unique, number = IN_HEADER.unpack_from(buffer)
            body = bytes(buffer[IN_HEADER.size : size])
            if self._held_back or (self._unanswered and self._must_wait(opcode)):
                self._held_back.append((opcode, unique, number, body))
            else:
                self._start(opcode, unique, number, body)
            if self._unanswered:
                return  # Let the loop send the call: its caller has nothing more to ask.

    def on_reply(self, parts: Message) -> None:
        """Takes the host's reply to the oldest unanswered call."""
        _, opcode, unique, steps = self._unanswered.popleft()
        self._advance(opcode, unique, steps, parts)
        held_back = self._held_back
        while held_back and not (self._unanswered and self._must_wait(held_back[0][0])):
            self._start(*held_back.popleft())

    def resend(self) -> None:
        """Sends the unanswered calls again, marked as ones that may have taken effect."""
        for call, *_ in self._unanswered:
            self._send(repeated(call))

    def _must_wait(self, opcode: int) -> bool:
        return opcode in _ALONE or self._unanswered[0][1] in _ALONE

    def _start(self, opcode: int, unique: int, number: int, body: bytes) -> None:
        if opcode in self._stepwise:
            node = self._nodes.by_number[number]
            if node.gone:
                self._answer(unique, [], errno.ESTALE)
            else:
                self._advance(opcode, unique, self._stepwise[opcode](node, body), None)
        elif opcode in self._immediate:
            self._answer(unique, self._immediate[opcode](self._nodes.by_number[number], body))
        elif opcode == fuse.FORGET:
            self._nodes.forget(number, fuse.U64.unpack(body)[0])
        elif opcode == fuse.BATCH_FORGET:
            for forgotten, lookups in fuse.FORGET_ONE.iter_unpack(body[8:]):
                self._nodes.forget(forgotten, lookups)
        elif opcode == fuse.INIT:
            self._answer(unique, [fuse.init_reply(body)])
        else:
            self._answer(unique, [], _REFUSALS.get(opcode, errno.ENOSYS))

    def _advance(
        self, opcode: int, unique: int, steps: Steps[Message], reply: Message | None
    ) -> None:
        try:
            if reply is None:
                call = next(steps)
            elif reply[0]:
                call = steps.throw(OSError(reply[0][0], ""))
            else:
                call = steps.send(reply)
        except StopIteration as done:
            self._answer(unique, done.value)
        except OSError as error:
            stale = error.errno == errno.ENOENT and opcode in _STALE_IF_MISSING
            self._answer(unique, [], errno.ESTALE if stale else error.errno or errno.EIO)
        else:
            self._unanswered.append((call, opcode, unique, steps))
            self._send(call)

    def _answer(self, unique: int, parts: Message, error: int = 0) -> None:
        header = OUT_HEADER.pack(OUT_HEADER.size + sum(map(len, parts)), -error, unique)
        try:  # noqa: SIM105 (contextlib.suppress would cost three calls on every request)
            os.writev(self._fd, (header, *parts))
        except FileNotFoundError:
            pass  # The kernel has given up on the request.
