"""The daemon's private API: `POST /v1/CALL` with JSON arguments, answered in lines of JSON.

Any number of `progress` lines come first, then one `result` or `error`. After `start` the response
stays open as the kernel's lease: it reports each exit, and the kernel ends when it closes.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from tornado import web

from space_kernels import files
from space_kernels.daemon.kernel import Kernel
from space_kernels.daemon.lifecycle import Event
from space_kernels.daemon.service import Service
from space_kernels.daemon.sharing import Launch
from space_kernels.egress.rules import read_rule
from space_kernels.errors import SpaceKernelsError
from space_kernels.revision import revision

log = logging.getLogger(__name__)


class Call(web.RequestHandler):
    def initialize(self, service: Service, activity: "Activity") -> None:
        self._service, self._activity = service, activity
        self._hung_up = asyncio.Event()
        self._leased: Kernel | None = None

    def on_connection_close(self) -> None:
        self._hung_up.set()

    def _say(self, **line: Any) -> None:
        self.write(json.dumps(line) + "\n")
        self.flush().add_done_callback(lambda sent: sent.exception())  # a hang-up is no error

    async def post(self, name: str) -> None:
        self.set_header("Content-Type", "application/x-ndjson")
        with self._activity.during_call():
            self._say(**await self._outcome(name))
            if kernel := self._leased:
                await self._hold_lease(kernel)

    def _lease(self, kernel: Kernel) -> dict[str, Any]:
        self._leased = kernel
        kernel.on_exit = lambda run, code: self._say(run=run, exit=code)
        return _launched(kernel)

    async def _hold_lease(self, kernel: Kernel) -> None:
        if kernel.exit_code is not None:
            self._say(run=kernel.run, exit=kernel.exit_code)
        ends = [asyncio.create_task(end.wait()) for end in (self._hung_up, kernel.stopped)]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for end in ends:
            end.cancel()
        await self._service.release(kernel)

    async def _outcome(self, name: str) -> dict[str, Any]:
        try:
            if not (call := getattr(self, f"_call_{name}", None)):
                raise SpaceKernelsError(
                    f"The running daemon is too old to know {name!r}.",
                    "Run `space-kernels daemon stop`; the next command starts a new one.",
                )
            return {"result": await call(**json.loads(self.request.body))}
        except SpaceKernelsError as error:
            return {"error": [error.cause, error.fix, error.detail]}
        except Exception as error:
            log.exception("The call %s failed", name)
            cause = f"The daemon failed with {type(error).__name__}: {error}."
            return {"error": [cause, f"Its log is {self._service.paths.log}.", ""]}

    def _progress(self, text: str) -> None:
        self._say(progress=text)

    async def _call_status(self) -> dict[str, Any]:
        pools = {
            name: {"size": pool.size, "pids": [each.vm.process.pid for each in pool.ready]}
            for name, pool in self._service.pools.items()
        }
        kernels = len(self._service.kernels)
        return {"pid": os.getpid(), "revision": revision(), "kernels": kernels, "pools": pools}

    async def _call_shutdown(self) -> None:
        await self._service.suspend_all()
        self._activity.finished.set()

    async def _call_prepare(self, profile: str, recheck_host: bool = False) -> None:
        if recheck_host:
            self._service.templates.forget_choice()
        await self._service.prepare(profile, self._progress)

    async def _call_list(self) -> list[dict[str, Any]]:
        return [_described(kernel) for kernel in self._service.kernels.values()]

    async def _call_start(self, kernel: str, key: str, profile: str, launch: Any) -> dict[str, Any]:
        if kernel in self._service.kernels:
            return await self._call_attach(kernel)
        request = msgspec.convert(launch, Launch)
        started = await self._service.start(kernel, key, profile, request, self._progress)
        return self._lease(started)

    async def _call_attach(self, kernel: str) -> dict[str, Any]:
        """Take the lease of a kernel that has outlived its daemon or its client."""
        found = self._service.kernels.get(kernel)
        if not found or found.on_exit:
            raise SpaceKernelsError(
                f"Kernel {kernel!r} is gone, or has a client.", "Start another."
            )
        found.relay.sockets.advertise()
        return self._lease(found)

    async def _call_restart(self, kernel: str, launch: Any) -> dict[str, Any]:
        found = self._service.find(kernel)
        await self._service.restart(found, msgspec.convert(launch, Launch))
        return _launched(found)

    async def _call_signal(self, kernel: str, number: int, leaving: bool) -> None:
        if found := self._service.kernels.get(kernel):
            found.signal(number, leaving=leaving)

    async def _call_release(self, kernel: str) -> None:
        if found := self._service.kernels.get(kernel):
            await self._service.stop(found)

    async def _call_stop(self, kernel: str) -> None:
        await self._service.stop(self._service.find(kernel))

    async def _call_connect(self, kernel: str) -> str:
        found = self._service.find(kernel)
        found.relay.sockets.advertise()
        path = found.relay.sockets.folder / "kernel.json"
        files.write_atomically(path, json.dumps(_connection_info(found)).encode())
        return str(path)

    async def _call_pause(self, kernel: str) -> None:
        await self._service.find(kernel).apply(Event.PAUSE)

    async def _call_suspend(self, kernel: str) -> None:
        await self._service.find(kernel).apply(Event.SUSPEND)

    async def _call_resume(self, kernel: str) -> None:
        await self._service.find(kernel).apply(Event.RESUME)

    async def _call_checkpoint(self, kernel: str, name: str | None = None) -> dict[str, Any]:
        if name is not None and not (name.strip() and name.isprintable() and len(name) <= 200):
            raise SpaceKernelsError(
                f"{name!r} cannot name a snapshot.", "Use a short line of text."
            )
        found = self._service.find(kernel)
        summary = await found.apply(Event.CHECKPOINT, name)
        return {**msgspec.to_builtins(summary), "frozen_seconds": found.body.frozen_for}

    async def _call_snapshots(self, kernel: str | None = None) -> Any:
        await self._service.archive.tidied()
        return msgspec.to_builtins(await self._service.snapshots(kernel))

    async def _call_rollback(self, kernel: str, snapshot: str) -> str:
        return await self._service.roll_back(self._service.find(kernel), snapshot)

    async def _call_fork(self, kernel: str, snapshot: str | None = None, count: int = 1) -> Any:
        return await self._service.fork(kernel, snapshot, count)

    async def _call_export_disk(self, snapshot: str, file: str) -> None:
        await asyncio.to_thread(self._service.archive.export_disk, snapshot, Path(file))

    async def _call_rotate_key(self, to: str | None = None) -> None:
        await asyncio.to_thread(self._service.archive.rotate_key, to)

    async def _call_egress_log(self, kernel: str) -> list[str]:
        return self._service.find(kernel).body.uplink.log

    async def _call_egress_rule(self, kernel: str, rule: str, allow: bool) -> None:
        await self._service.find(kernel).add_rule(read_rule(rule, "The rule"), allow=allow)

    async def _call_forward(self, kernel: str, port: int, host_port: int = 0) -> int:
        return await self._service.find(kernel).forward(port, host_port)

    async def _call_secret_set(self, name: str, value: str) -> None:
        await asyncio.to_thread(self._service.archive.set_secret, name, bytes.fromhex(value))

    async def _call_secret_list(self) -> list[str]:
        return await asyncio.to_thread(self._service.archive.secrets().names)

    async def _call_secret_remove(self, name: str) -> None:
        await asyncio.to_thread(self._service.archive.secrets().remove, name)


def _connection_info(kernel: Kernel) -> dict[str, Any]:
    signing = {"key": kernel.record.key, "signature_scheme": "hmac-sha256"}
    return kernel.relay.sockets.addresses | signing


def _launched(kernel: Kernel) -> dict[str, Any]:
    warning = kernel.body.template.warning if kernel.body.template else None
    return {"connection": _connection_info(kernel), "run": kernel.run, "warning": warning}


def _described(kernel: Kernel) -> dict[str, Any]:
    blueprint, sandbox = kernel.record.blueprint, kernel.body.sandbox
    return {
        "id": kernel.id,
        "profile": blueprint.profile.name,
        "state": kernel.state,
        "vmm": blueprint.vmm,
        "emulated": blueprint.vmm == "qemu",
        "pid": sandbox.vm.process.pid if sandbox else None,
        "created": kernel.record.created,
    }


class Activity:
    """Decides when the daemon is finished: on request, or after `idle_seconds` with no caller."""

    def __init__(self, idle_seconds: float | None, in_use: Callable[[], bool] = bool) -> None:
        self._in_use = in_use
        self.finished = asyncio.Event()
        self._idle_seconds = idle_seconds
        self._calls = 0
        self._timer: asyncio.TimerHandle | None = None
        self._count(0)

    def _count(self, change: int) -> None:
        self._calls += change
        if self._timer:
            self._timer.cancel()
        if not self._calls and self._idle_seconds:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._idle_seconds, self._finish_unless_in_use)

    def _finish_unless_in_use(self) -> None:
        if self._in_use():
            self._count(0)
        else:
            self.finished.set()

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)


def application(service: Service, activity: Activity) -> web.Application:
    route = (r"/v1/(\w+)", Call, {"service": service, "activity": activity})
    return web.Application([route], log_function=lambda handler: None)
