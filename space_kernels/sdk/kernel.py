"""A handle on one kernel. It belongs to no event loop or thread, so any may use it."""

import asyncio
import contextlib
import functools
import math
import os
import secrets
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ParamSpec, Self, cast

from space_kernels.client.daemon import Client, log, warn_once
from space_kernels.errors import BadInput, SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.provisioner import launch_request, share_request
from space_kernels.sdk import commands, worker
from space_kernels.sdk.commands import AsyncJob, Command, Completed, OnText, Process
from space_kernels.sdk.execution import Execution, OnOutput
from space_kernels.sdk.files import AsyncFiles
from space_kernels.sdk.limits import Profile, Workspace, limits, variables
from space_kernels.sdk.listing import Blocked, Usage
from space_kernels.sdk.managers import BorrowingManager
from space_kernels.sdk.remote import Remote
from space_kernels.sdk.results import Result
from space_kernels.snapshots.manifest import Summary

P = ParamSpec("P")
_MOST_OUTPUT = 10_000_000


@dataclass(frozen=True)
class Snapshot:
    """`size` is the bytes that it added to the store."""

    id: str
    name: str | None
    created: datetime
    size: int


@dataclass(frozen=True)
class Rewound:
    """What an undo or a redo did.

    `cells` has each cell's first line. `files` were put back, and `left` says why others were not.
    `warnings` tell of those, of the network, and of whatever else is not as it was.
    """

    cells: list[str]
    files: list[str]
    left: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Change:
    """One difference between a draft and the host's folder.

    `kind` is "added", "modified" or "deleted". `diff` is None unless both sides are short text.
    With `conflict`, the host has changed the file since, and `apply` will refuse it.
    """

    path: str
    kind: str
    diff: str | None
    conflict: bool


def _rewound(done: calls.Rewound) -> Rewound:
    for warning in done.warnings:
        log.warning("%s", warning)
    return Rewound([cell.line for cell in done.cells], done.files, done.left, done.warnings)


def _snapshot(taken: Summary) -> Snapshot:
    return Snapshot(taken.id, taken.name, datetime.fromtimestamp(taken.created, UTC), taken.stored)


def _reference(snapshot: Snapshot | str) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def _bound(name: str, value: float | None) -> float:
    if value is not None and not (isinstance(value, int | float) and value >= 0):
        raise BadInput(f"`{name}` cannot be {value!r}.", "Give a number from 0 up, or None.")
    return math.inf if value is None else value


