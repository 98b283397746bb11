"""A user's kernel: addresses and a key that stay, in front of a process and a VM that may not."""

import asyncio
import json
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from space_kernels import files
from space_kernels.config import Profile
from space_kernels.daemon import notices
from space_kernels.daemon.sandbox import Sandbox
from space_kernels.daemon.sharing import FileService, Share
from space_kernels.daemon.startup import HOME, Startup, passed_environment
from space_kernels.daemon.templates import Template
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.jupyter import Message
from space_kernels.link.streams import Stream
from space_kernels.relay.relay import Relay
from space_kernels.vmm.choice import EMULATED

_KILL_SECONDS = 60
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """What a client supplies with each start and restart."""

    cwd: str
    env: Mapping[str, str]
    private: list[str]
    environments: list[str]


class Kernel:
    def __init__(
        self,
        kernel_id: str,
        key: str,
        profile: Profile,
        template: Template,
        share: Share | None,
        folder: Path,
        new_sandbox: Callable[[], Awaitable[Sandbox]],
    ) -> None:
        self.id, self.profile, self.template = kernel_id, profile, template
        self._key, self._new_sandbox = key, new_sandbox
        self._share = share
        self._created = time.time()
        self._sandbox: Sandbox | None = None
        self._lock = asyncio.Lock()
        self._last_notice: tuple[str, str] | None = None
        self.run = 0  # counts the processes, so that news of an old one is not taken for the new
        self.exit_code: int | None = None
        self.on_exit: Callable[[int, int], None] = lambda run, code: None
        self.stopped = asyncio.Event()
        self.relay = Relay(folder, key.encode(), self)

    @property
    def connection_info(self) -> dict[str, Any]:
        return {**self.relay.sockets.addresses, "key": self._key, "signature_scheme": "hmac-sha256"}

    def connection_file(self) -> Path:
        path = self.relay.sockets.folder / "kernel.json"
        files.write_atomically(path, json.dumps(self.connection_info).encode())
        return path

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "profile": self.profile.name,
            "state": "running",
            "vmm": self.template.vmm_name,
            "emulated": self.template.vmm_name == "qemu",
            "pid": self._sandbox.vm.process.pid if self._sandbox else None,
            "created": self._created,
        }

    async def launch(self, launch: Launch) -> None:
        """Start the kernel, or restart it: a new process in the same VM, so the disk is kept."""
        async with self._lock:
            if self.stopped.is_set():
                raise SpaceKernelsError("The kernel was stopped.", "Start a new one.")
            self.relay.detach()
            if not (sandbox := await self._with_new_process()):
                sandbox = self._sandbox = await self._new_sandbox()
                await self._show_workspace(sandbox)
            cwd = self._share.cwd(launch.cwd) if self._share else HOME
            await self._startup(sandbox).claim(cwd, passed_environment(self.profile, launch.env))
            self.run += 1
            self.exit_code = None
            sandbox.owner = self
            self.relay.sockets.advertise()
            self.relay.forget_shutdown_requests()
            self.relay.attach(sandbox)

    async def _with_new_process(self) -> Sandbox | None:
        if not (sandbox := self._sandbox):
            return None
        sandbox.owner = None
        self.relay.forget_unanswered()
        try:
            sandbox.post("signal", number=signal.SIGKILL)
            await sandbox.until(lambda: sandbox.exit, _KILL_SECONDS)
            if sandbox.failure:
                raise sandbox.failure
        except SpaceKernelsError as error:
            log.warning("Kernel %s gets a new VM: %s", self.id, error.cause)
            self._sandbox = None
            await sandbox.destroy()
            return None
        await self._startup(sandbox).start()
        await self._startup(sandbox).individualise()
        return sandbox

    def _startup(self, sandbox: Sandbox) -> Startup:
        return Startup(sandbox, self.template.kernel, self.profile)

    async def _show_workspace(self, sandbox: Sandbox) -> None:
        if self._share:
            sandbox.files = FileService(self._share.open(), sandbox.connection)
            await sandbox.order("share", path=self._share.root)

    def signal(self, number: int) -> None:
        if self.exit_code is not None or not self._sandbox:
            return
        if number == signal.SIGINT and self.template.kernel.interrupt_mode == "message":
            self._sandbox.tell(Stream.CONTROL, "interrupt_request")
        else:
            self._sandbox.post("signal", number=number)
        if number == signal.SIGKILL:  # its outcome is certain, so nobody need wait for the guest
            self.relay.forget_unanswered()
            self._ended(-number, "")

    async def stop(self) -> None:
        self._ended(-signal.SIGKILL, "The kernel was stopped.")
        if self._sandbox:
            await self._sandbox.destroy()  # also ends a launch that holds the lock
        async with self._lock:
            if self._sandbox:
                await self._sandbox.destroy()
            if not self.stopped.is_set():
                self.relay.close()
                self.stopped.set()

    def _ended(self, code: int, reason: str) -> None:
        if self.exit_code is None:
            self.exit_code = code
            self.relay.detach()
            self.relay.fail_unanswered("KernelDied", reason)
            self.on_exit(self.run, code)

    def messages_arrived(self) -> None:
        self.relay.pump_soon()

    def kernel_said(self, message: Message) -> None:
        if message.type == "kernel_info_reply" and self.template.vmm_name == "qemu":
            content = message.content
            content["banner"] = f"{content.get('banner', '')}\n{EMULATED}\n"
            message.frames[3] = json.dumps(content).encode()
        elif text := notices.about(message, self.profile):
            last, self._last_notice = self._last_notice, (message.parent_id, text)
            if last != self._last_notice:
                content = {"name": "stderr", "text": text + "\n"}
                self.relay.publish("stream", content, message.parent)

    def out_of_memory(self) -> None:
        self.relay.notify(notices.out_of_memory(self.profile))

    def kernel_exited(self, code: int) -> None:
        self._ended(code, f"The kernel exited with status {code}.")

    def vm_failed(self, error: SpaceKernelsError) -> None:
        log.warning("Kernel %s lost its VM: %s", self.id, error)
        self._ended(1, f"{error.cause} A restart gives a new VM with an empty disk.")
