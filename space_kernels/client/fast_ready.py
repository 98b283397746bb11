"""Jupyter's clients, but ready as soon as the kernel is. The stock ones wait 200 ms more."""

import math
import time
from collections.abc import Callable
from queue import Empty
from typing import Any

from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.client import KernelClient
from jupyter_core.utils import ensure_async, run_sync

_WELCOME_SECONDS = 0.2
_FIRST_PATIENCE = 1.0


async def _find(channel: Any, wanted: Callable[[Any], bool], deadline: float) -> Any:
    while (left := deadline - time.monotonic()) > 0:
        try:
            if wanted(message := await ensure_async(channel.get_msg(timeout=left))):
                return message
        except Empty:
            break
    return None


class _FastReady(KernelClient):
    _welcomed: Any = None  # the iopub channel that is known to be subscribed

    async def _async_wait_for_ready(self, timeout: float | None = None) -> None:
        """Ready means that both a reply and the status after it came, so no output can be lost."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        if self._welcomed is not self.iopub_channel:
            # A request that overtook the subscription would only have to be sent again.
            await _find(self.iopub_channel, bool, time.monotonic() + _WELCOME_SECONDS)
        patience = _FIRST_PATIENCE
        while not await self._is_answered(min(deadline, time.monotonic() + patience)):
            if not await self._async_is_alive():
                raise RuntimeError("Kernel died before replying to kernel_info")
            if time.monotonic() >= deadline:
                raise RuntimeError(f"Kernel didn't respond in {timeout} seconds")
            patience *= 2
        self._welcomed = self.iopub_channel

    async def _is_answered(self, deadline: float) -> bool:
        request = self.kernel_info()

        def is_ours(message: Any) -> bool:
            return bool(message["parent_header"].get("msg_id") == request)

        def is_our_end(message: Any) -> bool:
            return is_ours(message) and message["content"].get("execution_state") == "idle"

        reply = await _find(self.shell_channel, is_ours, deadline)
        if not reply or "protocol_version" not in reply["content"]:
            return False
        self._handle_kernel_info_reply(reply)
        return bool(await _find(self.iopub_channel, is_our_end, deadline))


class FastReadyAsyncClient(_FastReady, AsyncKernelClient):
    wait_for_ready = _FastReady._async_wait_for_ready


class FastReadyBlockingClient(_FastReady, BlockingKernelClient):
    wait_for_ready = run_sync(_FastReady._async_wait_for_ready)


_REPLACEMENTS = {
    AsyncKernelClient: FastReadyAsyncClient,
    BlockingKernelClient: FastReadyBlockingClient,
}


def use_fast_ready_clients(manager: Any) -> None:
    """A client class that somebody chose is left alone."""
    if fast := _REPLACEMENTS.get(getattr(manager, "client_factory", KernelClient)):
        manager.client_factory = fast
