"""A VMM's process: started in its own folder and session, and never left behind."""

import asyncio
import contextlib
import os
import select
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.text import last_lines

_RECORD = "pid"
_PIPE_SIZE = 2**16
_START_SECONDS = 120


def _identity(pid: int) -> str:
    """Unlike a pid alone, this never comes to mean another process."""
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{pid} {started} {Path('/proc/sys/kernel/random/boot_id').read_text()}"


def end_recorded_process(folder: Path) -> None:
    """End the process that an earlier daemon started in `folder`, if it still runs."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, ValueError):
        record = (folder / _RECORD).read_text()
        pid = int(record.partition(" ")[0])
        handle = os.pidfd_open(pid)
        try:
            if _identity(pid) == record:
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                select.select([handle], [], [], 10)
        finally:
            os.close(handle)


async def connect(path: Path) -> socket.socket:
    # Through a descriptor, because the path itself may be too long for a socket address.
    handle = os.open(path, os.O_PATH)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(f"/proc/self/fd/{handle}")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(handle)
    return connection


class Process:
    def __init__(
        self, command: Sequence[str | Path], folder: Path, fds: Sequence[int] = ()
    ) -> None:
        self.folder = folder
        # Nobody reads the console until the end, so a guest that floods it just fills the pipe.
        self._console, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._printed = b""
        try:
            self._child = subprocess.Popen(
                command,
                cwd=folder,
                env={},
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                start_new_session=True,
            )
        except OSError:
            os.close(self._console)
            raise
        finally:
            os.close(writer)
        self.pid = self._child.pid
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = loop.create_future()
        handle = os.pidfd_open(self.pid)

        def reap() -> None:
            loop.remove_reader(handle)
            os.close(handle)
            self._read_console()
            os.close(self._console)
            self.exited.set_result(self._child.wait())

        loop.add_reader(handle, reap)
        try:
            (folder / _RECORD).write_text(_identity(self.pid))
        except OSError:
            self._child.kill()
            raise

    def _read_console(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._printed = (self._printed + os.read(self._console, _PIPE_SIZE))[-_PIPE_SIZE:]

    def console_tail(self) -> str:
        if not self.exited.done():
            self._read_console()
        # What follows a panic's first line is registers, which would push the cause out of sight.
        before, panic, after = self._printed.partition(b"Kernel panic")
        return last_lines(before + panic + after.partition(b"\n")[0])

    async def connect_when_listening(self, name: str) -> socket.socket:
        while not self.exited.done():
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return await connect(self.folder / name)
            await asyncio.sleep(0.002)
        raise ConnectionError(f"it exited with status {self.exited.result()}")

    async def kill(self) -> None:
        self._child.kill()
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
