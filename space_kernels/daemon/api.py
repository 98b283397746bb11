"""The daemon's private API: `POST /v1/CALL` with JSON arguments, answered in lines of JSON.

Any number of `progress` lines come first, then one `result` or `error`. After `start` the response
stays open as the kernel's lease: it reports each exit, and the kernel ends when it closes.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import msgspec
from tornado import web

from space_kernels.daemon.kernel import Kernel, Launch
from space_kernels.daemon.service import Service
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
                kernel.on_exit = lambda run, code: self._say(run=run, exit=code)
                if kernel.exit_code is not None:
                    kernel.on_exit(kernel.run, kernel.exit_code)
                ends = [asyncio.create_task(end.wait()) for end in (self._hung_up, kernel.stopped)]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                for end in ends:
                    end.cancel()
                await self._service.stop(kernel)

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
        self._activity.finished.set()

    async def _call_prepare(self, profile: str, recheck_host: bool = False) -> None:
        if recheck_host:
            self._service.templates.forget_choice()
        await self._service.prepare(profile, self._progress)

    async def _call_list(self) -> list[dict[str, Any]]:
        return [kernel.describe() for kernel in self._service.kernels.values()]

    async def _call_start(self, kernel: str, key: str, profile: str, launch: Any) -> dict[str, Any]:
        request = msgspec.convert(launch, Launch)
        self._leased = await self._service.start(kernel, key, profile, request, self._progress)
        return _launched(self._leased)

    async def _call_restart(self, kernel: str, launch: Any) -> dict[str, Any]:
        found = self._service.find(kernel)
        await found.launch(msgspec.convert(launch, Launch))
        return _launched(found)

    async def _call_signal(self, kernel: str, number: int) -> None:
        if found := self._service.kernels.get(kernel):
            found.signal(number)

    async def _call_release(self, kernel: str) -> None:
        if found := self._service.kernels.get(kernel):
            await self._service.stop(found)

    async def _call_stop(self, kernel: str) -> None:
        await self._service.stop(self._service.find(kernel))

    async def _call_connect(self, kernel: str) -> str:
        return str(self._service.find(kernel).connection_file())


def _launched(kernel: Kernel) -> dict[str, Any]:
    warning = kernel.template.warning
    return {"connection": kernel.connection_info, "run": kernel.run, "warning": warning}


class Activity:
    """Decides when the daemon is finished: on request, or after `idle_seconds` with no caller."""

    def __init__(self, idle_seconds: float | None) -> None:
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
            self._timer = loop.call_later(self._idle_seconds, self.finished.set)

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
