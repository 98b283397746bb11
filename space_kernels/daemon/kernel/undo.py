"""A kernel's points to go back to, and its history since each of them."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping

from space_kernels.base.tasks import explain, spawn
from space_kernels.daemon.kernel.egress import Egress
from space_kernels.daemon.kernel.services import Services
from space_kernels.daemon.storage.formats import Record
from space_kernels.history import rewind
from space_kernels.history.events import AnyEvent, Cause, Ran, Reached
from space_kernels.history.history import History
from space_kernels.history.timeline import Outline
from space_kernels.link.jupyter import Message
from space_kernels.protocol.calls import SERVER

_THINKING_SECONDS = 0.3  # a client that runs cell after cell sends the next one sooner
_LONGEST_LINE, _MOST_QUEUED = 200, 10_000
log = logging.getLogger(__name__)


def first_line(code: object) -> str:
    lines = (line.strip() for line in str(code)[:10_000].splitlines())
    return next(filter(None, lines), "")[:_LONGEST_LINE].encode(errors="replace").decode()


def notebooks_in(labels: Mapping[str, str]) -> list[str]:
    """Their paths below the root of the Jupyter server that has noted them."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        sessions = json.loads(labels[SERVER])["sessions"]
        return [str(each["path"]) for each in sessions if each["type"] == "notebook"]
    return []


class Undo:
    """It does nothing for a kernel that has `undo` off."""

    def __init__(
        self,
        record: Record,
        services: Services,
        egress: Egress,
        take_point: Callable[[], Awaitable[object]],
        warn: Callable[[str], None],
    ) -> None:
        self._record, self._services, self._egress = record, services, egress
        self._take_point, self._warn = take_point, warn
        self.history: History | None = None
        self.turn = asyncio.Lock()  # from the choice of a point to the arrival there
        self._queued: dict[
            str, tuple[str, str]
        ] = {}  # the id and first line of each request's cell
        self._begun: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._has_moved_on = True  # since the last snapshot at which no cell ran
        self._has_had_cell = False
        self._traffic_noted = time.time()

    @property
    def needs_point(self) -> bool:
        segment = self.history.current if self.history else None
        is_stored = segment and segment.start.taken == self._record.saved
        return self._record.spec.undo and (self._has_moved_on or not is_stored)

    async def open(self) -> None:
        if self._record.spec.undo and not self.history:
            with self._reporting():
                histories = self._services.storage.histories
                self.history = await asyncio.to_thread(histories.of, self._record)
                if self.history.damage:
                    self._warn(f"Earlier cells cannot be undone. {self.history.damage.cause}")

    async def outlines(self) -> list[Outline]:
        await self.open()
        self._note_traffic()
        return await asyncio.to_thread(self.history.outlines) if self.history else []

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return _Reporting(self._warn)

    # What happens to the kernel.

    def client_said(self, request: Message) -> None:
        if self._record.spec.undo and len(self._queued) < _MOST_QUEUED:
            self._queued[request.id] = request.cell_id, first_line(request.content.get("code", ""))

    def cell_began(self, request_id: str, count: int | None) -> None:
        self._has_moved_on = self._has_had_cell = True
        if request_id not in self._begun and len(self._begun) < _MOST_QUEUED:  # a guest may repeat
            self._begun.add(request_id)
            self._note(Ran(*self._queued.pop(request_id, ("", "")), time.time(), count))

    def cell_ended(self, request_id: str) -> None:
        self._queued.pop(request_id, None)
        if request_id in self._begun:
            self._begun.remove(request_id)
            self._note_traffic()

    def step_began(self, line: str) -> None:
        """A command or a change to files, which goes back as a cell does."""
        self._has_moved_on = self._has_had_cell = True
        self._note(Ran("", first_line(line), time.time(), None))

    def moved_on(self) -> None:
        self._has_moved_on = True

    def _note(self, event: AnyEvent) -> None:
        if self.history and (segment := self.history.current):
            with self._reporting(), contextlib.suppress(ValueError):  # it has just been closed
                segment.add(event)

    def _note_traffic(self) -> None:
        since, self._traffic_noted = self._traffic_noted, time.time()
        if self.history and (hosts := self._egress.reached_since(since)):
            self._note(Reached(hosts))

    def point_soon(self) -> None:
        self.cancel()
        if self.needs_point:
            seconds = _THINKING_SECONDS if self._has_had_cell else 0
            self._timer = asyncio.get_running_loop().call_later(seconds, self._due)

    def _due(self) -> None:
        async def take() -> None:
            await self._take_point()

        self._timer = None
        spawn(f"Taking a point of kernel {self._record.id}", take())

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    async def snapshot_taken(self, taken: float, *, is_quiet: bool) -> None:
        await self._begin(taken, is_quiet, Cause.SNAPSHOT, None)

    async def snapshot_copied(self, taken: float) -> None:
        if outlines := await self.outlines():
            await self._begin(taken, outlines[-1].start.is_quiet, Cause.SNAPSHOT, None)

    async def restored(self, taken: float, cause: Cause, *, is_exact: bool, is_quiet: bool) -> None:
        outlines = await self.outlines()
        origin = next((each for each in reversed(outlines) if each.start.taken == taken), None)
        if origin and origin is outlines[-1] and (is_exact or not origin.cells):
            self._has_moved_on = not origin.start.is_quiet
        else:
            await self._begin(taken, is_quiet, cause, origin.number if origin else None)

    async def _begin(self, taken: float, is_quiet: bool, cause: Cause, origin: int | None) -> None:
        if history := self.history:
            self._note_traffic()
            self._has_moved_on = not is_quiet
            if ending := history.current:
                self._services.cleanup.grew(ending.log.size)
            with self._reporting():
                await asyncio.to_thread(history.begin, taken, is_quiet, cause, origin)

    # Going back.

    async def rewind_files(self) -> rewind.Report:
        """Does what the record says is to be done. After a failure it can be called again."""
        record, outlines = self._record, await self.outlines()
        plan, history = record.rewinding, self.history
        assert plan
        target = next((each for each in outlines if each.number == plan.segment), None)
        if not (history and target):
            return rewind.Report(has_gap=True)
        report = rewind.Report()
        if outlines[-1].number == plan.present:
            if record.spec.shares:
                report = await self._rewind(history, plan.segment)
            start = target.start.taken, target.start.is_quiet, Cause(plan.cause), target.number
            await asyncio.to_thread(history.begin, *start)
        return report

    async def _rewind(self, history: History, target: int) -> rewind.Report:
        notebooks = tuple(f"/{each}" for each in notebooks_in(self._record.labels))

        def is_notebook(path: bytes) -> bool:
            return os.fsdecode(path).endswith(notebooks)

        async with self._services.workspaces.visit(self._record.spec.shares) as server:
            return await asyncio.to_thread(rewind.rewind, history, server, target, is_notebook)


class _Reporting(contextlib.AbstractContextManager[None]):
    """A history that cannot be kept must not stop a cell or a snapshot."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            log.warning("A kernel's history was not kept: %s", failure := explain(error))
            self._warn(f"This cell may not be undone on its own. {failure}")
        return isinstance(error, Exception)
