"""Decides which host folder a kernel sees, and serves the guest's calls on it."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from space_kernels import off_limits
from space_kernels.config import Profile
from space_kernels.daemon.connection import Connection
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.streams import Stream
from space_kernels.workspace.server import WorkspaceServer

# All hidden from the guest, which could otherwise move the root by making or removing one.
_PROJECT_MARKERS = (".git", ".hg", ".jj", ".space-kernels-root")
_GUEST_FOLDERS = ("/usr/bin", "/usr/lib", "/usr/share", "/usr/local/lib", "/var/lib", "/dev/shm")
_GUEST_TREES = ("/bin", "/sbin", "/lib", "/etc", "/proc", "/sys", "/opt/space", "/run/space")
_ENVIRONMENT_PARTS = ("bin", "etc", "include", "lib", "lib64", "share", "pyvenv.cfg")
_CALLS_AT_ONCE = 4
_LARGEST_BACKLOG = 8 * 2**20


@dataclass(frozen=True)
class Launch:
    """What a client supplies with each start and restart."""

    cwd: str
    env: Mapping[str, str]
    private: list[str]
    environments: list[str]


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


def check_mountable(root: Path) -> None:
    covers = any(Path(each).is_relative_to(root) for each in (*_GUEST_FOLDERS, *_GUEST_TREES))
    if covers or any(root.is_relative_to(tree) for tree in _GUEST_TREES):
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


def plan_share(
    profile: Profile, cwd: str, private: Sequence[str], environments: Sequence[str]
) -> Share | None:
    if profile.workspace == "none":
        return None
    root = (
        project_root(Path(cwd), Path.home()) if profile.workspace_root == "project" else Path(cwd)
    )
    check_mountable(root)
    hidden = concealed(root.resolve(), private, environments)
    return Share(
        str(root), profile.workspace == "rw", profile.workspace_show, tuple(map(str, hidden))
    )


class FileService:
    """Answers in order, on a thread of its own, so that a slow disk stalls only this kernel."""

    def __init__(self, server: WorkspaceServer, connection: Connection) -> None:
        self._server, self._connection = server, connection
        self._thread = ThreadPoolExecutor(1)
        self._job: asyncio.Future[list[list[bytes]]] | None = None
        self._closed = False

    @property
    def waiting(self) -> bool:
        """Whether the guest waits for a call that nobody is there to answer."""
        return False

    def pump(self) -> None:
        if self._job or self._closed:
            return
        calls: list[list[bytes]] = []
        while (
            len(calls) < _CALLS_AT_ONCE
            and self._connection.endpoint.backlog(Stream.FILES) < _LARGEST_BACKLOG
            and (call := self._connection.receive(Stream.FILES)) is not None
        ):
            calls.append(call)
        if calls:
            work = self._thread.submit(lambda: [self._server.handle(call) for call in calls])
            self._job = asyncio.wrap_future(work)
            self._job.add_done_callback(self._answer)

    def _answer(self, job: asyncio.Future[list[list[bytes]]]) -> None:
        self._job = None
        for reply in job.result():
            self._connection.send(Stream.FILES, reply)
        self.pump()

    async def drain(self) -> None:
        """Finish the calls that have been taken off the link, so that none is half done."""
        while self._job:
            await asyncio.wait([self._job])

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._thread.submit(self._server.close)
            self._thread.shutdown(wait=False)


class Workspaces(Protocol):
    """All that the daemon does with a user's folders."""

    async def plan(self, profile: Profile, launch: Launch, private: Sequence[str]) -> Share | None:
        """`private` lists the daemon's own paths, which must stay hidden too."""

    async def cwd(self, share: Share, wanted: str) -> str: ...

    async def serve(self, share: Share, connection: Connection) -> FileService: ...


class LocalWorkspaces:
    """For a daemon that has its user's rights, and sees the same files."""

    async def plan(self, profile: Profile, launch: Launch, private: Sequence[str]) -> Share | None:
        environments = {*launch.environments, *off_limits.python_environments()}
        hidden = {*launch.private, *private}
        return plan_share(profile, launch.cwd, sorted(hidden), sorted(environments))

    async def cwd(self, share: Share, wanted: str) -> str:
        return share.cwd(wanted)

    async def serve(self, share: Share, connection: Connection) -> FileService:
        return FileService(share.open(), connection)
