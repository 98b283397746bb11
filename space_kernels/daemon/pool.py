"""Clones that are restored and waiting. A clone that was taken never comes back."""

import asyncio
import logging
from collections import deque

from space_kernels.daemon.sandbox import Sandbox
from space_kernels.daemon.startup import Startup
from space_kernels.daemon.templates import Template

# A restore would compete with the first cell of the kernel that emptied the place.
_REFILL_DELAY = 0.5
log = logging.getLogger(__name__)


async def fresh_clone(template: Template, *, rehearse: bool = False) -> Sandbox:
    sandbox = await template.clone()
    try:
        startup = Startup(sandbox, template.kernel, template.profile)
        await startup.individualise()
        if rehearse:
            await startup.rehearse()
    except BaseException:
        await sandbox.destroy()
        raise
    return sandbox


def _log_failure(refill: asyncio.Task[None]) -> None:
    # Not retried: the next start tries again, and shows the error to someone who can act on it.
    if not refill.cancelled() and refill.exception():
        log.warning("A pool could not be refilled: %s", refill.exception())


class Pool:
    def __init__(self, template: Template, size: int) -> None:
        self.template, self.size = template, size
        self.ready: deque[Sandbox] = deque()
        self._refill: asyncio.Task[None] | None = None
        self._closed = False

    async def take(self) -> Sandbox:
        try:
            while self.ready:
                sandbox = self.ready.popleft()
                if not (sandbox.failure or sandbox.exit):
                    return sandbox
                await sandbox.destroy()
            return await fresh_clone(self.template)
        finally:
            self._start_refill(_REFILL_DELAY)

    async def fill(self) -> None:
        if refill := self._start_refill(0):
            await asyncio.wait([refill])
            if not refill.cancelled():
                refill.result()

    def _start_refill(self, delay: float) -> asyncio.Task[None] | None:
        if not self._closed and (not self._refill or self._refill.done()):
            self._refill = asyncio.create_task(self._add_clones(delay))
            self._refill.add_done_callback(_log_failure)
        return self._refill

    async def _add_clones(self, delay: float) -> None:
        if len(self.ready) < self.size:
            await asyncio.sleep(delay)
        while len(self.ready) < self.size:
            self.ready.append(await fresh_clone(self.template, rehearse=True))

    async def close(self) -> None:
        self._closed = True
        if self._refill:
            self._refill.cancel()
            await asyncio.wait([self._refill])
        while self.ready:
            await self.ready.pop().destroy()
