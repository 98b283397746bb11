"""The daemon's side of a page server: starts it, answers it, and replaces it if it dies."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import msgspec

from space_kernels.base.pidfd import ends_within
from space_kernels.base.tasks import Job, explain, spawn
from space_kernels.errors import SpaceKernelsError
from space_kernels.pager import protocol
from space_kernels.pager.protocol import Files, Region
from space_kernels.snapshots.bucket import Outage
from space_kernels.snapshots.store import Store
from space_kernels.vmm.base import FAULTS_SOCKET

_MOST_RESTARTS, _MOST_TRIES = 10, 3
_ANSWER_SECONDS, _OUTAGE_SECONDS, _LONGEST_RETRY_SECONDS = 60, 2, 600
log = logging.getLogger(__name__)


class PageServers:
    """The process that forks them."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def prepare(self) -> socket.socket:
        if not self._running or self._running[0].poll() is not None:
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "space_kernels.pager.main"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            ours.setblocking(False)
            self._running = process, ours
        return self._running[1]

    def launch(self, files: Files) -> socket.socket:
        """Gives the channel to the new server, which reads as closed if none could start."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self.prepare(), [protocol.FILES], [theirs.fileno(), *files])
        ours.setblocking(False)
        return ours

    def close(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            channel.close()
            process.kill()
            process.wait()


def _open_socket(folder: int, name: str, kind: int, *, listen: bool) -> socket.socket:
    """Through a descriptor, because the folder's path may be too long for a socket address."""
    opened = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    try:
        (opened.bind if listen else opened.connect)(f"/proc/self/fd/{folder}/{name}")
        if listen:
            opened.listen()
    except OSError:
        opened.close()
        raise
    return opened


async def _receive_fds(channel: socket.socket, count: int) -> tuple[bytes, Sequence[int]]:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(channel, readable.set)
    try:
        await asyncio.wait_for(readable.wait(), _ANSWER_SECONDS)
    finally:
        loop.remove_reader(channel)
    return socket.recv_fds(channel, 2**16, count)[:2]


