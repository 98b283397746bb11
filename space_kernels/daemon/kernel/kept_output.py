"""Keeps the output of a lasting kernel's cells until their notebook has saved it."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from space_kernels.base.tasks import Job, explain
from space_kernels.base.units import format_size
from space_kernels.daemon.storage.formats import Record
from space_kernels.daemon.storage.histories import Histories
from space_kernels.errors import NotFound
from space_kernels.history import outputs
from space_kernels.history.outputs import BEGAN, ENDED, Outputs
from space_kernels.link.jupyter import Message, json_object
from space_kernels.protocol import calls
from space_kernels.relay.lost_requests import is_idle

_SHOWN = (
    "stream",
    "display_data",
    "update_display_data",
    "execute_result",
    "error",
    "clear_output",
)
_LARGEST_BACKLOG = 2**24
_CODE = 2000  # characters, by which a page tells whether the cell is still the one that ran
_LEFT_OUT = {
    "name": "stderr",
    "text": f"\n[Output is missing here. While no page shows a cell, its first "
    f"{format_size(outputs.HEAD)} and last {format_size(outputs.TAIL)} are kept. "
    "Write more than that to a file.]\n",
}


class KeptOutput:
    def __init__(self, record: Record, histories: Histories, warn: Callable[[str], None]) -> None:
        self._record, self._histories, self._warn = record, histories, warn
        self._outputs: Outputs | None = None
        self._opening = Job(f"Opening the kept output of kernel {record.id}", self._open, None)
        self._backlog: list[Callable[[Outputs], None]] = []  # until that is open
        self._backlog_size = 0
        self._is_wanted = False

    @property
    def is_open(self) -> bool:
        return self._outputs is not None

    async def _open(self) -> None:
        try:
            found = self._outputs or await asyncio.to_thread(self._histories.outputs, self._record)
            self._outputs = found
        except Exception as error:
            self._tell(error)
            return
        finally:
            backlog, self._backlog, self._backlog_size = self._backlog, [], 0
        for step in backlog:
            self._do(step, 0)

    def _tell(self, error: Exception) -> None:
        self._is_wanted = False  # until the next cell
        self._warn(f"Keep this page open, or this cell's output is lost. {explain(error)}")

    def _do(self, step: Callable[[Outputs], None], size: int) -> None:
        if self._outputs:
            try:
                step(self._outputs)
            except OSError as error:
                self._tell(error)
        elif self._backlog_size < _LARGEST_BACKLOG:
            self._backlog.append(step)
            self._backlog_size += size + 200
            self._opening.soon()

    def carry_on(self) -> None:
        """An earlier daemon may have been keeping the output of a cell that still runs."""
        self._is_wanted = calls.SERVER in self._record.labels

    def client_said(self, request: Message) -> None:
        if (cell := request.cell_id) and self._record.lasting:
            self._is_wanted = True
            code = str(request.content.get("code", ""))[:_CODE].encode(errors="replace").decode()
            self._do(lambda kept: kept.begin(request.id, cell, code), len(code))

    def published(self, message: Message) -> None:
        if not self._is_wanted or message.parent.get("msg_type") != "execute_request":
            return
        id, kind, content = message.parent_id, message.type, bytes(message.frames[3])
        if kind == BEGAN:
            content = b"%d" % (message.execution_count or 0)
        elif is_idle(message):
            kind, content = ENDED, b""
        elif kind not in _SHOWN:
            return
        self._do(lambda kept: kept.add(id, kind, content), len(content))

    async def open(self) -> None:
        if not self._outputs and self._is_wanted:
            self._opening.soon()
            await self._opening.done(0)

    def runs(self, *, is_busy: bool, awaits_input: bool) -> list[calls.Run]:
        def state(run: outputs.Run) -> calls.RunState:
            if run.has_ended or not is_busy:
                return "ended"
            return "queued" if run.count is None else "input" if awaits_input else "running"

        return [
            calls.Run(
                id, run.request.cell, run.request.code, run.count, state(run), run.next_number
            )
            for id, run in (self._outputs.runs.items() if self._outputs else ())
        ]

    def read(self, id: str, first: int) -> calls.OutputPage:
        if not (kept := self._outputs) or id not in kept.runs:
            raise NotFound("That cell's output is no longer kept.", "Run the cell again.")
        found: list[dict[str, Any]] = []
        pieces = kept.read(run := kept.runs[id], first)
        for piece in pieces or [outputs.Piece(run.next_number, ENDED, b"")]:
            if piece.number > first:
                found.append({"type": "stream", "content": _LEFT_OUT})
            if piece.type in _SHOWN:
                with contextlib.suppress(ValueError):
                    found.append({"type": piece.type, "content": json_object(piece.content)})
            first = piece.number + bool(pieces)
        return calls.OutputPage(found, first)

    def forget(self, ids: list[str]) -> None:
        if self._outputs:
            self._outputs.forget(ids)

    def close(self) -> None:
        self._opening.cancel()
        self._is_wanted = False
        if self._outputs:
            self._outputs.close()
