"""The server's kernel manager, for kernels that can sleep and that outlive the server."""

import asyncio
import contextlib
import contextvars
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import NoSuchKernel
from jupyter_core.utils import ensure_async
from jupyter_server.prometheus.metrics import KERNEL_CURRENTLY_RUNNING_TOTAL
from jupyter_server.services.kernels.kernelmanager import MappingKernelManager

from space_kernels.client.daemon import Client
from space_kernels.config.kernelspecs import is_sandboxed
from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.provisioner import SpaceProvisioner
from space_kernels.server import metrics
from space_kernels.server.events import Events

# The culler ends in the same `shutdown_kernel` as a user's Shut Down.
_culling = contextvars.ContextVar("culling", default=False)


class Kernels(MappingKernelManager):
    def set_up_space(self, client: Client, events: Events) -> None:
        self._space_client, self._space_events = client, events
        self._last_traffic = datetime.now(UTC)
        self._space_starting: set[str] = set()
        events.is_ours = lambda kernel_id: (
            kernel_id in self._space_starting or self.holds(kernel_id)
        )

    def holds(self, kernel_id: str) -> bool:
        """Whether this is one of the server's kernels, and in a microVM."""
        provisioner = getattr(self._kernels.get(kernel_id), "provisioner", None)
        return isinstance(provisioner, SpaceProvisioner)

    def held(self) -> list[str]:
        return [kernel_id for kernel_id in self._kernels if self.holds(kernel_id)]

    def in_state(self, state: str) -> list[str]:
        return [each for each in self.held() if self._space_events.states.get(each) == state]

    def note_use(self, kernel_id: str) -> None:
        """For Jupyter's culler, which sees only the kernel's messages."""
        if kernel := self._kernels.get(kernel_id):
            kernel.last_activity = datetime.now(UTC)

    def __len__(self) -> int:
        """`shutdown_no_activity_timeout` waits for this to be 0."""
        return super().__len__() - len(self.in_state("suspended"))

    @property
    def last_kernel_activity(self) -> datetime:
        """A cell that prints nothing is activity too, or JupyterHub would cull the server."""
        running = (self._kernels[each] for each in self.in_state("running"))
        if any(kernel.execution_state == "busy" for kernel in running):
            self._last_traffic = datetime.now(UTC)
        return self._last_traffic

    @last_kernel_activity.setter
    def last_kernel_activity(self, moment: datetime) -> None:
        self._last_traffic = moment

    async def is_sandboxed(self, kernel_name: str | None) -> bool:
        name = self.default_kernel_name if kernel_name is None else kernel_name
        try:
            assert self.kernel_spec_manager
            spec = await ensure_async(self.kernel_spec_manager.get_kernel_spec(name))
        except (NoSuchKernel, OSError, ValueError):
            return False
        return is_sandboxed(spec.metadata)

    async def start_kernel(self, *, kernel_id: str | None = None, **options: Any) -> str:  # type: ignore[override]
        start: Any = super().start_kernel
        if kernel_id in self._kernels or not await self.is_sandboxed(options.get("kernel_name")):
            return str(await start(kernel_id=kernel_id, **options))
        kernel_id, began = kernel_id or self.new_kernel_id(**options), time.monotonic()
        with contextlib.suppress(SpaceKernelsError):  # the start itself will say what is wrong
            await self._space_events.follow()
        self._space_starting.add(kernel_id)
        try:
            await start(kernel_id=kernel_id, **options)
        except Exception:
            # Jupyter leaves it there, and then trips over it when the server stops.
            self._pending_kernels.pop(kernel_id, None)
            raise
        finally:
            self._space_starting.discard(kernel_id)
        if "space" not in options:
            self._kernels[kernel_id].ready.add_done_callback(
                lambda _: metrics.START_SECONDS.observe(time.monotonic() - began)
            )
        return kernel_id

    async def take_up(self, kernel_id: str, kernel_name: str, **options: Any) -> None:
        """Become the client of a kernel that has none, without waking it."""
        if not await self.is_sandboxed(kernel_name):
            raise NotFound(
                f"The kernelspec {kernel_name!r} is gone.",
                "Run `space-kernels setup`, and restart the server.",
            )
        # Finding a killed server's file, Jupyter would assume that it had loaded it.
        Path(self.connection_dir, f"kernel-{kernel_id}.json").unlink(missing_ok=True)
        try:
            await self.start_kernel(
                kernel_id=kernel_id, kernel_name=kernel_name, space={"attach": True}, **options
            )
            kernel = self._kernels[kernel_id]
            await asyncio.wrap_future(kernel.ready)
            if finishing := self._pending_kernel_tasks.pop(kernel_id, None):
                await finishing
            described = await self._space_client.async_ask(calls.Describe(kernel_id))
        except Exception:
            self.let_go(kernel_id)
            raise
        self._space_events.states[kernel_id] = described.state
        kernel.execution_state = "busy" if described.busy else "idle"
        if described.busy:
            # The first websocket would wait a minute for the answer, behind the running cell.
            kernel._kernel_info_future = asyncio.get_running_loop().create_future()
            kernel._kernel_info_future.set_result({})

    def let_go(self, kernel_id: str) -> None:
        """Leave a kernel to the daemon, which keeps it if it is lasting."""
        self._pending_kernels.pop(kernel_id, None)
        if not self.holds(kernel_id):
            return
        self.stop_watching_activity(kernel_id)
        self.stop_buffering(kernel_id)
        kernel: Any = self.remove_kernel(kernel_id)
        KERNEL_CURRENTLY_RUNNING_TOTAL.labels(type=kernel.kernel_name).dec()
        kernel.stop_restarter()
        kernel.cleanup_connection_file()
        kernel.provisioner.detach()
        self._space_events.states.pop(kernel_id, None)

    def let_all_go(self) -> None:
        for kernel_id in self.held():
            if not self._kernels[kernel_id].shutting_down:
                self.let_go(kernel_id)

    async def cull_kernel_if_idle(self, kernel_id: str) -> None:
        if kernel_id in self.in_state("suspended"):
            return
        alive = self.holds(kernel_id) and self._kernels[kernel_id].execution_state != "dead"
        before = _culling.set(alive)
        try:
            await super().cull_kernel_if_idle(kernel_id)
        finally:
            _culling.reset(before)

    async def shutdown_kernel(self, kernel_id: str, *arguments: Any, **options: Any) -> None:  # type: ignore[override]
        if _culling.get():
            await self._suspend_idle(kernel_id)
            return
        ready = self._kernels[kernel_id].ready if self.holds(kernel_id) else None
        if ready and ready.done() and not ready.cancelled() and ready.exception():
            # After a failed restart Jupyter only forgets the kernel, and it would come back.
            with contextlib.suppress(SpaceKernelsError):
                if not (await self._space_client.async_ask(calls.Describe(kernel_id))).attached:
                    await self._space_client.async_ask(calls.Stop(kernel_id))
        shut_down: Any = super().shutdown_kernel
        await ensure_async(shut_down(kernel_id, *arguments, **options))

    async def _suspend_idle(self, kernel_id: str) -> None:
        try:
            await self._space_client.async_ask(calls.Suspend(kernel_id, spare_jobs=True))
            self.log.info("Kernel %s was suspended instead.", kernel_id)
        except SpaceKernelsError as error:
            self.log.warning("Kernel %s keeps running. %s", kernel_id, error)