class Pager:
    """Of one VM, until that has all of its memory."""

    def __init__(
        self,
        servers: PageServers,
        store: Callable[[], Store],
        snapshot: str,
        warn: Callable[[str], None],
    ) -> None:
        self._servers, self._store, self._warn = servers, store, warn
        self.snapshot: str | None = snapshot  # None once the VM needs it no more
        self.failure: SpaceKernelsError | None = None  # for which it ended the VM
        self._id = snapshot
        self._held = contextlib.ExitStack()
        self._channel: socket.socket | None = None
        self._watch: asyncio.Task[None] | None = None
        self._fetch = Job(f"Fetching snapshot {snapshot}", self._fetch_all, _LONGEST_RETRY_SECONDS)
        self._is_fetched = False
        self._tries: Counter[bytes] = Counter()
        self._warned: set[type] = set()

    def _hold(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    @contextlib.asynccontextmanager
    async def starting(self, folder: Path, job: protocol.Job) -> AsyncIterator[None]:
        """The block starts a Firecracker there, which cannot finish loading without the server."""
        try:
            place = self._hold(os.open(folder, os.O_RDONLY))
            with _open_socket(place, FAULTS_SOCKET, socket.SOCK_STREAM, listen=True) as listener:
                meeting = asyncio.create_task(self._meet(listener, place, job))
                try:
                    yield
                    await meeting
                finally:
                    meeting.cancel()
                    await asyncio.gather(meeting, return_exceptions=True)
        except BaseException as error:
            await self.close()
            if self.failure and isinstance(error, Exception):
                raise self.failure from None
            raise

    async def _meet(self, listener: socket.socket, folder: int, job: protocol.Job) -> None:
        with (await asyncio.get_running_loop().sock_accept(listener))[0] as vmm:
            peer = vmm.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            vm = self._hold(os.pidfd_open(struct.unpack("3i", peer)[0]))
            try:
                description, fds = await _receive_fds(vmm, 1)
                (faults,) = map(self._hold, fds)
                regions = msgspec.json.decode(description, type=list[Region])
                stored, pending = (self._hold(os.memfd_create("pager")) for _ in range(2))
                os.write(
                    stored, msgspec.msgpack.encode(msgspec.structs.replace(job, regions=regions))
                )
                later = _open_socket(folder, protocol.SOCKET, socket.SOCK_SEQPACKET, listen=True)
                files = Files(stored, pending, faults, vm, folder, self._hold(later.detach()))
            except Exception as error:
                self._end_vm(vm, explain(error))
                raise
        self._begin(files, self._servers.launch(files))

    async def adopt(self, folder: Path) -> bool:
        """Take over the last daemon's server. False if that is dead, and so the VM is lost."""
        place = self._hold(os.open(folder, os.O_RDONLY))
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            channel = _open_socket(place, protocol.SOCKET, socket.SOCK_SEQPACKET, listen=False)
            self._held.callback(channel.close)
            if fds := (await _receive_fds(channel, len(Files._fields)))[1]:
                self._begin(Files(*map(self._hold, fds)), channel)
                return True
        await self.close()
        return not (folder / protocol.SOCKET).exists()

    def _begin(self, files: Files, channel: socket.socket) -> None:
        self._channel = self._held.enter_context(channel)
        self._watch = spawn("Watching a page server", self._supervise(files))
        self._fetch.soon()

    async def _supervise(self, files: Files) -> None:
        try:
            for _ in range(_MOST_RESTARTS):
                await self._answer_server()
                is_needed = os.access(protocol.SOCKET, os.F_OK, dir_fd=files.folder)
                if ends_within(files.vm, 0) or not is_needed:
                    break
                log.warning("The page server of snapshot %s died, and is replaced.", self._id)
                self._channel = self._held.enter_context(self._servers.launch(files))
                if self._is_fetched:
                    self._tell(protocol.FILL)
            else:
                raise SpaceKernelsError("Its page server kept dying.", "See the daemon's log.")
        except Exception as error:
            self._end_vm(files.vm, explain(error))
        self._release()

    async def _answer_server(self) -> None:
        """Returns once it has ended."""
        loop = asyncio.get_running_loop()
        assert self._channel
        with contextlib.suppress(ConnectionError):
            while message := await loop.sock_recv(self._channel, protocol.LONGEST_MESSAGE):
                try:
                    await self._provide(message[1:])
                except SpaceKernelsError as error:
                    if message.startswith(protocol.NEEDED):
                        raise
                    self._warn_once(
                        error,
                        "Part of this kernel's memory could not be loaded. If it is touched, the "
                        "kernel stops, so write what you need to files now.",
                    )

    async def _provide(self, chunk: bytes) -> None:
        while True:
            try:
                await asyncio.to_thread(lambda: self._store().provide(self._id, chunk))
                break
            except Outage as error:  # ending the VM would lose what it has done since
                self._warn_once(error, "This kernel waits for part of its memory.")
                await asyncio.sleep(_OUTAGE_SECONDS)
        self._tries[chunk] += 1
        if self._tries[chunk] > _MOST_TRIES:
            raise SpaceKernelsError(
                f"The page server cannot read the chunk {chunk.hex()}.", "Was the store moved?"
            )
        self._tell(protocol.RETRY)

    async def _fetch_all(self) -> None:
        await asyncio.to_thread(lambda: self._store().fetch(self._id))
        self._is_fetched = True
        self._tell(protocol.FILL)

    def _tell(self, message: bytes) -> None:
        if self._channel:
            with contextlib.suppress(ConnectionError):  # the next server is told
                self._channel.send(message)

    def _warn_once(self, error: SpaceKernelsError, text: str) -> None:
        if type(error) not in self._warned:
            self._warned.add(type(error))
            log.warning("Snapshot %s: %s", self._id, error)
            self._warn(f"{text} {error}")

    def _end_vm(self, vm: int, failure: SpaceKernelsError) -> None:
        self.failure = failure
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(vm, signal.SIGKILL)

    def _release(self) -> None:
        self.snapshot = self._channel = None
        self._fetch.cancel()
        self._held.close()

    async def close(self) -> None:
        """The server ends with its VM, and runs on if that does."""
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])
        self._release()
