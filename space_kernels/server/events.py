"""Follows the daemon's changes, and passes them on as Jupyter events and metrics."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jupyter_events import EventLogger

from space_kernels.client.daemon import Client, Response
from space_kernels.errors import SpaceKernelsError
from space_kernels.server import metrics

_SCHEMA = "https://space-kernels.invalid/events/kernel/v1"


class News:
    def __init__(self, client: Client, events: EventLogger, log: logging.Logger) -> None:
        self._client, self._events, self._log = client, events, log
        self.states: dict[str, str] = {}  # of the kernels that this server holds
        self.on_action: Callable[[str, str], None] = lambda kernel_id, action: None
        self.on_gap: Callable[[], object] = lambda: None
        self.is_ours: Callable[[str], bool] = lambda kernel_id: False
        self._following: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        events.register_event_schema(Path(__file__).with_name("event.yaml"))

    async def follow(self) -> None:
        """Once this returns no change is missed, until `on_gap` is called."""
        async with self._opening:
            if self._following:
                return
            response = await self._client.async_open("watch")
            try:
                await response.async_result()
            except BaseException:
                response.close()
                raise
            self._following = asyncio.create_task(self._read(response))

    def close(self) -> None:
        if self._following:
            self._following.cancel()

    async def _read(self, response: Response) -> None:
        try:
            with contextlib.closing(response), contextlib.suppress(SpaceKernelsError):
                while True:
                    while line := response.poll():
                        self._pass_on(line)
                    if response.ended:
                        break
                    await response.readable()
        finally:
            self._following = None
        self.on_gap()

    def _pass_on(self, line: dict[str, Any]) -> None:
        kernel_id, action, state = line["kernel"], line["action"], line["state"]
        if not (kernel_id in self.states or self.is_ours(kernel_id)):
            return
        self.states[kernel_id] = state
        if action == "stopped":
            del self.states[kernel_id]
        metrics.ACTIONS.labels(action).inc()
        data = {"kernel_id": kernel_id, "action": action, "state": state}
        self._events.emit(schema_id=_SCHEMA, data=data)
        self.on_action(kernel_id, action)
