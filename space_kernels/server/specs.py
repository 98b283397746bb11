"""Recognises our kernelspecs, and installs those that a system daemon offers."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager

from space_kernels import kernelspecs
from space_kernels.client import Client
from space_kernels.server.errand import Errand


def is_sandboxed(metadata: Mapping[str, Any]) -> bool:
    stanza = metadata.get("kernel_provisioner")
    return isinstance(stanza, dict) and stanza.get("provisioner_name") == kernelspecs.PROVISIONER


class Offer:
    def __init__(
        self, client: Client, log: logging.Logger, on_installed: Callable[[], None]
    ) -> None:
        self._client, self._on_installed, self.installed = client, on_installed, False
        self.errand = Errand(self._install, "The microVM kernels are not on offer yet.", log)

    async def _install(self) -> None:
        if not self.installed:
            specs = await self._client.async_call("kernelspecs")
            await asyncio.to_thread(kernelspecs.install, specs)
            self.installed = True
            self._on_installed()

    async def wait(self) -> None:
        if not self.installed:
            await self.errand.wait()


class OfferedSpecs(KernelSpecManager):
    """The first page may ask before the daemon has answered, or the daemon may start late."""

    offer: Offer

    def get_all_specs(self) -> Any:
        # Jupyter's handlers accept either, as a gateway's manager is asynchronous.
        return super().get_all_specs() if self.offer.installed else self._specs_after_offer()

    async def _specs_after_offer(self) -> Any:
        await self.offer.wait()
        return super().get_all_specs()
