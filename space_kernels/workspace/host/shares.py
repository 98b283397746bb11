"""Decides which of a user's folders a kernel sees. It runs with that user's rights."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath
from typing import Literal

import msgspec

from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace.host import off_limits
from space_kernels.workspace.host.keeping import KeepingFolder
from space_kernels.workspace.host.names import KeepingRules
from space_kernels.workspace.host.server import WorkspaceServer, is_beneath, opening

# All hidden from the guest, which could otherwise move the root by making or removing one.
_PROJECT_MARKERS = (".git", ".hg", ".jj", ".space-kernels-root")
_GUEST_FOLDERS = ("/usr/bin", "/usr/lib", "/usr/share", "/usr/local/lib", "/var/lib", "/dev/shm")
_GUEST_TREES = ("/bin", "/sbin", "/lib", "/etc", "/proc", "/sys", "/opt/space", "/run/space")
_ENVIRONMENT_PARTS = ("bin", "etc", "include", "lib", "lib64", "share", "pyvenv.cfg")
_LARGEST_GIT_IGNORE = 2**15
Origin = Literal["workspace", "profile", "user"]


def project_root(
    folder: Path, home: Path, exists: Callable[[Path], bool] = os.path.lexists
) -> Path:
    """The nearest folder with a marker. A repository of dot files does not make home a project."""
    for candidate in (folder, *folder.parents):
        if home.is_relative_to(candidate):
            break
        if any(exists(candidate / marker) for marker in _PROJECT_MARKERS):
            return candidate
    return folder


def is_mountable(root: str) -> bool:
    covers = any(is_beneath(each, root) for each in (*_GUEST_FOLDERS, *_GUEST_TREES))
    return not covers and not any(is_beneath(root, tree) for tree in _GUEST_TREES)


def check_mountable(root: PurePath) -> None:
    if not is_mountable(str(root)):
        raise SpaceKernelsError(
            f"The folder {root} cannot be shared, as it would cover the guest's own system.",
            'Use another folder, or set workspace = "none" in the profile.',
        )


def concealed(root: Path, private: Sequence[str], environments: Sequence[str]) -> list[Path]:
    """A Python environment is hidden whole, unless the notebook is in it (`python -m venv .`)."""
    paths = [Path(each) for each in private]
    for prefix in (Path(each).resolve() for each in environments):
        inside = root.is_relative_to(prefix)
        paths += [prefix / part for part in _ENVIRONMENT_PARTS] if inside else [prefix]
    return paths


def _rebased(path: str, old: str, new: str) -> str | None:
    return str(Path(new) / Path(path).relative_to(old)) if Path(path).is_relative_to(old) else None


class Share(msgspec.Struct, frozen=True):
    """A folder that a kernel sees. The guest's path stays if the host's changes."""

    root: str  # in the guest, and on the host until the folder moves
    writable: bool
    show: tuple[str, ...]
    conceal: tuple[str, ...]
    moved_to: str | None = None
    porter: str = ""  # on a system daemon, the one that planned it
    origin: Origin = "workspace"
    real: str = ""  # the root when it was planned, with its links followed
    home: str = ""  # its user's, on the host
    git_ignore: str = ""  # its user's global patterns, if the guest is shown git
    is_draft: bool = False  # the guest keeps its writes to itself

    @property
    def on_host(self) -> str:
        return self.moved_to or self.root

    def contains(self, path: str) -> bool:
        return is_beneath(path, self.root)

    def is_plainly_in(self, outer: "Share") -> bool:
        below = self.root[len(outer.root) :]
        return "/." not in below and self.real == outer.real + below

    def moved(self, old: str, new: str) -> "Share":
        """After the host renamed the folder `old`."""
        if not (moved_to := _rebased(self.on_host, old, new)):
            return self
        followed = filter(None, (_rebased(each, old, new) for each in self.conceal))
        conceal = tuple(dict.fromkeys((*self.conceal, *followed)))
        return msgspec.structs.replace(self, moved_to=moved_to, conceal=conceal)

    def open(self) -> WorkspaceServer:
        conceal = [Path(each) for each in self.conceal]
        return WorkspaceServer(
            Path(self.on_host), writable=self.writable, show=self.show, conceal=conceal
        )

    def open_keeping(
        self, inode_mark: int, tell: Callable[[str, bytes], None], others: Iterable["Share"]
    ) -> KeepingFolder:
        show = map(os.fsencode, self.show)
        with opening(Path(self.on_host), list(map(Path, self.conceal))) as (root, conceal):
            rules = KeepingRules(
                writable=self.writable, show=show, conceal=conceal, inode_mark=inode_mark
            )
            rules.read_only = tuple(
                os.fsencode(other.root[len(self.root) :] + "/")
                for other in others
                if not other.writable and self.contains(other.root)
            )
            return KeepingFolder(root, rules, tell)

    def cwd(self, wanted: str) -> str:
        """The guest's name for a folder, which a client may know by its old name or its new."""
        for known_as in (self.on_host, self.root):
            if (folder := _rebased(wanted, known_as, self.on_host)) and os.path.isdir(folder):
                return _rebased(wanted, known_as, self.root) or self.root
        return self.root


class Wanted(msgspec.Struct, frozen=True):
    """A folder to locate."""

    cwd: str  # it may start with ~
    private: list[str]
    environments: list[str]
    project: bool
    must_open: bool = False
    with_git: bool = False


class Location(msgspec.Struct, frozen=True):
    root: str
    conceal: tuple[str, ...]
    # Version 1 of the file server gives none of these.
    real: str = ""  # the root, with its links followed
    home: str = ""
    git_ignore: str = ""


def _global_git_ignore() -> str:
    """Without it, the guest's git would add files that the host's leaves out."""
    named = b""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["git", "config", "--path", "core.excludesFile"]
        named = subprocess.run(command, cwd="/", capture_output=True, timeout=10).stdout.strip()
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    with contextlib.suppress(OSError), open(named or usual, "rb") as file:
        return os.fsdecode(file.read(_LARGEST_GIT_IGNORE))
    return ""


def locate(wanted: Wanted) -> Location:
    home, folder = Path.home(), Path(os.path.normpath(os.path.expanduser(wanted.cwd)))
    root = project_root(folder, home) if wanted.project else folder
    check_mountable(root)
    prefixes, real = {*wanted.environments, *off_limits.python_environments()}, root.resolve()
    hidden = tuple(map(str, concealed(real, sorted(set(wanted.private)), sorted(prefixes))))
    if wanted.must_open:
        with opening(root, list(map(Path, hidden))):
            os.scandir(root).close()
    git_ignore = _global_git_ignore() if wanted.with_git else ""
    return Location(str(root), hidden, str(real), str(home), git_ignore)
