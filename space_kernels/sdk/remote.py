"""The daemon's calls about one kernel, and its attachment if this process holds that."""

import contextlib
import signal
from typing import Any

from space_kernels.client.daemon import Client, Response, log
from space_kernels.errors import NotFound, SpaceKernelsError, Unreachable
from space_kernels.protocol import calls


class Remote:
    def __init__(self, client: Client, kernel_id: str) -> None:
        self.client, self.id = client, kernel_id
        self.connection: dict[str, Any] = {}
        self.rolled_back = False  # by this handle, since its last cell began
        self.has_undo = False
        self._attachment: Response[calls.Launched] | None = None

    async def attach(self, call: calls.Start | calls.Attach) -> calls.Launched:
        attachment = await self.client.async_open(call)
        launched = await attachment.async_result(lambda text: log.info("%s", text))
        self._attachment, self.connection = attachment, launched.connection
        self.has_undo = launched.undo
        return launched

    def detach(self) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment:
            attachment.close()

    async def _reattach(self) -> None:
        """An attachment ends with its daemon. The next one may have the kernel."""
        if not (attachment := self._attachment):
            return
        while attachment.poll():
            pass
        if attachment.ended:
            self.detach()
            try:
                await self.attach(calls.Attach(self.id))
            except Unreachable:
                self._attachment = attachment  # so that the next call tries again
            except SpaceKernelsError as error:
                log.info("%s", error.cause)

    async def ask(self, call: calls.Call[calls.R]) -> calls.R:
        await self._reattach()
        return await self.client.async_ask(call)

    async def work(self, call: calls.Work, data: bytes) -> tuple[calls.Worked, bytes]:
        await self._reattach()
        return await self.client.work(call, data)

    async def interrupt(self) -> None:
        await self.ask(calls.Signal(self.id, signal.SIGINT, leaving=False))

    async def describe(self) -> calls.Description | None:
        """None once the kernel has been stopped."""
        with contextlib.suppress(NotFound):
            return await self.ask(calls.Describe(self.id))
        return None

    async def stop(self) -> None:
        try:
            with contextlib.suppress(NotFound):
                await self.client.async_ask(calls.Stop(self.id))
        finally:
            self.detach()
