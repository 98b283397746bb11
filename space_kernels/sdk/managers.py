"""Kernel managers for nbclient and its kin. No kernel name can lead them to a host kernel."""

from collections.abc import Sequence
from typing import Any

import zmq.asyncio
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from space_kernels.client.fast_ready import FastReadyAsyncClient
from space_kernels.errors import SpaceKernelsError
from space_kernels.sdk.limits import Workspace, limits
from space_kernels.sdk.remote import Remote


class _ManagedClient(FastReadyAsyncClient):
    """Has no thread or context of its own: nbclient abandons it if it was handed the manager."""

    def _context_default(self) -> zmq.asyncio.Context:
        return zmq.asyncio.Context.instance()

    def start_channels(
        self,
        shell: bool = True,
        iopub: bool = True,
        stdin: bool = True,
        hb: bool = False,  # the manager knows whether the kernel lives
        control: bool = True,
    ) -> None:
        super().start_channels(shell, iopub, stdin, hb, control)


class KernelManager(AsyncKernelManager):
    """Starts a kernel of `profile`, whatever `kernel_name` says. The limits are as for `start`."""

    def __init__(
        self,
        profile: str = "python",
        *,
        allow: Sequence[str] | None = None,
        deny: Sequence[str] = (),
        workspace: Workspace | None = None,
        package_index: bool = False,
        **traits: Any,
    ) -> None:
        # Traitlets would only warn of a misspelt limit, and the kernel would then go without it.
        if unknown := sorted(traits.keys() - self.class_trait_names() - {"owns_kernel"}):
            raise TypeError(f"KernelManager() got an unexpected keyword argument {unknown[0]!r}")
        super().__init__(**{"client_factory": _ManagedClient, **traits})
        self._limits = limits(allow, deny, workspace, package_index)
        provisioner = {"provisioner_name": "space-provisioner", "config": {"profile": profile}}
        self._spec = KernelSpec(argv=[], metadata={"kernel_provisioner": provisioner})

    @classmethod
    def using(cls, profile: str = "python", **narrowed: Any) -> "type[KernelManager]":
        """A class with these arguments built in, for nbclient's `kernel_manager_class`."""

        class Bound(KernelManager):
            def __init__(self, **traits: Any) -> None:
                super().__init__(profile, **narrowed, **traits)

        return Bound

    @property
    def kernel_spec(self) -> KernelSpec:
        return self._spec

    async def _async_launch_kernel(self, kernel_cmd: list[str], **options: Any) -> None:
        options["space"] = {**options.get("space", {}), "limits": self._limits}
        await super()._async_launch_kernel(kernel_cmd, **options)


class BorrowingManager(AsyncKernelManager):
    """Lends a kernel that belongs to someone else, so it neither starts nor ends one."""

    def __init__(self, remote: Remote) -> None:
        super().__init__(kernel_id=remote.id, client_factory=_ManagedClient, owns_kernel=False)
        self._remote = remote
        self.load_connection_info(remote.connection)  # type: ignore[arg-type]

    @property
    def has_kernel(self) -> bool:
        return True

    async def _async_start_kernel(self, *arguments: Any, **options: Any) -> None:
        raise SpaceKernelsError(
            f"Kernel {self.kernel_id} is only lent to this manager, which cannot start it anew.",
            "Roll it back, or start another.",
        )

    async def _async_is_alive(self) -> bool:
        return bool((description := await self._remote.describe()) and not description.exited)

    async def _async_interrupt_kernel(self) -> None:
        await self._remote.interrupt()

    def cleanup_ipc_files(self) -> None:
        """Its other clients still need them."""

    start_kernel = restart_kernel = _async_restart_kernel = _async_start_kernel
    is_alive = _async_is_alive
    interrupt_kernel = _async_interrupt_kernel
