"""Sets a VM's balloon as its agent asks. That knows what was freed, and asks until it is so."""

import asyncio
import contextlib

from space_kernels.base.tasks import Job
from space_kernels.vmm.base import Vm

_REST_SECONDS = 0.5  # so that a guest cannot keep its VMM's API busy


class Balloon:
    def __init__(self, vm: Vm) -> None:
        self._vm, self._size = vm, 0
        self._job = Job("Resizing a balloon", self._resize, None)

    def resize(self, size: int) -> None:
        self._size = max(0, min(size, 2**48))
        self._job.soon()

    async def _resize(self) -> None:
        with contextlib.suppress(OSError, EOFError):  # the VM has ended, or its guest has lied
            await self._vm.set_balloon(self._size)
        await asyncio.sleep(_REST_SECONDS)

    def close(self) -> None:
        self._job.cancel()
