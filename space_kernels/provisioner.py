"""The kernel provisioner: Jupyter's process calls, passed on to the daemon."""

import asyncio
import contextlib
import os
import secrets
import signal
import time
from collections.abc import Mapping
from typing import Any, cast

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase
from traitlets import Unicode

from space_kernels.base.time_zone import local_zone
from space_kernels.client.daemon import Client, Response, warn_once
from space_kernels.client.fast_ready import use_fast_ready_clients
from space_kernels.errors import BadInput, SpaceKernelsError, Unreachable
from space_kernels.protocol import calls
from space_kernels.workspace.host import off_limits

_GRACE_SECONDS = 2.0
_OUTAGE_SECONDS = 600  # how long a system daemon may take to come back


def launch_request(
    client: Client, cwd: str | os.PathLike[str] | None, env: Mapping[str, str]
) -> calls.Launch:
    private, pythons = off_limits.private_folders(client.paths), off_limits.python_environments()
    folder, zone = os.path.abspath(cwd or "."), local_zone(env)
    return calls.Launch(folder, dict(env), private, pythons, client.file_server_name, zone)


def share_request(
    client: Client, kernel: str, folder: str | os.PathLike[str], *, write: bool, cwd: str = "."
) -> calls.Share:
    """A relative `folder` starts from `cwd`."""
    path = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    return calls.Share(kernel, path, launch_request(client, cwd, {}), write)


class SpaceProvisioner(KernelProvisionerBase):
    profile = Unicode("python", config=True, help="The profile in config.toml to run.")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        use_fast_ready_clients(self.parent)
        self._client = Client()
        self._attachment: Response[calls.Launched] | None = None
        self._ours = False  # to end at the cleanup, with or without an attachment
        self._run = 0
        self._exit_code: int | None = 0
        self._launched = False
        self._lost_at: float | None = None
        self._settled = True  # during a launch, the attachment's lines are the launch's to read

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
            if self._attachment:
                launched = await self._client.async_ask(calls.Restart(self.kernel_id, launch))
            else:
                launched = await self._start(launch, dict(kwargs.get("space") or {}))
        except BaseException:
            # Jupyter calls no cleanup after a failed launch.
            self._drop_attachment()
            raise
        finally:
            self._settled = True
        self._run, self._exit_code = launched.run, None
        self._launched = self._ours = True
        if launched.warning:
            warn_once(launched.warning, self.log)
        info = cast(KernelConnectionInfo, launched.connection)
        info["key"] = launched.connection["key"].encode()  # typed str, but must be bytes
        self.connection_info = info
        return info

    async def _start(self, launch: calls.Launch, options: dict[str, Any]) -> calls.Launched:
        # The options come again with each restart, by when the kernel may have been stopped.
        if options.pop("attach", False) and not self.connection_info:
            return await self._attach(calls.Attach(self.kernel_id))
        session = getattr(self.parent, "session", None)
        key = session.key.decode() if session and session.key else secrets.token_hex(16)
        try:
            start = calls.Start(self.kernel_id, key, self.profile, launch, **options)
        except TypeError as error:
            raise BadInput(f"The options in `space` are wrong: {error}.", "Correct them.") from None
        return await self._attach(start)

    async def _attach(self, call: calls.Call[calls.Launched]) -> calls.Launched:
        self._attachment = await self._client.async_open(call)
        return await self._attachment.async_result(lambda text: self.log.info("%s", text))

    def _drop_attachment(self, *, still_ours: bool = False) -> None:
        if self._attachment:
            self._attachment.close()
        self._attachment, self._ours = None, self._ours and still_ours
        self._exit_code = 1 if self._exit_code is None else self._exit_code

    def detach(self) -> None:
        """Let go of the kernel. If it is a lasting one, it carries on."""
        self._exit_code, self._launched = 0, False
        self._drop_attachment()

    async def poll(self) -> int | None:
        if self._attachment and self._settled:
            for line in self._attachment.arrived(calls.Exit):
                if line.run == self._run:
                    self._exit_code = line.exit
            if self._attachment.ended:
                await self._reattach()
            else:  # this brings back a file server that was killed
                with contextlib.suppress(SpaceKernelsError):
                    await self._client.hold_file_server()
        return self._exit_code

    async def _reattach(self) -> None:
        """The daemon has gone. The next one has the kernel, if it could be saved."""
        if self._exit_code is not None and not self._client.may_have_kernels():
            self._drop_attachment()
            return
        assert self._attachment
        self._attachment.close()
        self._settled = False
        try:
            self._run, self._lost_at = (await self._attach(calls.Attach(self.kernel_id))).run, None
            if self._exit_code is not None:  # a rollback may have revived it in the meantime
                described = await self._client.async_ask(calls.Describe(self.kernel_id))
                self._exit_code = self._exit_code if described.exited else None
        except Unreachable:
            self._lost_at = self._lost_at or time.monotonic()
            if time.monotonic() - self._lost_at > _OUTAGE_SECONDS:
                self._drop_attachment(still_ours=True)
        except SpaceKernelsError:
            self._drop_attachment()
        finally:
            self._settled = True

    async def _exit(self) -> int | None:
        while await self.poll() is None and self._attachment:
            is_open = self._settled and not self._attachment.ended
            await (self._attachment.readable() if is_open else asyncio.sleep(0.05))
        return self._exit_code

    async def wait(self) -> int | None:
        code = await self._exit()
        self._launched = False
        return code

    async def send_signal(self, signum: int) -> None:
        if await self.poll() is None:
            leaving = bool(getattr(self.parent, "shutting_down", False))
            try:
                await self._client.async_ask(calls.Signal(self.kernel_id, signum, leaving))
            except Unreachable:
                if not leaving and signum == signal.SIGINT:
                    raise
                self._drop_attachment(still_ours=True)  # a shutdown must not wait for the daemon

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
        if self._ours:
            # This waits until all is gone, and also ends a kernel that a daemon has kept for us.
            with contextlib.suppress(SpaceKernelsError):
                await self._client.async_ask(calls.Release(self.kernel_id))
        self._drop_attachment()
        self._launched = False
