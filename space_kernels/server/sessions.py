"""The server's session manager, which brings sessions and kernels in step before it answers."""

from typing import Any

from jupyter_server.services.sessions.sessionmanager import SessionManager

from space_kernels.server.kernels import Kernels
from space_kernels.server.session_sync import SessionSync
from space_kernels.server.specs import Offer


class Sessions(SessionManager):
    sync: SessionSync
    offer: Offer | None = None

    async def catch_up(self) -> None:
        if self.offer:  # first, since taking up a kernel needs its kernelspec
            await self.offer.wait()
        await self.sync.job.now()

    async def list_sessions(self) -> Any:
        await self.catch_up()
        return await super().list_sessions()

    async def session_exists(self, path: str) -> Any:
        await self.catch_up()
        return await super().session_exists(path)

    async def create_session(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return await self._noted(await super().create_session(*arguments, **options))

    async def update_session(self, session_id: str, **changes: Any) -> None:
        await super().update_session(session_id, **changes)
        await self._noted(await self.get_session(session_id=session_id))

    async def _noted(self, session: dict[str, Any]) -> dict[str, Any]:
        """Before the answer, so that a server that is killed just after it loses nothing."""
        assert isinstance(self.kernel_manager, Kernels)
        if self.kernel_manager.holds(session["kernel"]["id"]):
            await self.sync.job.now()
        return session
