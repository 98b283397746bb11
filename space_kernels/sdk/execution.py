"""One cell's way from the caller to its result. Whatever the kernel does, a timeout bounds it."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbformat import NotebookNode

from space_kernels.errors import SpaceKernelsError, Unreachable
from space_kernels.link.jupyter import Message, json_object
from space_kernels.protocol import calls
from space_kernels.sdk.channels import Channels
from space_kernels.sdk.remote import Remote
from space_kernels.sdk.results import CellError, Outputs, Result, error_of

OnOutput = Callable[[NotebookNode], object]

# What a kernel gets beyond the timeout, both to begin a cell and to obey an interrupt.
GRACE_SECONDS = 10.0
# After so long a silence, the daemon is asked whether a reply can still come.
_QUIET_SECONDS = 1.0
_OUTAGE_SECONDS = 120  # how long a daemon may take to come back in the middle of a cell
_DIED = CellError("KernelDied", "The kernel exited or was restarted before the cell finished.")


@dataclass
class _Request:
    id: str
    begun: bool = False
    reply: dict[str, Any] | None = None
    idle: bool = False

    @property
    def done(self) -> bool:
        return self.idle and self.reply is not None

    def note(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "status":
            self.begun = True
            self.idle |= content.get("execution_state") == "idle"
        elif kind.endswith("_reply"):
            self.reply = content


def _object(frame: bytes) -> dict[str, Any]:
    try:
        return json_object(frame.decode(errors="replace").encode())
    except ValueError:
        return {}


def _tells_of_rollback(message: Message, content: dict[str, Any]) -> bool:
    if message.header.get("username") != "space-kernels":
        return False
    if kind := _object(message.frames[2]).get(calls.NOTICE):
        return bool(kind == calls.ROLLBACK)
    # A daemon of an earlier release does not mark its notices.
    return str(content.get("text")).startswith("A rollback was asked for")


class Execution:
    def __init__(
        self, remote: Remote, timeout: float, max_output: float, on_output: OnOutput | None
    ) -> None:
        self._remote, self._timeout, self._on_output = remote, timeout, on_output
        self._outputs = Outputs(max_output)
        self._cell: _Request | None = None
        # A kernel answers in order, so this one's answer shows that all before it is over.
        self._probe: _Request | None = None
        self._subscribed = self._dead = self._interrupted = self._knows_of_rollback = False
        self._heard = self._reached = time.monotonic()
        self._state = "running"  # as last seen, or "out of reach"

    async def run(self, code: str) -> Result:
        with contextlib.closing(Channels(self._remote.connection)) as self._channels:
            if not await self._await_turn():
                state = "busy with an earlier cell" if self._state == "running" else self._state
                text = f"The kernel is {state}, so this cell was not sent."
                return Result([], CellError("Timeout", text), False, None)
            options = {"silent": False, "store_history": True, "user_expressions": {}}
            content = {"code": code, "allow_stdin": False, "stop_on_error": False, **options}
            self._probe = None
            self._knows_of_rollback, self._remote.rolled_back = self._remote.rolled_back, False
            self._cell = cell = _Request(self._channels.send("execute_request", content))
            try:
                await self._follow(cell)
            except BaseException:  # cancelled, Ctrl-C, or a fault in on_output
                if cell.begun and cell.reply is None:
                    with contextlib.suppress(SpaceKernelsError):
                        await self._remote.interrupt()
                raise
        count = (cell.reply or {}).get("execution_count")
        return Result(
            self._outputs.finished(),
            self._error(cell),
            self._outputs.truncated or not cell.idle,
            count if isinstance(count, int) else None,
        )

    async def _await_turn(self) -> bool:
        """A cell that has been sent cannot be taken back, so none is sent to wait in a queue."""
        description = await self._remote.describe()
        if description and not description.exited:
            if description.state != "running":  # the time that this takes is not the cell's
                await self._wake()
            seconds = self._timeout + GRACE_SECONDS
            ready = await self._until(lambda: self._subscribed, seconds)
            if ready and description.busy:
                self._send_probe()
                ready = await self._until(lambda: self._probed, seconds)
            if not self._dead:
                return ready
            description = await self._remote.describe()
        raise SpaceKernelsError(
            f"Kernel {self._remote.id} has exited.",
            "Roll it back to one of its snapshots, or start another."
            if description
            else "Start another, or fork a snapshot of this one that has a name.",
        )

    async def _wake(self) -> None:
        while True:
            with self._outage():
                return await self._resume()
            await asyncio.sleep(_QUIET_SECONDS)

    async def _resume(self) -> None:
        await self._remote.ask(calls.Resume(self._remote.id))
        self._state = "running"

    @contextlib.contextmanager
    def _outage(self) -> Iterator[None]:
        """Bears with a daemon that is down or stopping, but not for ever."""
        try:
            yield
            self._reached = time.monotonic()
        except Unreachable:
            self._state = "out of reach"
            if time.monotonic() - self._reached > _OUTAGE_SECONDS:
                raise

    async def _follow(self, cell: _Request) -> None:
        if not await self._until(lambda: cell.begun or cell.done, self._timeout + GRACE_SECONDS):
            return
        if await self._until(lambda: cell.done, self._timeout) or self._dead or self._probed:
            return
        if cell.reply is None:
            self._interrupted = True
            await self._remote.interrupt()
        await self._until(lambda: cell.done, GRACE_SECONDS)

    def _error(self, cell: _Request) -> CellError | None:
        error = None if cell.reply is None else error_of(cell.reply)
        if cell.reply is not None and not self._interrupted:
            return error
        if self._dead or (error and error.name == _DIED.name):
            return error or _DIED
        late = f"The cell did not finish in {self._timeout:g} s"
        if self._interrupted and (cell.reply is not None or cell.idle):
            stopped = CellError("Timeout", f"{late}, and was interrupted.")
            return replace(stopped, traceback=error.traceback) if error else stopped
        if cell.idle:  # ipykernel sends no reply if an interrupt lands just outside the user's code
            return CellError("KeyboardInterrupt", "The cell ended without a reply.")
        if self._probed:
            return _DIED
        if self._state != "running":
            return CellError("Timeout", f"{late}. The kernel is {self._state}, and still has it.")
        if self._interrupted:
            return CellError("Timeout", f"{late}, ignored an interrupt, and is still running.")
        return CellError("Timeout", f"{late}. It waits behind another client's, and will run.")

    @property
    def _probed(self) -> bool:
        return bool(self._probe and self._probe.done)

    def _send_probe(self) -> None:
        self._probe = _Request(self._channels.send("kernel_info_request", {}))

    async def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        """False once the time is up, or once nothing more can come."""
        deadline = time.monotonic() + seconds
        while not condition():
            left = deadline - time.monotonic()
            if left <= 0 or self._dead or self._probed:
                return False
            if message := await self._channels.receive(min(left, _QUIET_SECONDS)):
                await self._take(message)
            if time.monotonic() - self._heard >= _QUIET_SECONDS:
                with self._outage():
                    await self._look_into_silence()
                self._heard = time.monotonic()
        return True

    async def _take(self, message: Message) -> None:
        self._subscribed = True  # the relay welcomes each subscriber, and nothing comes before that
        for request in (self._cell, self._probe):
            if request and request.id == message.parent_id:
                content = _object(message.frames[3])
                if self._knows_of_rollback and _tells_of_rollback(message, content):
                    return  # the next cell is told of it, which is no news to whoever asked for it
                self._state = "running"
                request.note(message.type, content)
                output = request is self._cell and self._outputs.add(message.type, content)
                if output and self._on_output:
                    outcome = self._on_output(output)
                    if inspect.isawaitable(outcome):
                        await outcome
                self._heard = self._reached = time.monotonic()

    async def _look_into_silence(self) -> None:
        description, cell = await self._remote.describe(), self._cell
        self._state = description.state if description else "stopped"
        if not description or description.exited:
            while message := await self._channels.receive(0):  # its last words
                await self._take(message)
            self._dead = True
        elif description.drained is True:  # nobody else would wake it for the rest of the cell
            await self._resume()
        elif not self._subscribed:  # Jupyter deletes the sockets' paths, and this puts them back
            await self._remote.ask(calls.Connection(self._remote.id))
        elif description.state == "running" and (cell or self._probe):
            # A restart drops a request unanswered, and a daemon that is killed can drop output.
            half_done = cell and (cell.idle or cell.reply is not None)
            if not description.busy or (half_done and not self._probe):
                self._send_probe()
