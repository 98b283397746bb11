"""Which dot names a kernel shares with the host, and where the rest of its own are kept. No I/O.

A dot entry, symlink, pipe or socket that a kernel makes could mislead the host's programs. It is
kept under another name, in a `.space-kernels` directory beside where the kernel sees it:

    a/.git/config   is   a/.space-kernels/_git/config
    a/link          is   a/.space-kernels/@link, a plain file that holds its type and target
"""

import re
import stat
from collections.abc import Iterable

from space_kernels.workspace.rules import HostRules

KEPT = b".space-kernels"
DOT, SPECIAL = b"_", b"@"
_IN_KEPT = b"/" + KEPT + b"/"
_TYPES = {stat.S_IFLNK: b"l", stat.S_IFIFO: b"p", stat.S_IFSOCK: b"s"}
# None of these holds a credential, or names anything that the host would run.
_DATA = re.compile(
    rb"""\.(
        zarray | zattrs | zgroup | zmetadata | nczarr | nczarray | nczgroup | nczattr
        | gitignore | gitattributes | gitkeep | keep | placeholder | mailmap | nojekyll
        | dockerignore | dvcignore | hgignore
        | .+\.crc | .+\.lock | lock | locks | no_exist | hoodie | hoodie_partition_metadata.*
    )""",
    re.VERBOSE,
)
# Each side is better off with its own, so nobody need hear of them.
_CACHE = re.compile(
    rb"\.(ipynb_checkpoints|(pytest|mypy|ruff)_cache|hypothesis|coverage.*|jedi|DS_Store)"
)


def is_data(name: bytes) -> bool:
    return bool(_DATA.fullmatch(name))


def is_cache(name: bytes) -> bool:
    return bool(_CACHE.fullmatch(name))


class KeepingRules(HostRules):
    """These judge paths as they are on the host. `stored` gives those."""

    def __init__(
        self, *, writable: bool, show: Iterable[bytes], conceal: Iterable[bytes], inode_mark: int
    ) -> None:
        names = set(show) - {KEPT}
        self.shows_git = b".git" in names
        names |= {b".gitmodules"} if self.shows_git else set()
        super().__init__(writable=writable, show=names, conceal=conceal)
        self.inode_mark = inode_mark

    def hides(self, name: bytes) -> bool:
        return name.startswith(b".") and name not in self._show and not is_data(name)

    def stored(self, path: bytes) -> bytes:
        """Where the guest's path is on the host, unless it is a symlink, a pipe or a socket."""
        if b"/." not in path:
            return path
        names = path.split(b"/")
        return b"/".join(KEPT + b"/" + DOT + n[1:] if self.hides(n) else n for n in names)

    def stored_special(self, path: bytes) -> bytes:
        directory, _, name = path.rpartition(b"/")
        return self.stored(directory) + _IN_KEPT + SPECIAL + name

    def lists(self, path: bytes) -> bool:
        return self.reaches(path) and not path.endswith(_IN_KEPT[:-1])

    def is_aside(self, path: bytes) -> bool:
        return _IN_KEPT in path

    def _passes(self, dot_name: bytes) -> bool:
        return dot_name == KEPT or not self.hides(dot_name)


def is_kept_entry(stored: bytes) -> bool:
    """Whether it lies directly in a `.space-kernels` directory."""
    return stored.rpartition(b"/")[0].endswith(_IN_KEPT[:-1])


def seen_name(kept: bytes) -> bytes | None:
    """What kernels call an entry of a `.space-kernels` directory."""
    name = {DOT: b"." + kept[1:], SPECIAL: kept[1:]}.get(kept[:1])
    return None if name in (b"", b".", b"..") else name


def seen_path(stored: bytes) -> bytes:
    return stored.replace(_IN_KEPT + DOT, b"/.").replace(_IN_KEPT + SPECIAL, b"/")


def is_special(mode: int) -> bool:
    return stat.S_IFMT(mode) in _TYPES


def pack_special(mode: int, target: bytes) -> bytes:
    return _TYPES[stat.S_IFMT(mode)] + (target if stat.S_ISLNK(mode) else b"")


def unpack_special(content: bytes) -> tuple[int, bytes]:
    """Its type and target. A file that is still empty is a link that leads nowhere."""
    kind = next((kind for kind, letter in _TYPES.items() if letter == content[:1]), stat.S_IFLNK)
    return kind, content[1:]
