"""What a folder shows and what it agrees to hold. Nothing here touches the disk.

The host holds only plain files and directories for the guest. No rule about a link's target would
be enough: what it reaches changes with every later rename, and with the host's own links.
"""

import errno
import os
import re
import stat
import unicodedata
from collections.abc import Iterable

from space_kernels.workspace.calls import KEEP, STAGING, Refusal, failure

_STAGED = re.compile(re.escape(STAGING) + rb"[0-9a-f]{32}")


class Rules:
    """Allows everything, which suits a folder on the guest's own disk."""

    writable = True
    guarded = False
    # Sets the two sides' inode numbers apart, as they appear in one file system.
    inode_mark = 1 << 62
    read_only: tuple[bytes, ...] = ()  # folders within it that are shared so, each with a last "/"

    def reaches(self, path: bytes) -> bool:
        return True

    def lists(self, path: bytes) -> bool:
        return True

    def shows_type(self, mode: int) -> bool:
        return True

    def check_new(self, path: bytes, mode: int) -> None:
        """Raises unless an entry of this type may appear at `path`."""

    def check_movable(self, path: bytes) -> None:
        """Raises unless what is at `path` may be moved, removed or replaced."""

    def is_aside(self, path: bytes) -> bool:
        """Whether what is at `path` is out of the sight of the host's own programs."""
        return False


class HostRules(Rules):
    """Version 1 of the agent keeps on its own disk whatever these answer with KEEP."""

    guarded = True
    inode_mark = 0

    def __init__(self, *, writable: bool, show: Iterable[bytes], conceal: Iterable[bytes]) -> None:
        self.writable = writable
        self._show = frozenset(show)
        self._concealed = tuple(map(_folded, conceal))

    def reaches(self, path: bytes) -> bool:
        return not self._dotted(path) and not self.conceals(path)

    def lists(self, path: bytes) -> bool:
        return self.reaches(path) and not _STAGED.fullmatch(path.rpartition(b"/")[2])

    def shows_type(self, mode: int) -> bool:
        return stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)

    def check_new(self, path: bytes, mode: int) -> None:
        if self._dotted(path):
            raise failure(KEEP)
        if self.conceals(path):
            raise Refusal(errno.EACCES, "concealed")
        if not stat.S_ISDIR(mode):
            self.check_movable(path)
            if not stat.S_ISREG(mode):
                raise failure(KEEP)

    def check_movable(self, path: bytes) -> None:
        folded = _folded(path)
        if any(concealed.startswith(folded) for concealed in self._concealed):
            raise Refusal(errno.EBUSY, "holds_hidden")

    def is_aside(self, path: bytes) -> bool:
        return any(map(_STAGED.fullmatch, path.split(b"/")))

    def _passes(self, dot_name: bytes) -> bool:
        return dot_name in self._show or bool(_STAGED.fullmatch(dot_name))

    def _dotted(self, path: bytes) -> bool:
        return b"/." in path and any(
            name.startswith(b".") and not self._passes(name) for name in path.split(b"/")
        )

    def conceals(self, path: bytes) -> bool:
        return bool(self._concealed) and _folded(path).startswith(self._concealed)


def _folded(path: bytes) -> str:
    # On some file systems, VENV is another name for venv.
    return unicodedata.normalize("NFKD", os.fsdecode(path)).casefold() + "/"


def link_stays_within(target: bytes, depth: int) -> bool:
    """Whether a link, `depth` directories down a tree, leads to a plain name in the same tree.

    `..` may only come first: after a name, which could be another link, it could lead anywhere.
    """
    names = [name for name in target.split(b"/") if name not in (b"", b".")]
    climbs = names.count(b"..")
    return (
        not target.startswith(b"/")
        and climbs <= depth
        and not any(name.startswith(b".") for name in names[climbs:])
    )


def safe_mode(wanted: int, current: int = 0) -> int:
    """Drops setuid and setgid, but leaves a shared directory the setgid bit that it has."""
    inherited = current & stat.S_ISGID if stat.S_ISDIR(current) else 0
    return wanted & 0o1777 | inherited
