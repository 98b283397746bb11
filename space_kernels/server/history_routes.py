"""The routes about a kernel's past: undo, named snapshots, drafts and kept output."""

import msgspec

from space_kernels.errors import BadInput, NotFound
from space_kernels.protocol import calls
from space_kernels.server import models
from space_kernels.server.route import Route, guarded, needs


class Rollback(Route):
    @guarded
    async def post(self, kernel_id: str) -> None:
        request = self.body(models.Rollback)
        arguments = kernel_id, request.snapshot, request.interrupt
        if request.files:
            await self._with_files(calls.Rewind(*arguments))
        else:
            self.answer({"undo": await self.ask(calls.Rollback(*arguments))})

    @needs("write", "contents")
    async def _with_files(self, call: calls.Rewind) -> None:
        self.answer(models.rewound(await self.ask(call)))


class Undo(Route):
    @guarded
    @needs("write", "contents")
    async def post(self, kernel_id: str, action: str) -> None:
        call = calls.Undo(kernel_id) if action == "undo" else calls.Redo(kernel_id)
        self.answer(models.rewound(await self.ask(call)))


class Timeline(Route):
    @guarded
    async def get(self, kernel_id: str) -> None:
        self.answer(models.timeline(await self.ask(calls.Timeline(kernel_id))))


class Changes(Route):
    @guarded
    @needs("read", "contents")
    async def get(self, kernel_id: str) -> None:
        self.answer(msgspec.to_builtins(await self.ask(calls.Changes(kernel_id))))


class Apply(Route):
    @guarded
    @needs("write", "contents")
    async def post(self, kernel_id: str) -> None:
        call = calls.Apply(kernel_id, self.body(models.Apply).paths)
        self.answer(msgspec.to_builtins(await self.ask(call)))


class Runs(Route):
    @guarded
    @needs("execute", "kernels")
    async def get(self, kernel_id: str) -> None:
        self.answer(msgspec.to_builtins(await self.ask(calls.Runs(kernel_id))))


class Output(Route):
    @guarded
    @needs("execute", "kernels")  # as for the websocket that carries output
    async def get(self, kernel_id: str, run: str) -> None:
        try:
            first = int(self.get_argument("first", "0"))
        except ValueError:
            raise BadInput("`first` is not a number.", "Give the last page's `next`.") from None
        page = await self.ask(calls.Output(kernel_id, run, first))
        self.answer({"messages": page.messages, "next": page.next})


class Saved(Route):
    @guarded
    async def post(self, kernel_id: str) -> None:
        await self.ask(calls.OutputSaved(kernel_id, self.body(models.Saved).runs))
        self.done()


def _no_such(snapshot: str) -> NotFound:
    return NotFound(
        f"This server has no snapshot {snapshot!r}.", "See space-kernels/api/snapshots."
    )


class EndedSnapshots(Route):
    @guarded
    async def get(self) -> None:
        self.answer(
            [
                models.snapshot(each) | {"kernel": each.kernel, "path": note.sessions[0].path}
                for each, note in await self._forks.ended()
            ]
        )


class OneSnapshot(Route):
    async def _require_ours(self, snapshot: str) -> None:
        """The daemon has those of the user's other programs too, and would take a name."""
        held = await self._client.async_ask(calls.Snapshots()) if self._kernels.held() else []
        ours = [each for each in held if self._kernels.holds(each.kernel)]
        if all(each.id != snapshot for each in (*ours, *(s for s, _ in await self._forks.ended()))):
            raise _no_such(snapshot)

    @guarded
    async def get(self, snapshot: str) -> None:
        await self._require_ours(snapshot)
        self.answer({"busy": await self._client.async_ask(calls.WasBusy(snapshot))})

    @guarded
    async def patch(self, snapshot: str) -> None:
        call = calls.Rename(snapshot, self.body(models.Rename).name)
        await self._require_ours(snapshot)
        self.answer(models.snapshot(await self._client.async_ask(call)))

    @guarded
    async def delete(self, snapshot: str) -> None:
        await self._require_ours(snapshot)
        await self._client.async_ask(calls.Forget(snapshot))
        self.done()


class Opening(Route):
    @guarded
    @needs("read", "contents")
    @needs("write", "contents")
    @needs("write", "sessions")
    async def post(self, snapshot: str) -> None:
        interrupt = self.body(models.Opening).interrupt
        if not (found := [each for each in await self._forks.ended() if each[0].id == snapshot]):
            raise _no_such(snapshot)
        fork, path = await self._forks.open(*found[0], interrupt=interrupt)
        self.answer({"kernel": await self.describe(fork), "path": path}, 201)
