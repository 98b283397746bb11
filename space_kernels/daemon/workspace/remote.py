"""One user's workspaces on a system daemon, all reached through that user's file servers.

Each is the user's own process, so nothing from it is trusted, and nothing here opens a path.
"""

import asyncio
import contextlib
import errno
import os
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from msgspec.structs import astuple

from space_kernels.base.text import printable
from space_kernels.daemon.link.connection import Connection
from space_kernels.daemon.storage.formats import AGENT
from space_kernels.daemon.workspace.local import (
    Abandoned,
    Files,
    FileService,
    Tell,
    Wrap,
    again,
    no_answer,
    take_calls,
)
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.streams import LinkError, Stream
from space_kernels.protocol import fileserver
from space_kernels.protocol.fileserver import Answer, Cwd, Locate, Request, Serve, place_of
from space_kernels.workspace import calls
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.shares import Location, Share, Wanted, check_mountable
from space_kernels.workspace.host.view import Server

T = TypeVar("T")
PATIENCE_SECONDS = 30.0
BRIEF_SECONDS = 5.0  # all that a suspend or a resume waits for a server
MOST_SERVERS = 32
_PAUSE_SECONDS = 0.5
_LARGEST_ANSWER = 2**18
_LARGEST_NOTICES = 2**17
_LONGEST_MESSAGE = 2000
_BROKEN = (OSError, LinkError, ValueError)  # which includes running out of time


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._receiver = fileserver.new_inbox()

    @property
    def ended(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    @property
    def has_unsent(self) -> bool:
        return bool(self._writer.transport.get_write_buffer_size())

    def send(self, parts: Sequence[bytes]) -> None:
        self._writer.write(fileserver.framed(parts))

    async def receive(self) -> list[bytes]:
        while (message := self._receiver.next_message()) is None:
            if not (data := await self._reader.read(2**20)):
                raise ConnectionResetError
            self._receiver.inbox += data
        return message

    async def ask(self, request: Request, kind: type[T] | Any) -> T:
        self.send(fileserver.encode(request))
        parts = await self.receive()
        if sum(map(len, parts)) > _LARGEST_ANSWER:
            raise ValueError("the answer is too long")
        answer: Answer[T] = fileserver.decode(parts, Answer[kind])  # type: ignore[valid-type]
        if answer.error:
            raise SpaceKernelsError(*(printable(text[:_LONGEST_MESSAGE]) for text in answer.error))
        if answer.result is None:
            raise ValueError("the answer is empty")
        return answer.result

    def close(self) -> None:
        self._writer.transport.abort()


def _too_old() -> SpaceKernelsError:
    return SpaceKernelsError(
        "Your space-kernels is older than the daemon's, and cannot serve files to its kernels.",
        "Install the same release as the daemon has, then restart your Jupyter server.",
    )


def _lies_within(path: str, folder: str) -> bool:
    plain = "\0" not in path and len(path) <= calls.MAX_PATH and ".." not in PurePath(path).parts
    return plain and PurePath(folder).is_absolute() and PurePath(path).is_relative_to(folder)


class RemoteWorkspaces:
    def __init__(self) -> None:
        self._names: dict[socket.socket, str] = {}  # oldest first
        self._ready: set[socket.socket] = set()
        self._changed = asyncio.Event()

    def add(self, name: str, connection: socket.socket) -> None:
        """Takes over the connection on which a server called."""
        if len(self._names) >= MOST_SERVERS:
            self._drop(next(iter(self._names)))
        connection.setblocking(False)
        self._names[connection] = name
        asyncio.get_running_loop().add_reader(connection, self._hear, connection)

    def _hear(self, server: socket.socket) -> None:
        """A server says one byte, when it is ready for channels."""
        with contextlib.suppress(OSError):
            if len(server.recv(2)) == 1 and server not in self._ready:
                self._ready.add(server)
                self._changed.set()
                return
        self._drop(server)

    def _drop(self, server: socket.socket) -> None:
        asyncio.get_running_loop().remove_reader(server)
        del self._names[server]
        self._ready.discard(server)
        server.close()
        self._changed.set()

    def close(self) -> None:
        for server in list(self._names):
            self._drop(server)

    def _choose(self, wanted: str) -> socket.socket | None:
        """That very server, or else the newest in its place: the user has logged in again."""
        near = [
            server
            for server, name in reversed(self._names.items())
            if place_of(name) == place_of(wanted)
        ]
        best = max(near, key=lambda server: self._names[server] == wanted, default=None)
        return best if best in self._ready else None

    def present(self, name: str) -> bool:
        return self._choose(name) is not None

    async def _open(self, name: str, *, exactly: bool = False) -> Channel:
        """Waits for as long as there is no server."""
        while True:
            while not (server := self._choose(name)) or (exactly and self._names[server] != name):
                self._changed.clear()
                await self._changed.wait()
            ours, theirs = socket.socketpair()
            with theirs:
                try:
                    socket.send_fds(server, [b"."], [theirs.fileno()])
                except OSError:  # it has gone, or has left hundreds unread
                    ours.close()
                    self._drop(server)
                    continue
            return Channel(*await asyncio.open_unix_connection(sock=ours, limit=2**20))

    async def _ask(self, name: str, request: Request, kind: type[T], *, exactly: bool) -> T:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                with contextlib.closing(await self._open(name, exactly=exactly)) as channel:
                    return await channel.ask(request, kind)
        except _BROKEN:
            raise no_answer() from None

    async def locate(self, porter: str, wanted: Wanted) -> Location:
        found = await self._ask(porter, Locate(*astuple(wanted)), Location, exactly=True)
        if not found.real:
            raise _too_old()
        folder = found.home + wanted.cwd[1:] if wanted.cwd.startswith("~") else wanted.cwd
        if not _lies_within(os.path.normpath(folder), found.root):
            raise no_answer()
        check_mountable(PurePath(found.root))
        return found

    async def cwd(self, share: Share, wanted: str) -> str:
        folder = await self._ask(share.porter, Cwd(share, wanted), str, exactly=False)
        if not _lies_within(folder, share.root):
            raise no_answer()
        return folder

    async def open_folders(self, request: Serve) -> Channel:
        """A channel that is ready for workspace calls."""
        channel = await self._open(request.share.porter)
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if await channel.ask(request, int | bool) != request.agent:
                    raise _too_old()
        except BaseException:
            channel.close()
            raise
        return channel

    async def serve(
        self,
        shares: Sequence[Share],
        agent: int,
        connection: Connection,
        tell: Tell,
        wrap: Wrap | None = None,
    ) -> Files:
        """Raises if a server refuses the folder. With no server, the guest's calls wait for one."""
        channel, request = None, Serve(shares[0], tuple(shares[1:]), agent)
        if self.present(request.share.porter):
            with contextlib.suppress(*_BROKEN):
                async with asyncio.timeout(BRIEF_SECONDS):
                    channel = await self.open_folders(request)
        if not wrap:
            return RemoteFiles(self, request, connection, channel, tell)
        server = RemoteServer(self, request, channel, None)
        return FileService(wrap(server), connection, tell, server.abandon)

    @contextlib.asynccontextmanager
    async def visit(self, shares: Sequence[Share]) -> AsyncIterator[Server]:
        request = Serve(shares[0], tuple(shares[1:]), AGENT)
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                channel = await self.open_folders(request)
        except _BROKEN:
            raise no_answer() from None
        with contextlib.closing(RemoteServer(self, request, channel, PATIENCE_SECONDS)) as server:
            yield server


def _notices(part: bytes) -> list[Notice]:
    if len(part) > _LARGEST_NOTICES:
        raise ValueError("the notices are too long")
    found: list[Notice] = fileserver.decode([part], list[Notice]) if part else []
    return found


class RemoteServer:
    """A file server, for a thread that makes one call at a time."""

    def __init__(
        self,
        servers: RemoteWorkspaces,
        request: Serve,
        channel: Channel | None,
        patience: float | None,
    ) -> None:
        self._servers, self._request, self._channel = servers, request, channel
        self._loop, self._patience = asyncio.get_running_loop(), patience
        self._deadline: float | None = None
        self._waiting: asyncio.Timeout | None = None

    def handle(self, call: list[bytes]) -> tuple[list[bytes], list[Notice]]:
        return asyncio.run_coroutine_threadsafe(self._handle(call), self._loop).result()

    async def _handle(self, call: list[bytes]) -> tuple[list[bytes], list[Notice]]:
        deadline = self._deadline or (self._patience and self._loop.time() + self._patience)
        try:
            async with asyncio.timeout_at(deadline) as self._waiting:
                return await self._ask(call)
        except TimeoutError:
            self._hang_up()
            raise Abandoned(no_answer().cause, no_answer().fix) from None
        except SpaceKernelsError as error:  # the folder is no longer there
            notice = Notice("unavailable", self._request.share.root, detail=str(error))
            return [bytes([errno.ENOENT])], [notice]
        finally:
            self._waiting = None

    async def _ask(self, call: list[bytes]) -> tuple[list[bytes], list[Notice]]:
        while True:
            try:
                if not self._channel or self._channel.ended:
                    self._hang_up()
                    self._channel = await self._servers.open_folders(self._request)
                self._channel.send(call)
                call = again(call)
                *reply, notices = await self._channel.receive()
                if self._channel.has_unsent:
                    raise ValueError("the server answers calls that it has not read")
                return reply, _notices(notices)
            except _BROKEN:
                self._hang_up()
                await asyncio.sleep(_PAUSE_SECONDS)

    def abandon(self) -> None:
        self._deadline = self._loop.time() + BRIEF_SECONDS
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(self._deadline)

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._hang_up)


