"""Files that are open but have lost their last name. They live on, on the guest's own disk."""

import contextlib
import itertools
import os
from pathlib import Path

from guest.mount.nodes import Node, Steps
from space_kernels.workspace import calls
from space_kernels.workspace.calls import ATTR, MAX_DATA, Message, failure, pack
from space_kernels.workspace.folder import Folder
from space_kernels.workspace.rules import Rules


class Spares:
    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root = os.fsencode(root.absolute())
        self._folder = Folder(root, Rules())
        self._numbers = itertools.count()

    def call(self, call: Message) -> Message:
        reply = self._folder.handle(call)
        if reply[0]:
            raise failure(reply[0][0])
        return reply

    def ask(self, node: Node, call: Message) -> Steps[Message]:
        """Makes the call wherever the node's file is."""
        return self.call(call) if node.orphan else (yield call)

    def copy(self, path: bytes) -> Steps[bytes]:
        """Returns the path of a new spare file that is like the host's."""
        attr = (yield pack(calls.STAT, path))[1]
        _, size, _, atime, mtime, _, atime_ns, mtime_ns, _, mode, _, _ = ATTR.unpack(attr)
        spare = self._new_path()
        try:
            self.call(pack(calls.MAKE, spare, flags=calls.EXCLUSIVE, mode=mode | 0o600))
            for offset in range(0, size, MAX_DATA):
                read = pack(calls.READ, path, offset=offset, size=min(MAX_DATA, size - offset))
                data = (yield read)[1]
                if data != bytes(len(data)):  # Holes stay holes.
                    self.call(pack(calls.WRITE, spare, data, offset=offset))
            times = calls.TIMES.pack(atime, atime_ns, mtime, mtime_ns)
            flags = calls.SET_ATIME | calls.SET_MTIME | calls.SET_MODE | calls.RESIZE
            self.call(pack(calls.CHANGE, spare, times, flags, mode, size=size))
        except OSError:
            self.discard(spare)
            raise
        return spare

    def link(self, spare: bytes) -> bytes:
        os.link(self._root + spare, self._root + (other := self._new_path()))
        return other

    def move(self, spare: bytes, place: bytes) -> None:
        os.rename(self._root + spare, place)

    def discard(self, spare: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._root + spare)

    def _new_path(self) -> bytes:
        return b"/%d" % next(self._numbers)
