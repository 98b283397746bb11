"""Gives a kernel its workspace, and serves the guest's calls on it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

from space_kernels.base import threads
from space_kernels.daemon.link.connection import Connection
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.streams import Stream
from space_kernels.workspace.calls import HEADER, repeated
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.shares import Location, Share, Wanted, locate
from space_kernels.workspace.host.view import Server, View, open_server

T = TypeVar("T")
Tell = Callable[[Notice], None]
Wrap = Callable[[Server], Server]
_Replies = list[tuple[list[bytes], list[Notice]]]
PATIENCE_SECONDS = 30.0
_CALLS_AT_ONCE = 4
_LOOK_AGAIN_SECONDS = 5
_LARGEST_BACKLOG = 8 * 2**20
_threads = threads.without_queue("folder")  # apart from those that the daemon awaits at its end


def no_answer() -> SpaceKernelsError:
    return SpaceKernelsError(
        "The process that serves your files to your kernels gave no usable answer.",
        "Check that the folder's disk responds, then restart your Jupyter server.",
    )


def again(call: list[bytes]) -> list[bytes]:
    """The call, marked as one that may have taken effect."""
    return repeated(call) if call and len(call[0]) == HEADER.size else call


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


class Abandoned(SpaceKernelsError):
    """A server has given up on a call, which may have taken effect."""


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

    def __init__(
        self,
        server: Server,
        connection: Connection,
        tell: Tell,
        abandon: Callable[[], None] = lambda: None,
    ) -> None:
        """`abandon` makes a server that could wait for ever raise Abandoned before long."""
        self._server, self._connection, self._tell = server, connection, tell
        self._abandon = abandon
        self._thread = ThreadPoolExecutor(1)
        self._job: asyncio.Future[_Replies] | None = None
        self._calls: list[list[bytes]] = []
        self._began, self._closed = 0.0, False

    @property
    def waiting(self) -> bool:
        return bool(self._job) and time.monotonic() - self._began > PATIENCE_SECONDS

    def pump(self) -> None:
        if self._job or self._closed:
            return
        if calls := take_calls(self._connection):
            self._calls, self._began = calls, time.monotonic()
            work = self._thread.submit(lambda: [self._server.handle(call) for call in calls])
            self._job = asyncio.wrap_future(work)
            self._job.add_done_callback(self._answer)

    def _answer(self, job: asyncio.Future[_Replies]) -> None:
        if isinstance(job.exception(), Abandoned):
            if job is self._job:
                self._give_up()
        elif job is self._job:
            self._job = None
            for reply, notices in job.result():
                for notice in notices:
                    self._tell(notice)
                self._connection.send(Stream.FILES, reply)
            self.pump()

    async def drain(self) -> None:
        while self._job and not self.waiting:
            await asyncio.wait([self._job], timeout=_LOOK_AGAIN_SECONDS)
        if self._job:  # a folder that hangs must not keep the kernel from being saved
            self._give_up()

    def _give_up(self) -> None:
        self._job = None
        self._connection.put_back_calls(map(again, self._calls))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._abandon()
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

    async def locate(self, porter: str, wanted: Wanted) -> Location: ...

    async def cwd(self, share: Share, wanted: str) -> str: ...

    async def serve(
        self,
        shares: Sequence[Share],
        agent: int,
        connection: Connection,
        tell: Tell,
        wrap: Wrap | None = None,
    ) -> Files: ...

    def visit(self, shares: Sequence[Share]) -> contextlib.AbstractAsyncContextManager[Server]:
        """For the daemon's own calls, from a thread."""


async def _in_folder(folder: str, work: Callable[[], T]) -> T:
    """A user's folder may be on a disk that hangs."""
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await asyncio.get_running_loop().run_in_executor(_threads, work)
    except TimeoutError:
        raise SpaceKernelsError(
            f"The folder {folder} did not answer within {PATIENCE_SECONDS:g} s.",
            "Check its disk or its file server.",
        ) from None


class LocalWorkspaces:
    """For a daemon that has its user's rights, and sees the same files."""

    async def locate(self, porter: str, wanted: Wanted) -> Location:
        return await _in_folder(wanted.cwd, partial(locate, wanted))

    async def cwd(self, share: Share, wanted: str) -> str:
        if wanted == share.root == share.on_host:
            return wanted
        return await _in_folder(wanted, partial(share.cwd, wanted))

    async def serve(
        self,
        shares: Sequence[Share],
        agent: int,
        connection: Connection,
        tell: Tell,
        wrap: Wrap | None = None,
    ) -> Files:
        server = await _in_folder(shares[0].on_host, partial(open_server, shares, agent))
        return FileService(wrap(server) if wrap else server, connection, tell)

    @contextlib.asynccontextmanager
    async def visit(self, shares: Sequence[Share]) -> AsyncIterator[Server]:
        with contextlib.closing(await _in_folder(shares[0].on_host, partial(View, shares))) as view:
            yield view
