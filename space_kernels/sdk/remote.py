"""The daemon's calls about one kernel, and its lease if this process holds that."""

import contextlib
import logging
import signal
from typing import Any

from space_kernels.client.daemon import Client, Response, Unreachable
from space_kernels.errors import NotFound, SpaceKernelsError

log = logging.getLogger("space_kernels")


class Remote:
    def __init__(self, client: Client, kernel_id: str) -> None:
        self.client, self.id = client, kernel_id
        self.connection: dict[str, Any] = {}
        self.rolled_back = False  # by this handle, since its last cell began
        self._lease: Response | None = None

    async def take_lease(self, call: str, **arguments: Any) -> Any:
        lease = await self.client.async_open(call, kernel=self.id, **arguments)
        try:
            launched = await lease.async_result(lambda text: log.info("%s", text))
        except BaseException:
            lease.close()
            raise
        self._lease, self.connection = lease, launched["connection"]
        return launched

    def drop_lease(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            lease.close()

    async def _renew_lease(self) -> None:
        """A lease ends with its daemon. The next one may have the kernel."""
        if not (lease := self._lease):
            return
        while lease.poll():
            pass
        if lease.ended:
            self.drop_lease()
            try:
                await self.take_lease("attach")
            except Unreachable:
                self._lease = lease  # so that the next call tries again
            except SpaceKernelsError as error:
                log.info("%s", error.cause)

    async def call(self, name: str, /, **arguments: Any) -> Any:
        await self._renew_lease()
        return await self.client.async_call(name, kernel=self.id, **arguments)

    async def interrupt(self) -> None:
        await self.call("signal", number=signal.SIGINT, leaving=False)

    async def living(self) -> dict[str, Any] | None:
        """The kernel's description, unless it has exited or been stopped."""
        try:
            description: dict[str, Any] = await self.call("describe")
        except NotFound:
            return None
        return None if description["exited"] else description

    async def stop(self) -> None:
        try:
            with contextlib.suppress(NotFound):
                await self.client.async_call("stop", kernel=self.id)
        finally:
            self.drop_lease()
