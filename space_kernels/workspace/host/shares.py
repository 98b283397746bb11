"""Decides which of a user's folders a kernel sees. It runs with that user's rights."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath

import msgspec

from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace.host import off_limits
from space_kernels.workspace.host.server import WorkspaceServer, is_beneath

# All hidden from the guest, which could otherwise move the root by making or removing one.
_PROJECT_MARKERS = (".git", ".hg", ".jj", ".space-kernels-root")
_GUEST_FOLDERS = ("/usr/bin", "/usr/lib", "/usr/share", "/usr/local/lib", "/var/lib", "/dev/shm")
_GUEST_TREES = ("/bin", "/sbin", "/lib", "/etc", "/proc", "/sys", "/opt/space", "/run/space")
_ENVIRONMENT_PARTS = ("bin", "etc", "include", "lib", "lib64", "share", "pyvenv.cfg")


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


def check_mountable(root: PurePath) -> None:
    covers = any(is_beneath(each, str(root)) for each in (*_GUEST_FOLDERS, *_GUEST_TREES))
    if covers or any(is_beneath(str(root), tree) for tree in _GUEST_TREES):
        raise SpaceKernelsError(
            f"The folder {root} cannot be shared, as it would cover the guest's own system.",
            'Start the kernel in another folder, or set workspace = "none" in the profile.',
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
    """A kernel's workspace. The guest's side of it is fixed at the first start."""

    root: str  # in the guest, and on the host until the folder moves
    writable: bool
    show: tuple[str, ...]
    conceal: tuple[str, ...]
    moved_to: str | None = None
    porter: str = ""  # on a system daemon, the one that planned it

    @property
    def on_host(self) -> str:
        return self.moved_to or self.root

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

    def cwd(self, wanted: str) -> str:
        """The guest's name for a folder, which a client may know by its old name or its new."""
        for known_as in (self.on_host, self.root):
            if (folder := _rebased(wanted, known_as, self.on_host)) and os.path.isdir(folder):
                return _rebased(wanted, known_as, self.root) or self.root
        return self.root


class Location(msgspec.Struct, frozen=True):
    root: str
    conceal: tuple[str, ...]


def locate(
    cwd: str, private: Iterable[str], environments: Iterable[str], *, project: bool
) -> Location:
    root = project_root(Path(cwd), Path.home()) if project else Path(cwd)
    check_mountable(root)
    prefixes = {*environments, *off_limits.python_environments()}
    hidden = concealed(root.resolve(), sorted(set(private)), sorted(prefixes))
    return Location(str(root), tuple(map(str, hidden)))
