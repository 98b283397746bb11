"""Keeps the server's sessions and the daemon's kernels in step, in both directions."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.services.sessions.sessionmanager import SessionManager

from space_kernels.base.tasks import Job
from space_kernels.client.daemon import Client, log
from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.server.events import Events
from space_kernels.server.kernels import Kernels
from space_kernels.server.labels import Note, Place, Session, fitted, read_note, with_note
from space_kernels.server.server_lock import ServerLock

_RETRY_SECONDS = 60.0
_RECONNECT_SECONDS = 1.0


def left_in(place: Place, kernels: Iterable[calls.Description]) -> list[tuple[str, Note]]:
    """The kernels that servers in this place have left, newest first."""
    newest_first = sorted(kernels, key=lambda kernel: -kernel.created)
    notes = ((k.id, read_note(k.labels)) for k in newest_first if not k.attached)
    return [(kernel_id, note) for kernel_id, note in notes if note and note.place == place]


@dataclass
class SessionSync:
    _client: Client
    _kernels: Kernels
    _sessions: SessionManager
    _events: Events
    _place: Place
    _lock: ServerLock

    def __post_init__(self) -> None:
        # Jupyter's own, since the one that replaces it waits for us.
        self._list_sessions: Callable[[], Awaitable[Any]] = self._sessions.list_sessions
        # With retries of its own, an idle server would ask a broken daemon without end.
        self.job = Job("Keeping and taking up kernels", self._catch_up, longest_pause=None)
        self._turn = asyncio.Lock()
        self._settled: set[str] = set()  # held once, or passed over: never to be taken up again
        self._no_daemon_until = 0.0
        self._closed = False
        self._events.on_action, self._events.on_gap = self._on_action, self._reconnect_soon

    def is_here(self, note: Note) -> bool:
        return note.place == self._place

    def _on_action(self, kernel_id: str, action: str) -> None:
        if not self._kernels.holds(kernel_id):
            return
        if action == "started":  # perhaps afresh, by Jupyter's restarter, and so with no note
            self.job.soon()
        elif action in ("resumed", "rolled_back"):  # or the culler would suspend it at once
            self._kernels.get_kernel(kernel_id).last_activity = datetime.now(UTC)  # type: ignore[attr-defined]

    def _reconnect_soon(self) -> None:
        def reconnect() -> None:
            if self._client.is_running():
                self.job.soon()
            elif self._kernels.held():  # their provisioners start the next daemon
                self._reconnect_soon()

        asyncio.get_running_loop().call_later(_RECONNECT_SECONDS, reconnect)

    async def _described(self) -> list[calls.Description]:
        if not self._client.may_have_kernels():
            return []
        if time.monotonic() < self._no_daemon_until and not self._client.is_running():
            return []
        try:
            if self._kernels.held():
                await self._events.follow()
            return await self._client.async_ask(calls.List())
        except SpaceKernelsError:
            self._no_daemon_until = time.monotonic() + _RETRY_SECONDS
            raise

    async def _catch_up(self) -> None:
        async with self._turn:
            if self._closed:
                return
            described = await self._described()
            for kernel in described:
                if self._kernels.holds(kernel.id):
                    self._events.states[kernel.id] = kernel.state
            for kernel_id, note in left_in(self._place, described):
                if not (
                    kernel_id in self._settled
                    or kernel_id in self._kernels
                    or self._lock.is_another_server(note.holder)
                ):
                    await self._take_up_left(kernel_id, note)
            # Last, since a note waits for any snapshot that its kernel is taking.
            for kernel in described:
                if self._kernels.holds(kernel.id):
                    await self._write_note(kernel)

    async def sessions_by_kernel(self) -> dict[str, list[Session]]:
        found = defaultdict(list)
        for each in await self._list_sessions():
            session = Session(each["id"], each["path"], each["name"], each["type"])
            found[each["kernel"]["id"]].append(session)
        return found

    async def _write_note(self, kernel: calls.Description) -> None:
        """A kernel lasts for as long as it has a session, since nothing else could find it."""
        kernel_id, note = kernel.id, None
        self._settled.add(kernel_id)
        if sessions := (await self.sessions_by_kernel()).get(kernel_id):
            name = self._kernels.get_kernel(kernel_id).kernel_name
            note = fitted(Note(self._place, self._lock.announce(), str(name), tuple(sessions)))
        if note != read_note(kernel.labels) or (note and not kernel.lasting):
            labels = with_note(kernel.labels, note)
            with contextlib.suppress(NotFound):  # it has just been shut down
                await self._client.async_ask(calls.Mark(kernel_id, bool(note), labels))

    async def _take_up_left(self, kernel_id: str, note: Note) -> None:
        taken = {each["path"] for each in await self._list_sessions()}
        try:
            if note.sessions[0].path in taken:
                raise SpaceKernelsError(
                    f"{note.sessions[0].path!r} has another kernel.",
                    f"If this one is not needed: space-kernels stop {kernel_id}",
                )
            free = [session for session in note.sessions if session.path not in taken]
            await self._take_up(kernel_id, note.kernel_name, free)
        except Exception as error:
            with contextlib.suppress(NotFound):
                kernel = await self._client.async_ask(calls.Describe(kernel_id))
                if not kernel.attached:  # or else another server was quicker
                    self._settled.add(kernel_id)
                    log.warning("Kernel %s is left where it is. %s", kernel_id, error)

    async def _take_up(self, kernel_id: str, kernel_name: str, sessions: list[Session]) -> None:
        first = sessions[0]
        path = await ensure_async(self._sessions.contents_manager.get_kernel_path(path=first.path))
        env = self._sessions.get_kernel_env(first.path, first.name)  # type: ignore[arg-type]
        await self._kernels.take_up(kernel_id, kernel_name, path=path, env=env)
        for each in sessions:
            # Under its old id, so that a page that is still open carries on.
            await self._sessions.save_session(
                each.id, path=each.path, name=each.name, type=each.type, kernel_id=kernel_id
            )

    async def give_session(self, kernel_id: str, kernel_name: str, session: Session) -> None:
        """For a kernel that has never had a client."""
        async with self._turn:
            await self._take_up(kernel_id, kernel_name, [session])
            await self._write_note(await self._client.async_ask(calls.Describe(kernel_id)))

    async def close(self) -> None:
        if self._kernels.held():
            await self.job.now()
        self._closed = True
        self._events.close()
        self._kernels.let_all_go()
        self._lock.withdraw()
