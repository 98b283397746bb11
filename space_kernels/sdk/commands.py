"""Commands that run in a kernel's VM, beside its cells."""

import asyncio
import codecs
import contextlib
import inspect
import os
import secrets
import shlex
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from space_kernels.errors import BadInput, SpaceKernelsError
from space_kernels.sdk import worker
from space_kernels.sdk.remote import Remote
from space_kernels.sdk.worker import PIECE, Count, Nothing

Command = str | Sequence[str | os.PathLike[str]]
Stream = Literal["stdout", "stderr"]
OnText = Callable[[Stream, str], object]
OnBytes = Callable[[Stream, bytes], object]
_STREAMS: dict[int, Stream] = {1: "stdout", 2: "stderr"}
_MOST_NOTICES = 100
_LONGEST_COMMAND = 2**18  # of its JSON, which shares a message with a piece of input


@dataclass(frozen=True)
class Completed:
    """`exit_code` is minus the signal's number if one ended the command, as after a timeout.

    `notices` are what a cell would be told, such as of a blocked request. They are logged too.
    """

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool
    notices: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class _Progress(msgspec.Struct):
    offset: Count
    pieces: list[tuple[Literal[1, 2], Count]] = []
    exit_code: Annotated[int, msgspec.Meta(ge=-255, le=255)] | None = None
    timed_out: bool = False


def _plain(command: Command | None) -> list[str] | str | None:
    if command is None or isinstance(command, str):
        return command
    words = command if isinstance(command, Sequence) else ()
    if not (words and all(isinstance(each, str | os.PathLike) for each in words)):
        raise BadInput("That is no command.", "Give a str for a shell, or a list of arguments.")
    return [os.fspath(each) for each in words]


class Process:
    """One command, in bytes. With no command it is a shell, and with a `size` it has a terminal."""

    def __init__(
        self,
        remote: Remote,
        command: Command | None,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        size: tuple[int, int] | None = None,
        detached: bool = False,
        is_step: bool = True,
    ) -> None:
        self._remote, self._id, plain = remote, secrets.token_hex(8), _plain(command)
        where = {"cwd": os.fspath(cwd or "."), "env": dict(env or {}), "user": user}
        self._start: dict[str, Any] = {"command": plain, **where, "size": size}
        self._start |= {"timeout": timeout, "detached": detached}
        words = [*(plain if isinstance(plain, list) else [plain or ""]), *(env or {})]
        words += (env or {}).values()
        if not all(isinstance(each, str) and "\0" not in each for each in words):
            raise BadInput("A command and its variables must be text with no NUL.", "Correct them.")
        if sum(len(ascii(each)) for each in words) > _LONGEST_COMMAND // 2:
            raise BadInput("The command is over 128 KiB long.", "Give that as its `input`.")
        line = shlex.join(plain) if isinstance(plain, list) else plain or "shell"
        self._step = f"$ {line}" if is_step else ""
        self._offset = self._input_offset = 0
        self.exit_code: int | None = None
        self.timed_out = self.has_gap = False
        self.notices: list[str] = []

    def _tell(self, notice: str) -> None:
        if notice not in self.notices and len(self.notices) < _MOST_NOTICES:
            self.notices.append(notice)
            worker.warn(notice)

    async def begin(self, data: bytes, *, ends: bool, wait: bool) -> list[tuple[Stream, bytes]]:
        """`data` is the first of its input, and at most a PIECE."""
        self._input_offset = len(data)
        start = self._start | {"input_ends": ends}
        return await self._poll(data, wait=wait, start=start, step=self._step)

    async def read(self) -> list[tuple[Stream, bytes]]:
        """Waits a while for more output. Once there is none to come, `exit_code` is set."""
        return await self._poll(b"", wait=True, watching=bool(self._start["size"]))

    async def _poll(self, data: bytes, **options: Any) -> list[tuple[Stream, bytes]]:
        options |= {"job": self._id, "offset": self._offset, "tell": self._tell}
        found, data = await worker.ask(self._remote, _Progress, "poll", data, **options)
        if found.offset < self._offset or sum(size for _, size in found.pieces) != len(data):
            raise worker.malformed()
        self.has_gap |= found.offset > self._offset
        self._offset, pieces, at = found.offset + len(data), [], 0
        for stream, size in found.pieces:
            pieces.append((_STREAMS[stream], data[at : (at := at + size)]))
        self.exit_code, self.timed_out = found.exit_code, found.timed_out
        return pieces

    async def write(self, data: bytes, *, ends: bool = False) -> None:
        for at in range(0, len(data) or 1, PIECE):
            piece, offset = data[at : at + PIECE], self._input_offset
            request: dict[str, Any] = {"job": self._id, "offset": offset}
            request["ends"] = ends and at + PIECE >= len(data)
            while True:
                taken, _ = await worker.ask(self._remote, _Progress, "input", piece, **request)
                if taken.offset >= offset + len(piece):
                    break
            self._input_offset += len(piece)

    async def resize(self, rows: int, columns: int) -> None:
        await worker.ask(self._remote, Nothing, "resize", job=self._id, size=[rows, columns])

    async def kill(self, number: int = signal.SIGKILL) -> None:
        await worker.ask(self._remote, Nothing, "signal", job=self._id, number=int(number))

    async def abandon(self) -> None:
        """For a caller that is being cancelled, perhaps at each of its awaits."""

        async def kill() -> None:
            with contextlib.suppress(SpaceKernelsError):
                await self.kill()

        if self.exit_code is None:
            _abandoning.add(task := asyncio.ensure_future(kill()))
            task.add_done_callback(_abandoning.discard)
            await asyncio.shield(task)


