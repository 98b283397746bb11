"""Follows the daemon's changes, and passes them on as Jupyter events and metrics."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from jupyter_events import EventLogger

from space_kernels.base.tasks import spawn
from space_kernels.client.daemon import Client, Response
from space_kernels.errors import SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.server import metrics

_SCHEMA = "https://space-kernels.invalid/events/kernel/v1"


class Events:
    def __init__(self, client: Client, logger: EventLogger) -> None:
        self._client, self._logger = client, logger
        self.states: dict[str, str] = {}  # of the kernels that this server holds
        self.on_action: Callable[[str, str], None] = lambda kernel_id, action: None
        self.on_gap: Callable[[], object] = lambda: None
        self.is_ours: Callable[[str], bool] = lambda kernel_id: False
        self._following: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        logger.register_event_schema(Path(__file__).with_name("event.yaml"))

    async def follow(self) -> None:
        """Once this returns no change is missed, until `on_gap` is called."""
        async with self._opening:
            if not self._following:
                response = await self._client.async_open(calls.Watch())
                await response.async_result()
                self._following = spawn("Following the daemon", self._read(response))

    def close(self) -> None:
        if self._following:
            self._following.cancel()

    async def _read(self, response: Response[None]) -> None:
        try:
            with contextlib.closing(response), contextlib.suppress(SpaceKernelsError):
                while True:
                    for change in response.arrived(calls.Change):
                        self._pass_on(change.kernel, change.action, change.state)
                    if response.ended:
                        break
                    await response.readable()
        finally:
            self._following = None
        self.on_gap()

    def _pass_on(self, kernel_id: str, action: str, state: str) -> None:
        if not (kernel_id in self.states or self.is_ours(kernel_id)):
            return
        self.states[kernel_id] = state
        if action == "stopped":
            del self.states[kernel_id]
        metrics.ACTIONS.labels(action).inc()
        data = {"kernel_id": kernel_id, "action": action, "state": state}
        self._logger.emit(schema_id=_SCHEMA, data=data)
        self.on_action(kernel_id, action)
