"""The folder on the guest's own disk that holds what the host will not.

Private entries of the host directory /a/b are in /d/a/d/b/e, so no name of ours can clash with
one of the user's, and one rename takes along everything beneath a host directory. /spare holds
files that are open but have no name, and copies under way.
"""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

from space_kernels.workspace.calls import Message, failure
from space_kernels.workspace.folder import Folder
from space_kernels.workspace.rules import Rules


def branch(directory: bytes) -> bytes:
    """Where the private entries at any depth beneath a host directory are."""
    return directory.replace(b"/", b"/d/")


def shelf(directory: bytes) -> bytes:
    """Where the private entries of a host directory are."""
    return directory.replace(b"/", b"/d/") + b"/e"


def slot(path: bytes) -> bytes:
    """Where the private entry that stands at a host path is."""
    directory, _, name = path.rpartition(b"/")
    return shelf(directory) + b"/" + name


class PrivateFolder:
    def __init__(self, root: Path) -> None:
        self._root = os.fsencode(root.absolute())
        self.discard(b"/spare")
        (root / "spare").mkdir(parents=True)
        self._folder = Folder(root, Rules())
        self._spares = itertools.count()

    def call(self, call: Message) -> Message:
        reply = self._folder.handle(call)
        if reply[0]:
            raise failure(reply[0][0])
        return reply

    def exists(self, path: bytes) -> bool:
        return os.access(self._root + path, os.F_OK, follow_symlinks=False)

    def names(self, directory: bytes) -> list[bytes]:
        return os.listdir(self._root + directory) if self.exists(directory) else []

    def spare(self) -> bytes:
        return b"/spare/%d" % next(self._spares)

    def make_room(self, path: bytes) -> None:
        os.makedirs(os.path.dirname(self._root + path), exist_ok=True)

    def move(self, old: bytes, new: bytes) -> None:
        self.make_room(new)
        os.rename(self._root + old, self._root + new)

    def link(self, old: bytes, new: bytes) -> None:
        os.link(self._root + old, self._root + new)

    def discard(self, path: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            try:
                os.unlink(self._root + path)
            except IsADirectoryError:
                shutil.rmtree(self._root + path)