class AsyncKernel:
    """Made by `async_start`, `async_attach` and `fork`."""

    def __init__(self, remote: Remote, *, ends_with_us: bool) -> None:
        self._unchecked, self._ends_with_us, self._closed = remote, ends_with_us, False
        self._last_turn: Future[None] | None = None
        self._turns = threading.Lock()
        self._variables: dict[str, str] = {}
        self.files = AsyncFiles(lambda: self._remote)

    def __repr__(self) -> str:
        return f"<AsyncKernel {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.close()

    @property
    def id(self) -> str:
        """What `attach` and the command line know the kernel by."""
        return self._unchecked.id

    @property
    def _remote(self) -> Remote:
        if self._closed:
            raise SpaceKernelsError(
                f"This handle on kernel {self.id} is closed.",
                "Start another kernel, or attach to this one if it lasts.",
            )
        return self._unchecked

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Keeps cells in the order of their calls, across threads and event loops."""
        mine = Future[None]()
        mine.set_running_or_notify_cancel()  # so that a waiter's cancellation does not spread
        with self._turns:
            before, self._last_turn = self._last_turn, mine
        try:
            if before and not before.done():
                await asyncio.wrap_future(before)
            yield
        finally:
            if before:
                before.add_done_callback(lambda _: mine.set_result(None))
            else:
                mine.set_result(None)

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        max_output: int | None = _MOST_OUTPUT,
    ) -> Result:
        """Run a cell, and wake the kernel for it if need be. Its failure is in `Result.error`.

        After `timeout` seconds the cell is interrupted, and the kernel keeps its state.
        `on_output` is given each output as it comes. The result keeps `max_output` characters.
        """
        if not isinstance(code, str):
            raise BadInput(f"A cell cannot be {type(code).__name__}.", "Give its code as a str.")
        seconds, cap = _bound("timeout", timeout), _bound("max_output", max_output)
        async with self._turn():
            if self._remote.has_undo:
                await self._remote.ask(calls.Point(self.id))
            return await Execution(self._remote, seconds, cap, on_output).run(code)

    async def exec(
        self,
        command: Command,
        *,
        input: str | bytes = b"",
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        on_output: OnText | None = None,
        max_output: int | None = _MOST_OUTPUT,
    ) -> Completed:
        """Run a command, beside any cell. A str runs in a shell, and a list does not.

        After `timeout` seconds it is ended with its children. `on_output` is given "stdout" or
        "stderr" and each piece of text as it comes. The result keeps `max_output` characters.
        """
        data, cap = commands.as_bytes(input, "input"), _bound("max_output", max_output)
        process = self._process(command, timeout, cwd=cwd, env=env, user=user)
        return await commands.run(process, data, cap, on_output)

    async def spawn(
        self,
        command: Command,
        *,
        input: str | bytes = b"",
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        max_output: int | None = _MOST_OUTPUT,
    ) -> AsyncJob:
        """Like `exec`, but it returns once the command has begun."""
        data, cap = commands.as_bytes(input, "input"), _bound("max_output", max_output)
        process = self._process(command, timeout, cwd=cwd, env=env, user=user, detached=True)
        return await commands.spawn(process, data, cap)

    def _process(self, command: Command, timeout: float | None, **options: Any) -> Process:
        timeout = None if _bound("timeout", timeout) == math.inf else timeout
        return Process(self._remote, [] if command is None else command, timeout=timeout, **options)

    async def restart(self) -> None:
        """A new process in the same VM, also after a crash. Its disk stays, and commands end."""
        launch = launch_request(self._remote.client, None, os.environ)
        await self._remote.ask(calls.Restart(self.id, launch, True, self._variables))

    async def usage(self) -> Usage:
        """What the kernel and its commands use."""
        return (await worker.ask(self._remote, Usage, "usage"))[0]

    async def forward(self, port: int, host_port: int = 0) -> int:
        """Open a port of the kernel's on the host's 127.0.0.1. Returns the host's port."""
        return await self._remote.ask(calls.Forward(self.id, port, host_port))

    async def allow(self, rule: str) -> None:
        """Let the kernel reach what the rule names, within the limits of its start."""
        await self._remote.ask(calls.EgressRule(self.id, rule, allow=True))

    async def deny(self, rule: str) -> None:
        """Forbid what the rule names, and cut the connections that it covers."""
        await self._remote.ask(calls.EgressRule(self.id, rule, allow=False))

    async def blocked(self) -> list[Blocked]:
        """What the kernel has tried to reach and is still refused, oldest first."""
        return [
            Blocked(datetime.fromtimestamp(e.time, UTC), e.what, e.reason, e.rule, e.allowable)
            for e in await self._remote.ask(calls.EgressDecisions(self.id))
            if e.is_refusal
        ]

    async def interrupt(self) -> None:
        """Interrupt the cell that is running, if one is."""
        await self._remote.interrupt()

    async def state(self) -> calls.State:
        return cast(calls.State, (await self._remote.ask(calls.Describe(self.id))).state)

    async def pause(self) -> None:
        """Freeze the VM, which keeps its memory."""
        await self._remote.ask(calls.Pause(self.id))

    async def suspend(self) -> None:
        """Store the VM, and free its memory."""
        await self._remote.ask(calls.Suspend(self.id))

    async def resume(self) -> None:
        await self._remote.ask(calls.Resume(self.id))

    async def share(self, folder: str | os.PathLike[str], write: bool = False) -> str:
        """Let the kernel read one more of the host's folders. Returns its path in the kernel."""
        remote = self._remote
        return await remote.ask(share_request(remote.client, self.id, folder, write=write))

    async def checkpoint(self, name: str | None = None) -> Snapshot:
        """Take a snapshot. One with a name is not thinned out, and outlives the kernel."""
        return _snapshot(await self._remote.ask(calls.Checkpoint(self.id, name)))

    async def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        found = map(_snapshot, await self._remote.ask(calls.Snapshots(self.id)))
        return sorted(found, key=lambda snapshot: snapshot.created)

    async def forget(self, snapshot: Snapshot | str) -> None:
        """Delete one of this kernel's snapshots."""
        found = await self._remote.ask(calls.Snapshots(self.id))
        named = [each.id for each in found if each.name == snapshot]
        await self._remote.ask(calls.Forget(named[-1] if named else _reference(snapshot)))

    async def rollback(self, snapshot: Snapshot | str, *, files: bool = False) -> str:
        """Return to a snapshot, or its id or name. The id that this returns undoes it.

        With `files`, those that the kernel has changed since go back too. That needs `undo`.
        """
        if files:
            _rewound(done := await self._remote.ask(calls.Rewind(self.id, _reference(snapshot))))
            before = done.before
        else:
            before = await self._remote.ask(calls.Rollback(self.id, _reference(snapshot)))
        self._unchecked.rolled_back = True
        return before

    async def undo(self) -> Rewound:
        """Take back the last cell: variables, processes, the kernel's disk, and your files."""
        return _rewound(await self._remote.ask(calls.Undo(self.id)))

    async def redo(self) -> Rewound:
        """Take back the last `undo`, if no cell has run since."""
        return _rewound(await self._remote.ask(calls.Redo(self.id)))

    async def changes(self) -> list[Change]:
        """How the kernel's draft differs from the host's folder."""
        found = await self._remote.ask(calls.Changes(self.id))
        return [Change(each.path, each.kind, each.diff, each.conflict) for each in found]

    async def apply(self, *paths: str | os.PathLike[str]) -> list[str]:
        """Write the draft to the host, or just these files and folders. Returns what it wrote.

        A file that the host has changed since is refused, with an error after the rest are written.
        """
        applied = await self._remote.ask(calls.Apply(self.id, [os.fspath(each) for each in paths]))
        if warning := applied.warning():
            log.warning("%s", warning)
        if refusal := applied.refusal():
            raise refusal
        return applied.paths

    async def fork(
        self,
        count: int = 1,
        *,
        snapshot: Snapshot | str | None = None,
        lasting: bool = False,
        draft: bool = False,
    ) -> "list[AsyncKernel]":
        """Independent copies, as of now or of `snapshot`. They share this kernel's workspace.

        With `draft`, each keeps its writes to itself, even if this kernel does not.
        """
        client = self._remote.client
        source = None if snapshot is None else _reference(snapshot)
        call = self._remote.ask(calls.Fork(self.id, source, count, draft=draft))
        forking, forks = asyncio.ensure_future(call), []
        try:
            # The daemon carries on if we are cancelled, and nobody else would end what it makes.
            forks = [Remote(client, each) for each in await asyncio.shield(forking)]
            for fork in forks:
                await fork.attach(calls.Attach(fork.id))
                await fork.ask(calls.Mark(fork.id, lasting))
        except BaseException:
            with contextlib.suppress(SpaceKernelsError):
                for fork in forks or [Remote(client, each) for each in await forking]:
                    await fork.stop()
            raise
        return [AsyncKernel(fork, ends_with_us=not lasting) for fork in forks]

    def manager(self) -> BorrowingManager:
        """A kernel manager for nbclient's `km`. The kernel and its state outlast the notebook."""
        return BorrowingManager(self._remote)

    async def detach(self) -> str:
        """Close this handle, and let the kernel outlast it. Returns the id to attach by."""
        if self._ends_with_us:
            await self._remote.ask(calls.Mark(self.id, lasting=True))
            self._ends_with_us = False
        await self.close()
        return self.id

    async def close(self) -> None:
        """End the kernel, unless it is lasting or this handle only attached to it."""
        if self._ends_with_us:
            await self.stop()
        self._closed = True
        self._unchecked.detach()

    async def stop(self) -> None:
        """End the kernel, whoever started it."""
        self._closed, self._ends_with_us = True, False
        await self._unchecked.stop()


