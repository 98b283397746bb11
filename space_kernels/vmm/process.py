"""A VMM's process. It has its own folder and session, so it can outlive a killed daemon."""

import asyncio
import contextlib
import functools
import os
import re
import signal
import socket
import stat
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from space_kernels.base.pidfd import ends_within
from space_kernels.base.text import last_lines
from space_kernels.base.threads import run_to_its_end
from space_kernels.errors import SpaceKernelsError
from space_kernels.vmm import cgroups

JAIL = "jail"  # in the folder of a jailed VM, where its root was mounted
_RECORD, _CONSOLE = "pid", "console"
_PIPE_SIZE = 2**16
_START_SECONDS = 120


@functools.cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def identity(pid: int) -> str:
    """Unlike a pid alone, this never comes to mean another process."""
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{pid} {started} {_boot()}"


def pid_of(known_as: str) -> int | None:
    """The process with that `identity`: None if it has ended, and 0 if it is from another boot."""
    pid, _, boot = known_as.split(" ") if known_as else ("", "", None)
    if boot != _boot():
        return 0
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return int(pid) if identity(int(pid)) == known_as else None
    return None


def _find(folder: Path) -> tuple[int, int] | None:
    """The pid and a pidfd of the process that was started in `folder`, if it still runs."""
    try:
        record = (folder / _RECORD).read_text()
        pid = int(record.partition(" ")[0])
        handle = os.pidfd_open(pid)
    except (FileNotFoundError, ValueError):
        return _find_by_console(folder / _CONSOLE)
    except OSError:
        return None
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if identity(pid) == record and not ends_within(handle, 0):
            return pid, handle
    os.close(handle)
    return None


def _find_by_console(console: Path) -> tuple[int, int] | None:
    """For a process whose daemon was killed between starting it and recording it."""
    for pid in filter(str.isdigit, os.listdir("/proc") if console.exists() else ()):
        with contextlib.suppress(OSError):
            if console.samefile(f"/proc/{pid}/fd/1"):
                return int(pid), os.pidfd_open(int(pid))
    return None


def end_recorded_process(folder: Path) -> None:
    """End the process that an earlier daemon started in `folder`, if it still runs."""
    if found := _find(folder):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(found[1], signal.SIGKILL)
        ends_within(found[1], 10)
        os.close(found[1])
    cgroups.remove(folder)


async def connect(path: Path) -> socket.socket:
    # Through a descriptor, because the path itself may be too long for a socket address.
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(f"/proc/self/fd/{handle}")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(handle)
    return connection


@dataclass(frozen=True)
class Running:
    pid: int
    handle: int  # a pidfd
    console: int
    child: subprocess.Popen[bytes] | None = None  # None: an earlier daemon started it
    root: int | None = None  # the root of its jail

    def ends_within(self, seconds: int) -> bool:
        return ends_within(self.handle, seconds)

    def end(self, folder: Path) -> None:
        signal.pidfd_send_signal(self.handle, signal.SIGKILL)
        self.release(folder)

    def release(self, folder: Path) -> int | str:
        """Free what it had, once it has ended. Returns its status."""
        status = self.child.wait() if self.child else "unknown"
        for fd in (self.handle, self.console, self.root):
            if fd is not None:
                os.close(fd)
        cgroups.remove(folder)
        return status


def spawn(command: Sequence[str | Path], folder: Path, fds: Sequence[int] = ()) -> Running:
    os.mkfifo(folder / _CONSOLE, 0o600)
    with contextlib.ExitStack() as undo:
        # The process reads its own console too, so the pipe never breaks. Nobody empties it until
        # the end, so a guest that floods it just fills it.
        console = os.open(folder / _CONSOLE, os.O_RDWR | os.O_NONBLOCK)
        undo.callback(os.close, console)
        child = subprocess.Popen(
            command,
            cwd=folder,
            env={},
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,
        )
        undo.callback(child.wait)
        undo.callback(child.kill)
        (folder / _RECORD).write_text(identity(child.pid))
        running = Running(child.pid, os.pidfd_open(child.pid), console, child)
        undo.pop_all()
    return running


