"""The kernel provisioner: Jupyter's process calls, passed on to the daemon."""

import asyncio
import contextlib
import os
import secrets
import signal
import time
from collections.abc import Mapping
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase
from traitlets import Unicode

from space_kernels.client.daemon import Client, Response, Unreachable
from space_kernels.client.fast_ready import use_fast_ready_clients
from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace.host import off_limits

_GRACE_SECONDS = 2.0
_OUTAGE_SECONDS = 600  # how long a system daemon may take to come back
_warned: set[str] = set()


def launch_request(
    client: Client, cwd: str | os.PathLike[str] | None, env: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "cwd": os.path.abspath(cwd or "."),
        "env": dict(env),
        "private": off_limits.private_folders(client.paths),
        "environments": off_limits.python_environments(),
        "porter": client.porter_name,
    }


class SpaceProvisioner(KernelProvisionerBase):
    profile = Unicode("python", config=True, help="The profile in config.toml to run.")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        use_fast_ready_clients(self.parent)
        self._client = Client()
        self._lease: Response | None = None
        self._run = 0
        self._exit_code: int | None = 0
        self._launched = False
        self._lost_at: float | None = None
        self._settled = True  # during a launch, the lease's lines are the launch's to read

    @property
    def has_process(self) -> bool:
        return self._launched

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        return await super().pre_launch(cmd=[], **kwargs)

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        launch = launch_request(self._client, kwargs.get("cwd"), kwargs["env"])
        await self.poll()
        self._settled = False
        try:
            if self._lease:
                launched = await self._client.async_call(
                    "restart", kernel=self.kernel_id, launch=launch
                )
            else:
                launched = await self._start(launch, dict(kwargs.get("space") or {}))
        except BaseException:
            # Jupyter calls no cleanup after a failed launch.
            self._drop_lease()
            raise
        finally:
            self._settled = True
        self._run, self._exit_code, self._launched = launched["run"], None, True
        if (warning := launched["warning"]) and warning not in _warned:
            _warned.add(warning)
            self.log.warning("%s", warning)
        info: KernelConnectionInfo = launched["connection"]
        info["key"] = launched["connection"]["key"].encode()  # typed str, but must be bytes
        self.connection_info = info
        return info

    async def _start(self, launch: dict[str, Any], options: dict[str, Any]) -> Any:
        # The options come again with each restart, by when the kernel may have been stopped.
        if options.pop("attach", False) and not self.connection_info:
            self._lease = await self._client.async_open("attach", kernel=self.kernel_id)
            return await self._lease.async_result()
        session = getattr(self.parent, "session", None)
        key = session.key.decode() if session and session.key else secrets.token_hex(16)
        self._lease = await self._client.async_open(
            "start", kernel=self.kernel_id, key=key, profile=self.profile, launch=launch, **options
        )
        return await self._lease.async_result(lambda text: self.log.info("%s", text))

    def _drop_lease(self) -> None:
        if self._lease:
            self._lease.close()
        self._lease = None
        self._exit_code = 1 if self._exit_code is None else self._exit_code

    def detach(self) -> None:
        """Let go of the kernel. If it is a lasting one, it carries on."""
        self._exit_code, self._launched = 0, False
        self._drop_lease()

    async def poll(self) -> int | None:
        if self._lease and self._settled:
            while news := self._lease.poll():
                if news["run"] == self._run:
                    self._exit_code = news["exit"]
            if self._lease.ended:
                await self._reattach()
            else:  # this brings back a porter that was killed
                with contextlib.suppress(SpaceKernelsError):
                    await self._client.hold_porter()
        return self._exit_code

    async def _reattach(self) -> None:
        """The daemon has gone. The next one has the kernel, if it could be saved."""
        if self._exit_code is not None:
            self._drop_lease()
            return
        assert self._lease
        self._lease.close()
        self._settled = False
        try:
            self._lease = await self._client.async_open("attach", kernel=self.kernel_id)
            self._run, self._lost_at = (await self._lease.async_result())["run"], None
        except Unreachable:
            self._lost_at = self._lost_at or time.monotonic()
            if time.monotonic() - self._lost_at > _OUTAGE_SECONDS:
                self._drop_lease()
        except SpaceKernelsError:
            self._drop_lease()
        finally:
            self._settled = True

    async def _exit(self) -> int | None:
        while await self.poll() is None and self._lease:
            is_open = self._settled and not self._lease.ended
            await (self._lease.readable() if is_open else asyncio.sleep(0.05))
        return self._exit_code

    async def wait(self) -> int | None:
        code = await self._exit()
        self._launched = False
        return code

    async def send_signal(self, signum: int) -> None:
        if await self.poll() is None:
            leaving = bool(getattr(self.parent, "shutting_down", False))
            try:
                await self._client.async_call(
                    "signal", kernel=self.kernel_id, number=signum, leaving=leaving
                )
            except Unreachable:
                if not leaving and signum == signal.SIGINT:
                    raise
                self._drop_lease()  # a shutdown must not wait for the daemon's return

    async def kill(self, restart: bool = False) -> None:
        await self.send_signal(signal.SIGKILL)
        await self._exit()

    async def terminate(self, restart: bool = False) -> None:
        await self.send_signal(signal.SIGTERM)

    async def shutdown_requested(self, restart: bool = False) -> None:
        # Jupyter would notice the exit only at its next poll, up to 100 ms later.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exit(), _GRACE_SECONDS)

    async def cleanup(self, restart: bool = False) -> None:
        if restart:  # the only call that tells the truth about a restart
            return
        await self.poll()
        if self._lease:
            # Closing the lease is enough, but this waits until all is gone.
            with contextlib.suppress(SpaceKernelsError):
                await self._client.async_call("release", kernel=self.kernel_id)
        self._drop_lease()
        self._launched = False
