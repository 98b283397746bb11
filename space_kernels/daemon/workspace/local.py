"""Gives a kernel its workspace, and serves the guest's calls on it."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from space_kernels.config.settings import Profile
from space_kernels.daemon.link.connection import Connection
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.streams import Stream
from space_kernels.workspace.host.server import WorkspaceServer
from space_kernels.workspace.host.shares import Location, locate
from space_kernels.workspace.host.shares import Share as Share

_CALLS_AT_ONCE = 4
_LOOK_AGAIN_SECONDS = 5
_LARGEST_BACKLOG = 8 * 2**20


@dataclass(frozen=True)
class Launch:
    """What a client supplies with each start and restart."""

    cwd: str
    env: Mapping[str, str]
    private: list[str]
    environments: list[str]
    porter: str = ""


def no_answer() -> SpaceKernelsError:
    return SpaceKernelsError(
        "The process that serves your files to your kernels gave no usable answer.",
        "Check that the folder's disk responds, then restart your Jupyter server.",
    )


def share_of(profile: Profile, location: Location, porter: str = "") -> Share:
    writable = profile.workspace == "rw"
    return Share(location.root, writable, profile.workspace_show, location.conceal, porter=porter)


def take_calls(connection: Connection) -> list[list[bytes]]:
    """A few at a time, and none while the guest leaves its replies unread."""
    calls: list[list[bytes]] = []
    while (
        len(calls) < _CALLS_AT_ONCE
        and connection.endpoint.backlog(Stream.FILES) < _LARGEST_BACKLOG
        and (call := connection.receive(Stream.FILES)) is not None
    ):
        calls.append(call)
    return calls


class Files(Protocol):
    """Answers one guest's workspace calls, in order."""

    @property
    def waiting(self) -> bool:
        """Whether the guest waits for a call that nobody is there to answer."""

    def pump(self) -> None: ...

    async def drain(self) -> None:
        """Afterwards every call is either answered or on the link, where a snapshot keeps it."""

    def close(self) -> None: ...


class FileService:
    """Answers in order, on a thread of its own, so that a slow disk stalls only this kernel."""

    waiting = False

    def __init__(self, server: WorkspaceServer, connection: Connection) -> None:
        self._server, self._connection = server, connection
        self._thread = ThreadPoolExecutor(1)
        self._job: asyncio.Future[list[list[bytes]]] | None = None
        self._closed = False

    def pump(self) -> None:
        if self._job or self._closed:
            return
        if calls := take_calls(self._connection):
            work = self._thread.submit(lambda: [self._server.handle(call) for call in calls])
            self._job = asyncio.wrap_future(work)
            self._job.add_done_callback(self._answer)

    def _answer(self, job: asyncio.Future[list[list[bytes]]]) -> None:
        self._job = None
        for reply in job.result():
            self._connection.send(Stream.FILES, reply)
        self.pump()

    async def drain(self) -> None:
        while self._job:
            await asyncio.wait([self._job])

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._thread.submit(self._server.close)
            self._thread.shutdown(wait=False)


async def unless_abandoned(work: Coroutine[Any, Any, None], files: Files | None) -> None:
    """For work that holds a kernel's turn, and that the guest cannot do without its files."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_LOOK_AGAIN_SECONDS))[0]:
            if files and files.waiting:
                raise no_answer()
    finally:
        task.cancel()
    await task


class Workspaces(Protocol):
    """All that the daemon does with a user's folders."""

    async def plan(self, profile: Profile, launch: Launch, private: Sequence[str]) -> Share | None:
        """`private` lists the daemon's own paths, which must stay hidden too."""

    async def cwd(self, share: Share, wanted: str) -> str: ...

    async def serve(self, share: Share, connection: Connection) -> Files: ...


class LocalWorkspaces:
    """For a daemon that has its user's rights, and sees the same files."""

    async def plan(self, profile: Profile, launch: Launch, private: Sequence[str]) -> Share | None:
        if profile.workspace == "none":
            return None
        hidden, project = [*launch.private, *private], profile.workspace_root == "project"
        return share_of(profile, locate(launch.cwd, hidden, launch.environments, project=project))

    async def cwd(self, share: Share, wanted: str) -> str:
        return share.cwd(wanted)

    async def serve(self, share: Share, connection: Connection) -> Files:
        return FileService(share.open(), connection)