class RemoteFiles:
    """Keeps each call until its reply has come, so that the next server can be asked instead."""

    def __init__(
        self,
        servers: RemoteWorkspaces,
        request: Serve,
        connection: Connection,
        channel: Channel | None,
        tell: Tell,
    ) -> None:
        self._servers, self._request, self._connection = servers, request, connection
        self._channel, self._tell = channel, tell
        self._unanswered: deque[list[bytes]] = deque()
        self._job: asyncio.Task[None] | None = None
        self._heard = 0.0  # when the last reply came, or the wait for one began
        self._closed = False

    @property
    def waiting(self) -> bool:
        absent = not self._channel and not self._servers.present(self._request.share.porter)
        silent = time.monotonic() - self._heard > PATIENCE_SECONDS
        return bool(self._unanswered) and (absent or silent)

    def pump(self) -> None:
        if not self._job and self._take():
            self._job = asyncio.create_task(self._work())

    def _take(self) -> bool:
        if not (self._unanswered or self._closed):
            self._unanswered += take_calls(self._connection)
            self._heard = time.monotonic()
        return bool(self._unanswered) and not self._closed

    async def _work(self) -> None:
        try:
            while self._take():
                try:
                    await self._carry(await self._connected())
                except SpaceKernelsError as error:  # the folder is no longer there
                    self._tell(Notice("unavailable", self._request.share.root, detail=str(error)))
                    while self._unanswered:
                        self._reply([bytes([errno.ENOENT])])
                except _BROKEN:
                    self._hang_up()
                    await asyncio.sleep(_PAUSE_SECONDS)
                await asyncio.sleep(0)  # calls and replies may both be buffered by the thousand
        finally:
            self._job = None
            if self._closed:
                self._hang_up()

    async def _connected(self) -> Channel:
        if not self._channel or self._channel.ended:
            self._hang_up()
            self._channel = await self._servers.open_folders(self._request)
        return self._channel

    async def _carry(self, channel: Channel) -> None:
        for call in self._unanswered:
            channel.send(call)
        self._unanswered = deque(map(again, self._unanswered))  # they may take effect from now on
        while self._unanswered:
            reply = await channel.receive()
            if self._request.agent > 1:
                *reply, notices = reply
                for notice in _notices(notices):
                    self._tell(notice)
            self._reply(reply)
        if channel.has_unsent:  # which would pile up in our memory
            raise ValueError("the server answers calls that it has not read")

    def _reply(self, reply: list[bytes]) -> None:
        self._unanswered.popleft()
        self._heard = time.monotonic()
        self._connection.send(Stream.FILES, reply)

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    async def drain(self) -> None:
        if self._job and not self.waiting:
            await asyncio.wait([self._job], timeout=BRIEF_SECONDS)
        if job := self._job:
            job.cancel()
            await asyncio.wait([job])
            self._job = None  # a task that never began runs no `finally`
            self._hang_up()
        self._connection.put_back_calls(self._unanswered)
        self._unanswered.clear()

    def close(self) -> None:
        self._closed = True
        if self._job:
            grace = 0 if self.waiting else BRIEF_SECONDS
            asyncio.get_running_loop().call_later(grace, self._job.cancel)
        else:
            self._hang_up()
