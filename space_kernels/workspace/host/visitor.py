"""Makes calls on a user's folders as a guest would, and so under the same rules."""

import contextlib
import errno
import stat

from space_kernels.workspace import calls
from space_kernels.workspace.calls import Message, failure, pack
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.view import Server
from space_kernels.workspace.stamps import Stamp


class Visitor:
    """Its methods block and raise OSError. `notices` are those of the last call."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.notices: list[Notice] = []

    def ask(self, call: Message) -> bytes:
        """The first result. A user's file server may answer anything."""
        reply, self.notices = self._server.handle([*call, b""])
        if not reply or reply[0]:
            raise failure(reply[0][0] if reply else errno.EIO)
        return bytes(reply[1]) if len(reply) > 1 else b""

    def attr(self, path: bytes) -> bytes | None:
        try:
            attr = self.ask(pack(calls.STAT, path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise
        if len(attr) != calls.ATTR.size:
            raise failure(errno.EIO)
        return attr

    def stamp(self, path: bytes) -> Stamp | None:
        return Stamp.of_attr(attr) if (attr := self.attr(path)) else None

    def read(self, path: bytes, offset: int, size: int) -> bytes:
        return self.ask(pack(calls.READ, path, offset=offset, size=size))[:size]

    def write(self, path: bytes, offset: int, data: bytes) -> None:
        self.ask(pack(calls.WRITE, path, data, offset=offset))

    def make(self, path: bytes, mode: int, target: bytes = b"") -> None:
        self.ask(pack(calls.MAKE, path, target, calls.EXCLUSIVE | calls.SET_MODE, mode))

    def remove(self, path: bytes, stamp: Stamp) -> None:
        self.ask(pack(calls.RMDIR if stat.S_ISDIR(stamp.mode) else calls.UNLINK, path))

    def give(self, path: bytes, wanted: Stamp) -> None:
        """Makes that its stamp."""
        if not (found := self.stamp(path)):
            raise failure(errno.ENOENT)
        if found.size != wanted.size and stat.S_ISREG(wanted.mode):
            self.ask(pack(calls.CHANGE, path, flags=calls.RESIZE, size=wanted.size))
        if found.mode != wanted.mode and not stat.S_ISLNK(wanted.mode):
            self.ask(pack(calls.CHANGE, path, flags=calls.SET_MODE, mode=wanted.mode))
        if not stat.S_ISDIR(wanted.mode):
            with contextlib.suppress(PermissionError):  # only its owner may set a time
                self.ask(pack(calls.CHANGE, path, wanted.times, calls.SET_MTIME))