class Opening(Coroutine[Any, Any, AsyncKernel]):
    """A coroutine that gives an `AsyncKernel`, and also serves `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, AsyncKernel]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, AsyncKernel]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *raised: Any) -> Any:
        return self._coroutine.throw(*raised)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> AsyncKernel:
        self._kernel = await self._coroutine
        return self._kernel

    async def __aexit__(self, *raised: object) -> None:
        await self._kernel.close()


def _opening(function: Callable[P, Coroutine[Any, Any, AsyncKernel]]) -> Callable[P, Opening]:
    @functools.wraps(function)
    def opening(*arguments: P.args, **options: P.kwargs) -> Opening:
        return Opening(function(*arguments, **options))

    return opening


@_opening
async def async_start(
    profile: str | Profile = "python",
    *,
    name: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    allow: Sequence[str] | None = None,
    deny: Sequence[str] = (),
    workspace: Workspace | None = None,
    package_index: bool = False,
    lasting: bool = False,
    undo: bool | None = None,
) -> AsyncKernel:
    """Start a kernel in a microVM, with `cwd` or else the current folder as its workspace.

    `allow`, `deny` and `workspace` can only narrow the profile. `allow` replaces all that it
    allows, its package index too unless `package_index` is set. A kernel that is not `lasting`
    ends with its handle or this process. With `undo`, each cell can be taken back.
    `name` then serves as its id does, and `env` holds variables for its cells and commands.
    """
    narrowed = limits(allow, deny, workspace, package_index)
    remote = Remote(Client(), str(uuid.uuid4()))
    key, launch = secrets.token_hex(16), launch_request(remote.client, cwd, os.environ)
    named, settings = ("", profile._settings) if isinstance(profile, Profile) else (profile, None)
    start = calls.Start(remote.id, key, named, launch, lasting, limits=narrowed, undo=undo)
    start.name, start.variables, start.settings = name, variables(env), settings
    if warning := (await remote.attach(start)).warning:
        warn_once(warning)
    kernel = AsyncKernel(remote, ends_with_us=not lasting)
    kernel._variables = start.variables
    return kernel


@_opening
async def async_attach(kernel_id: str) -> AsyncKernel:
    """A handle on a kernel that exists, by its id, name or notebook. Closing it leaves it be."""
    client = Client()
    described = await client.async_ask(calls.Describe(kernel_id))
    remote = Remote(client, described.id)
    remote.has_undo = described.undo is True
    remote.connection = await remote.ask(calls.Connection(remote.id))
    return AsyncKernel(remote, ends_with_us=False)