_abandoning: set["asyncio.Future[None]"] = set()  # an event loop keeps only weak references


class _Text:
    """Keeps the first `cap` characters of a command's two streams together."""

    def __init__(self, cap: float, on_output: OnText | None) -> None:
        self._room, self._on_output, self.is_cut = cap, on_output, False
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("replace") for stream in _STREAMS.values()}
        self._kept: dict[Stream, list[str]] = {stream: [] for stream in self._decoders}

    async def add(self, pieces: list[tuple[Stream, bytes]], *, final: bool = False) -> None:
        for stream, data in pieces:
            if text := self._decoders[stream].decode(data, final):
                self.is_cut |= len(text) > self._room
                if kept := text[: int(min(self._room, len(text)))]:
                    self._kept[stream].append(kept)
                    self._room -= len(kept)
                if self._on_output and inspect.isawaitable(told := self._on_output(stream, text)):
                    await told

    async def completed(self, process: Process) -> Completed:
        assert process.exit_code is not None
        await self.add([(stream, b"") for stream in self._kept], final=True)
        stdout, stderr = map("".join, self._kept.values())
        is_cut = self.is_cut or process.has_gap
        return Completed(
            process.exit_code, stdout, stderr, process.timed_out, is_cut, process.notices
        )


def as_bytes(data: object, name: str) -> bytes:
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise BadInput(f"`{name}` cannot be {type(data).__name__}.", "Give a str or bytes.")
    return data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)


async def run(process: Process, input: bytes, cap: float, on_output: OnText | None) -> Completed:
    text, feeding = _Text(cap, on_output), None
    try:
        is_whole = len(input) <= PIECE
        await text.add(await process.begin(input[:PIECE], ends=is_whole, wait=is_whole))
        if not is_whole:
            feeding = asyncio.ensure_future(process.write(input[PIECE:], ends=True))
        while process.exit_code is None:
            await text.add(await process.read())
            if feeding and feeding.done():
                feeding.result()
    except BaseException:  # cancelled, Ctrl-C, or a fault in on_output
        await process.abandon()
        raise
    finally:
        if feeding and not feeding.cancel():
            feeding.exception()
    return await text.completed(process)


class AsyncJob:
    """A command that runs on by itself, until its kernel ends or is restarted."""

    def __init__(self, process: Process, cap: float) -> None:
        self._process, self._text = process, _Text(cap, None)

    async def _begin(self, input: bytes) -> None:
        is_whole = len(input) <= PIECE
        await self._text.add(await self._process.begin(input[:PIECE], ends=is_whole, wait=False))
        if not is_whole:
            await self._process.write(input[PIECE:], ends=True)

    async def wait(self, timeout: float | None = None) -> Completed:
        """Raises TimeoutError after `timeout` seconds, and the job runs on.

        Of what it prints while nobody waits, the last MiB is kept.
        """
        async with asyncio.timeout(timeout):
            while self._process.exit_code is None:
                await self._text.add(await self._process.read())
        return await self._text.completed(self._process)

    async def kill(self, signal: int = signal.SIGKILL) -> None:
        """Send a signal to the command and its children."""
        await self._process.kill(signal)


async def spawn(process: Process, input: bytes, cap: float) -> AsyncJob:
    await (job := AsyncJob(process, cap))._begin(input)
    return job
