"""Opens entries beneath a directory descriptor, without following a link on the way."""

import errno
import os
import stat
from pathlib import Path
from typing import NamedTuple

from space_kernels.workspace.calls import failure, split
from space_kernels.workspace.rules import Rules

_PIN = os.O_PATH | os.O_NOFOLLOW


class Entry(NamedTuple):
    """An inode, pinned so that no rename can swap it between a check and its use."""

    path: bytes
    parent: int
    name: bytes
    fd: int
    status: os.stat_result

    @property
    def alias(self) -> str:
        return f"/proc/self/fd/{self.fd}"


class Beneath:
    """Every descriptor that it returns stays open until `release`."""

    def __init__(self, root: Path, rules: Rules) -> None:
        self.root = os.open(root, os.O_PATH | os.O_DIRECTORY)
        self._rules = rules
        self._held: list[int] = []

    def release(self) -> None:
        # A network file system reports a failed write only on close, so errors must get out.
        if self._held:
            try:
                os.close(self._held.pop())
            finally:
                self.release()

    def close(self) -> None:
        os.close(self.root)

    def hold(self, fd: int) -> int:
        self._held.append(fd)
        return fd

    def parent(self, path: bytes) -> tuple[int, bytes]:
        *directories, name = split(path) or [b"."]
        if not self._rules.reaches(path.rpartition(b"/")[0]):
            raise failure(errno.ENOENT)
        fd = self.root
        for directory in directories:
            try:
                child = os.open(directory, _PIN | os.O_DIRECTORY, dir_fd=fd)
            except NotADirectoryError:
                # The guest took this for a directory. ESTALE makes its kernel look again.
                raise failure(errno.ESTALE) from None
            if fd != self.root:
                os.close(self._held.pop())
            fd = self.hold(child)
        return fd, name

    def entry(self, path: bytes) -> Entry:
        parent, name = self.parent(path)
        if not self._rules.reaches(path):
            raise failure(errno.ENOENT)
        fd = self.hold(os.open(name, _PIN, dir_fd=parent))
        status = os.fstat(fd)
        if not self._rules.shows_type(status.st_mode):
            raise failure(errno.ENOENT)
        return Entry(path, parent, name, fd, status)

    def open(self, entry: Entry, flags: int) -> int:
        """Opens a plain file, or a directory with O_DIRECTORY, and never anything else."""
        wanted = stat.S_IFDIR if flags & os.O_DIRECTORY else stat.S_IFREG
        if stat.S_IFMT(entry.status.st_mode) != wanted:
            raise failure(errno.ESTALE)
        # O_NONBLOCK: fail rather than wait for the holder of a lease.
        return self.hold(os.open(entry.alias, flags | os.O_NONBLOCK))
