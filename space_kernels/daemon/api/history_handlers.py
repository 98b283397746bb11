"""The calls about a kernel's past: undo, its timeline, named snapshots, drafts and kept output."""

import asyncio
import functools
import os
from collections.abc import Callable, Sequence

from space_kernels.daemon.api.transport import Transport
from space_kernels.daemon.kernel import notices
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import Event
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.user_storage import AUTOMATIC, resolve_snapshot
from space_kernels.daemon.users import going_back
from space_kernels.daemon.users.going_back import Destination, Snapshots
from space_kernels.daemon.workspace import draft
from space_kernels.errors import BadInput
from space_kernels.history.events import Cause
from space_kernels.history.timeline import Outline
from space_kernels.protocol import calls
from space_kernels.snapshots.store import Summary

_MOST_LISTED = 10_000


def checked_name(name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= 200):
        raise BadInput(f"{name!r} cannot name a snapshot.", "Use a short line of text.")
    return name


class HistoryHandlers(Transport):
    async def _history(self, kernel: Kernel) -> tuple[list[Outline], Snapshots]:
        outlines = await kernel.undo.outlines()
        return outlines, await asyncio.to_thread(self._kernels.storage.points, kernel.id)

    async def _go_back(
        self,
        kernel: Kernel,
        choose: Callable[[Sequence[Outline], Snapshots], Destination],
        cause: Cause,
        *,
        interrupt: bool = False,
    ) -> calls.Rewound:
        if not kernel.record.spec.undo:
            raise BadInput(
                "This kernel keeps no history of its cells and files.",
                "Start one with undo=True, or with undo = true in its profile.",
            )
        async with kernel.undo.turn:
            await kernel.finish_rewind()
            segment, snapshot, cells, hosts = choose(*await self._history(kernel))
            with self._kernels.using(snapshot):
                before, report = await kernel.rewind(
                    snapshot, segment.number, cause, interrupt=interrupt
                )
        return calls.Rewound(
            before,
            [*map(going_back.cell_run, cells)],
            [*map(os.fsdecode, sorted(report.restored)[:_MOST_LISTED])],
            {os.fsdecode(path): report.left[path] for path in sorted(report.left)[:_MOST_LISTED]},
            notices.about_rewind(report, hosts),
        )

    async def _call_undo(self, call: calls.Undo) -> calls.Rewound:
        return await self._go_back(self._find(call), going_back.for_undo, Cause.UNDO)

    async def _call_redo(self, call: calls.Redo) -> calls.Rewound:
        return await self._go_back(self._find(call), going_back.for_redo, Cause.REDO)

    async def _call_rewind(self, call: calls.Rewind) -> calls.Rewound:
        kernel = self._find(call)
        target = resolve_snapshot(call.snapshot, await self._kernels.snapshots(kernel.id))
        return await self._go_back(
            kernel,
            lambda outlines, _: going_back.for_rollback(outlines, target),
            Cause.ROLLBACK_WITH_FILES,
            interrupt=call.interrupt,
        )

    async def _call_point(self, call: calls.Point) -> None:
        if (kernel := self._find(call)).undo.needs_point:
            await kernel.save_unasked(Event.POINT)

    async def _call_timeline(self, call: calls.Timeline) -> calls.Past:
        if not (kernel := self._find(call)).record.spec.undo:
            return calls.Past([], [], False)
        return going_back.described(*await self._history(kernel))

    # Snapshots by themselves.

    async def _snapshot(self, wanted: str) -> Summary:
        return resolve_snapshot(wanted, await self._kernels.snapshots(None))

    async def _call_was_busy(self, call: calls.WasBusy) -> bool:
        id, storage = (await self._snapshot(call.snapshot)).id, self._kernels.storage
        meta = await asyncio.to_thread(lambda: storage.store().meta(id))
        return formats.decode(meta, formats.SnapshotMeta).busy

    async def _call_forget(self, call: calls.Forget) -> None:
        found = await self._snapshot(call.snapshot)
        await asyncio.to_thread(self._kernels.storage.table.forget, found.id)
        self._changed(found)

    async def _call_rename(self, call: calls.Rename) -> Summary:
        name, found = checked_name(call.name), await self._snapshot(call.snapshot)
        with self._kernels.using(found):
            renamed = await asyncio.to_thread(self._kernels.storage.rename, found, name)
        self._changed(found)
        return renamed

    def _changed(self, snapshot: Summary) -> None:
        self._kernels.cleanup.soon()
        if kernel := self._kernels.by_id.get(snapshot.kernel):
            self._kernels.announce(kernel, "snapshots_changed")

    async def _call_ended_snapshots(self, call: calls.EndedSnapshots) -> list[calls.Ended]:
        await self._kernels.ends_recorded()
        records, _ = await asyncio.to_thread(self._kernels.storage.table.read)
        ended = {each.id: each for each in records if each.ended}
        return [
            calls.Ended(each, record.last_note)
            for each in await self._kernels.snapshots(None)
            if (record := ended.get(each.kernel)) and each.name not in AUTOMATIC
        ]

    # Drafts.

    async def _call_changes(self, call: calls.Changes) -> list[calls.DraftChange]:
        return await self._kernels.with_draft(call.kernel, draft.changes)

    async def _call_apply(self, call: calls.Apply) -> calls.Applied:
        work = functools.partial(draft.apply, paths=call.paths)
        return await self._kernels.with_draft(call.kernel, work)

    # Output.

    async def _call_runs(self, call: calls.Runs) -> list[calls.Run]:
        kernel = self._find(call)
        await kernel.output.open()
        return kernel.output.runs(is_busy=kernel.busy, awaits_input=kernel.clients.awaits_input)

    async def _call_output(self, call: calls.Output) -> calls.OutputPage:
        await (output := self._find(call).output).open()
        return output.read(call.run, call.first)

    async def _call_output_saved(self, call: calls.OutputSaved) -> None:
        await (output := self._find(call).output).open()
        output.forget(call.runs)
