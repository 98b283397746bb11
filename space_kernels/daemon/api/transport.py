"""How the daemon's private API is spoken: `POST /v1/CALL` with JSON, answered in lines of JSON.

Any number of `progress` lines come first, then one `result` or `error`, perhaps with a `warning`.
A call can keep its response open after that, for more lines.
"""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

import msgspec
from tornado import iostream, web

from space_kernels.daemon.api.audit import Audit
from space_kernels.daemon.api.callers import Callers, peer_of
from space_kernels.daemon.api.idle_exit import IdleExit
from space_kernels.daemon.api.monitoring import Monitoring
from space_kernels.daemon.api.rations import Rationed, Rations
from space_kernels.daemon.daemon import Daemon
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.users.kernels import UserKernels
from space_kernels.errors import BadInput, NotPermitted, SpaceKernelsError
from space_kernels.protocol.calls import KernelCall, Work

_MOST_UNREAD = 2**20
_ADMIN = {"admin": True}
_type_hints = functools.cache(get_type_hints)
log = logging.getLogger(__name__)


class Api:
    """What all calls share."""

    def __init__(self, daemon: Daemon, idle_seconds: float | None) -> None:
        self.daemon, self.callers, self.rations = daemon, Callers(), Rations()
        self.idle_exit = IdleExit(idle_seconds, lambda: any(daemon.kernels()))
        self.monitoring: Monitoring | None = None
        self.audit: Audit | None = None
        if daemon.paths.system:
            target = daemon.config.current().system.audit_log or daemon.paths.state / "audit.log"
            self.monitoring, self.audit = Monitoring(daemon), Audit(target)
            daemon.observers.append(self.audit.happened)

    async def shut_down(self) -> None:
        """Raises, and the daemon stays, unless every kernel is saved."""
        with self.daemon.memory.closed():
            await self.daemon.drain()
        self.idle_exit.finished.set()


class Transport(web.RequestHandler):
    """A subclass has a method `_call_NAME` for each call. Its annotation is the call's contract."""

    _kernels: UserKernels

    def initialize(self, api: Api, public: bool) -> None:
        """On the `public` socket each caller is identified, and sees only what is theirs."""
        self._api, self._daemon, self._public = api, api.daemon, public
        self._hung_up = asyncio.Event()
        self._afterwards: Callable[[], Awaitable[None]] | None = None
        self._warnings: list[SpaceKernelsError] = []
        self._unread, self._answered, self._data = 0, False, b""

    def on_connection_close(self) -> None:
        self._hung_up.set()

    @property
    def _stream(self) -> iostream.IOStream:
        stream: iostream.IOStream = self.request.connection.stream  # type: ignore[union-attr]
        return stream

    def _say(self, **line: Any) -> "asyncio.Future[None]":
        """The future is done once the line is out."""
        text = json.dumps(line) + "\n"
        if self._unread > _MOST_UNREAD:  # the client has stopped reading
            self._stream.close()
        self._unread += len(text)
        self.write(text)
        sent = self.flush()

        def on_sent(_: object) -> None:
            self._unread = 0
            sent.exception()  # a hang-up is no error

        sent.add_done_callback(on_sent)
        return sent

    def _find(self, call: KernelCall[Any]) -> Kernel:
        return self._kernels.find(call.kernel)

    def _progress(self, text: str) -> None:
        self._say(progress=text)

    async def _until_hung_up_or(self, event: asyncio.Event) -> None:
        ends = [asyncio.create_task(end.wait()) for end in (self._hung_up, event)]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for end in ends:
            end.cancel()

    async def post(self, name: str) -> None:
        self.set_header("Content-Type", "application/x-ndjson")
        if self._stream.closed():
            return
        with contextlib.ExitStack() as ration:
            with self._api.idle_exit.during_call():
                outcome = await self._outcome(name, ration)
                warning = "\n".join(map(str, self._warnings))
                self._say(**outcome, **({"warning": warning} if warning else {}))
                self._answered = True
            if name != "watch":  # the quota of kernels bounds the others that stay open
                ration.close()
            if self._afterwards:
                await self._afterwards()

    async def _outcome(self, name: str, ration: contextlib.ExitStack) -> dict[str, Any]:
        began, self._caller = time.monotonic(), peer_of(self._stream.socket)
        handler = getattr(type(self), f"_call_{name}", None)
        call, outcome, api = None, "failed", self._api
        try:
            if self._public:
                token = self.request.headers.get("Authorization", "").removeprefix("token ")
                hub = self._daemon.config.current().system.hub
                self._caller = await api.callers.identify(self._caller, token, hub)
                ration.enter_context(api.rations.call(self._caller.user, name, time.monotonic()))
            if not handler:
                raise SpaceKernelsError(
                    f"The running daemon is too old to know {name!r}.",
                    "Ask your admin to upgrade it."
                    if self._public
                    else "Run `space-kernels daemon stop`; the next command starts a new one.",
                )
            call = self._read(_type_hints(handler)["call"])
            self._kernels = self._daemon.kernels_for(self._caller, getattr(call, "kernel", None))
            await self._kernels.cluster.before(name, getattr(call, "kernel", None))
            result = msgspec.to_builtins(await handler(self, call))
            outcome = "done"
            if not self._public and (problem := self._daemon.config.problem()):
                fix = f"{problem.fix} Until then, kernels keep the last good config."
                self._warnings.append(SpaceKernelsError(problem.cause, fix))
            return {"result": result}
        except SpaceKernelsError as error:
            kind = NotPermitted if isinstance(error, NotPermitted) else type(error)
            if kind is NotPermitted:
                outcome = "rationed" if isinstance(error, Rationed) else "refused"
            return {"error": [error.cause, error.fix, error.detail], "kind": kind.__name__}
        except Exception as error:
            log.exception("The call %s failed", name)
            if self._public:
                return {"error": ["The daemon failed.", "Ask your admin to read its log.", ""]}
            cause = f"The daemon failed with {type(error).__name__}: {error}."
            return {"error": [cause, f"Its log is {self._daemon.paths.log}.", ""]}
        finally:
            name = name if handler else "unknown"
            if api.monitoring:
                api.monitoring.calls.labels(name, outcome).observe(time.monotonic() - began)
            if api.audit and outcome != "rationed":  # a flood must not fill the disk
                who = {"user": self._caller.user, "uid": self._caller.uid}
                api.audit.called(name, call, outcome, **who, **({} if self._public else _ADMIN))

    def _read(self, kind: type[Any]) -> Any:
        try:
            # Python's reader, because paths and variables can hold bytes that are not UTF-8.
            body = self.request.body
            if kind is Work:
                body, _, self._data = body.partition(b"\n")
            return msgspec.convert(json.loads(body), kind)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise BadInput(
                f"The daemon cannot use the call's arguments: {error}.",
                "Correct them, or check that it runs the same release as this client.",
            ) from None