class Process:
    def __init__(self, what: Sequence[str | Path] | Running, folder: Path) -> None:
        """`what` is a command to start, or a process that runs already."""
        running = what if isinstance(what, Running) else spawn(what, folder)
        self.folder, self.pid = folder, running.pid
        self._running = running
        self._printed = b""
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int | str] = loop.create_future()

        def reap() -> None:
            loop.remove_reader(running.handle)
            self._read_console()
            self.exited.set_result(running.release(folder))

        loop.add_reader(running.handle, reap)

    @classmethod
    async def start(cls, folder: Path, launch: Callable[[], Running]) -> "Process":
        """`launch` blocks, so it gets a thread, whose namespaces it may change for good."""
        return cls(await run_to_its_end(launch, lambda running: running.end(folder)), folder)

    @classmethod
    def adopt(cls, folder: Path) -> "Process | None":
        """The process that an earlier daemon started in `folder`, if it still runs."""
        if not (folder / _CONSOLE).is_fifo() or not (found := _find(folder)):
            return None
        pid, handle = found
        try:
            root = os.open(f"/proc/{pid}/root", os.O_PATH) if (folder / JAIL).exists() else None
        except OSError:  # it is just ending
            os.close(handle)
            return None
        console = os.open(folder / _CONSOLE, os.O_RDONLY | os.O_NONBLOCK)
        return cls(Running(pid, handle, console, root=root), folder)

    @property
    def is_jailed(self) -> bool:
        return self._running.root is not None

    def _path(self, name: str) -> Path:
        """What the process calls `name`. In a jail it may have put a link there: follow none."""
        if self.exited.done():
            raise ConnectionError(f"it exited with status {self.exited.result()}")
        return Path(f"/proc/self/fd/{self._running.root}" if self.is_jailed else self.folder, name)

    def open(self, name: str, flags: int) -> int:
        """Open a file that the process was given."""
        if not self.is_jailed:
            target = os.readlink(self._path(name))
            return os.open(re.sub("^/proc/self/", f"/proc/{self.pid}/", target), flags)
        handle = os.open(self._path(name), os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise OSError(f"it has replaced the file {name}")
            return os.open(f"/proc/self/fd/{handle}", flags | os.O_NONBLOCK)
        finally:
            os.close(handle)

    def _read_console(self) -> None:
        with contextlib.suppress(BlockingIOError):
            more = os.read(self._running.console, _PIPE_SIZE)
            self._printed = (self._printed + more)[-_PIPE_SIZE:]

    def console_tail(self) -> str:
        if not self.exited.done():
            self._read_console()
        # What follows a panic's first line is registers, which would push the cause out of sight.
        before, panic, after = self._printed.partition(b"Kernel panic")
        return last_lines(before + panic + after.partition(b"\n")[0])

    def cpu_seconds(self) -> float:
        """Of all its threads, the guest's CPUs among them. 0 once it has ended."""
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return 0.0
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_bytes(self) -> int:
        """With the pages that it shares with other VMs. 0 once it has ended."""
        try:
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        except OSError:
            return 0
        return pages * os.sysconf("SC_PAGE_SIZE")

    async def connect(self, name: str) -> socket.socket:
        return await connect(self._path(name))

    async def connect_when_listening(self, name: str) -> socket.socket:
        while True:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return await self.connect(name)
            await asyncio.sleep(0.002)

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """It gives way to other VMs meanwhile. Not by `nice`, which only root could take back."""
        self._schedule(os.SCHED_BATCH, 10)
        try:
            yield
        finally:
            self._schedule(os.SCHED_OTHER, 100)

    def _schedule(self, policy: int, weight: int) -> None:
        if self.exited.done():
            return
        cgroups.set_weight(self.folder, weight)
        for thread in Path(f"/proc/{self.pid}/task").glob("*"):
            with contextlib.suppress(OSError):
                os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))

    def send_signal(self, number: int) -> None:
        if not self.exited.done():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._running.handle, number)

    async def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        await asyncio.shield(self.exited)

    @contextlib.asynccontextmanager
    async def starting(self, name: str, undo: Callable[[], None]) -> AsyncIterator[None]:
        """Whatever goes wrong in the block, the process does not survive it."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                yield
        except BaseException as error:
            await self.kill()
            undo()
            if not isinstance(error, OSError | EOFError):
                raise
            raise SpaceKernelsError(
                f"{name} could not start the VM: {str(error) or 'it did not answer'}.",
                "Run `space-kernels doctor` to check this host.",
                self.console_tail(),
            ) from error
