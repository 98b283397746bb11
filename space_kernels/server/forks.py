"""Forks a kernel into a copy of its notebook."""

import asyncio
import contextlib
import posixpath
import uuid

from jupyter_core.utils import ensure_async
from jupyter_server.services.contents.manager import ContentsManager

from space_kernels.client.daemon import Client
from space_kernels.errors import BadInput, NotFound, SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.server.kernels import Kernels
from space_kernels.server.labels import Note, Session, read_note
from space_kernels.server.session_sync import SessionSync
from space_kernels.snapshots.manifest import Summary


class Conflict(SpaceKernelsError):
    """The request is sound, but not as things stand."""


class Forks:
    def __init__(
        self, client: Client, kernels: Kernels, sync: SessionSync, contents: ContentsManager
    ) -> None:
        self._client, self._kernels, self._sync = client, kernels, sync
        self._contents = contents
        self._naming = asyncio.Lock()

    async def fork(self, call: calls.Fork, path: str | None) -> tuple[str, str]:
        """Returns the new kernel's id and the copy's path."""
        kernel_name = str(self._kernels.get_kernel(call.kernel).kernel_name)
        return await self._fork(call, await self._notebook_of(call.kernel), kernel_name, path)

    async def ended(self) -> list[tuple[Summary, Note]]:
        """The named snapshots of kernels that servers in this place have shut down."""
        if not self._client.may_have_kernels():
            return []
        found = await self._client.async_ask(calls.EndedSnapshots())
        notes = ((each.snapshot, read_note({calls.SERVER: each.note})) for each in found)
        return [(snapshot, note) for snapshot, note in notes if note and self._sync.is_here(note)]

    async def open(self, snapshot: Summary, note: Note, *, interrupt: bool) -> tuple[str, str]:
        if not await ensure_async(self._contents.file_exists(source := note.sessions[0].path)):
            raise Conflict(
                f"The notebook {source!r} is gone.",
                f"Put it back, or: space-kernels fork {snapshot.kernel} --snapshot {snapshot.id}",
            )
        call = calls.Fork(snapshot.kernel, snapshot.id, interrupt=interrupt)
        return await self._fork(call, source, note.kernel_name, None)

    async def _fork(
        self, call: calls.Fork, source: str, kernel_name: str, path: str | None
    ) -> tuple[str, str]:
        await self._target(source, path)  # to refuse a bad path before the slow part
        [fork] = await self._client.async_ask(call)
        try:
            async with self._naming:
                target = await self._target(source, path)
                await ensure_async(self._contents.copy(source, target))
            session = Session(str(uuid.uuid4()), target, posixpath.basename(target), "notebook")
            await self._sync.give_session(fork, kernel_name, session)
        except BaseException:
            self._kernels.let_go(fork)
            with contextlib.suppress(SpaceKernelsError):
                await self._client.async_ask(calls.Stop(fork))
            raise
        return fork, target

    async def _notebook_of(self, kernel_id: str) -> str:
        for session in (await self._sync.sessions_by_kernel()).get(kernel_id, ()):
            saved = await ensure_async(self._contents.file_exists(session.path))
            if saved and session.type == "notebook":
                return session.path
        raise Conflict(
            "This kernel has no saved notebook to copy.",
            f"Save its notebook, or fork the kernel alone: space-kernels fork {kernel_id}",
        )

    async def _is_taken(self, path: str) -> bool:
        sessions = (await self._sync.sessions_by_kernel()).values()
        in_use = any(each.path == path for group in sessions for each in group)
        return in_use or bool(await ensure_async(self._contents.exists(path)))

    async def _target(self, source: str, path: str | None) -> str:
        if path is None:
            (stem, suffix), number = posixpath.splitext(source), 1
            while await self._is_taken(free := f"{stem}-fork{number}{suffix}"):
                number += 1
            return free
        path = posixpath.normpath(path.strip("/"))
        if not (path.endswith(".ipynb") and path.isprintable()) or path.startswith("../"):
            raise BadInput(
                f"{path!r} cannot be the path of a notebook.",
                "Give one below the server's root that ends in .ipynb.",
            )
        if not await ensure_async(self._contents.dir_exists(folder := posixpath.dirname(path))):
            raise NotFound(f"There is no folder {folder!r}.", "Create it first.")
        if await self._is_taken(path):
            raise Conflict(f"{path!r} exists already.", "Choose another name.")
        return path
