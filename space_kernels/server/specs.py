"""Installs the kernelspecs that a system daemon offers."""

import asyncio
from collections.abc import Callable
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager

from space_kernels.base.tasks import Job
from space_kernels.client.daemon import Client
from space_kernels.config import kernelspecs
from space_kernels.protocol import calls


class Offer:
    def __init__(self, client: Client, on_installed: Callable[[], None]) -> None:
        self._client, self._on_installed, self.installed = client, on_installed, False
        self.folders: dict[str, str] = {}  # by the kernelspec's name
        self._job = Job("Offering the microVM kernels", self._install, longest_pause=None)

    async def _install(self) -> None:
        if not self.installed:
            specs = await self._client.async_ask(calls.Kernelspecs())
            await asyncio.to_thread(kernelspecs.install, specs)
            names = [f"space-{profile}" for profile in specs]
            self.folders = {name.lower(): str(kernelspecs.folder() / name) for name in names}
            self.installed = True
            self._on_installed()

    async def wait(self) -> None:
        if not self.installed:
            await self._job.now()


class OfferedSpecs(KernelSpecManager):
    """Finds them even where JupyterHub's `disable_user_config` hides the rest of their folder."""

    offer: Offer

    def find_kernel_specs(self) -> dict[str, str]:
        allowed = self.allowed_kernelspecs or self.offer.folders
        offered = {name: path for name, path in self.offer.folders.items() if name in allowed}
        return offered | super().find_kernel_specs()

    def _find_spec_directory(self, kernel_name: str) -> str | None:
        return super()._find_spec_directory(kernel_name) or self.offer.folders.get(kernel_name)

    def get_all_specs(self) -> Any:
        """The first page may ask before the daemon has answered, or the daemon may start late."""
        # Jupyter's handlers accept either, as a gateway's manager is asynchronous.
        return super().get_all_specs() if self.offer.installed else self._specs_after_offer()

    async def _specs_after_offer(self) -> Any:
        await self.offer.wait()
        return super().get_all_specs()
