"""How the daemon's private API is spoken: `POST /v1/CALL` with JSON, answered in lines of JSON.

Any number of `progress` lines come first, then one `result` or `error`. A call can keep its
response open after that, for more lines.
"""

import asyncio
import functools
import inspect
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from tornado import iostream, web

from space_kernels.daemon.api.callers import peer_of
from space_kernels.daemon.api.idle_exit import Activity
from space_kernels.daemon.daemon import Host
from space_kernels.daemon.users.kernels import Service
from space_kernels.daemon.users.permissions import Caller
from space_kernels.errors import BadInput, NotPermitted, SpaceKernelsError

_MOST_UNREAD = 2**20
log = logging.getLogger(__name__)


@functools.cache
def _arguments_of(call: Callable[..., Any]) -> type[msgspec.Struct]:
    """A call's annotations are its contract, since callers may be other users."""
    fields = [
        (each.name, each.annotation, *([] if each.default is each.empty else [each.default]))
        for each in list(inspect.signature(call).parameters.values())[1:]
    ]
    typed: Any = [(n, Any if t is inspect.Parameter.empty else t, *d) for n, t, *d in fields]
    return msgspec.defstruct("Arguments", typed, forbid_unknown_fields=True)


class Exchange(web.RequestHandler):
    _caller: Caller
    _service: Service

    def initialize(self, host: Host, activity: Activity, public: bool) -> None:
        self._host, self._activity, self._public = host, activity, public
        self._hung_up = asyncio.Event()
        self._afterwards: Callable[[], Awaitable[None]] | None = None
        self._unread = 0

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
        with self._activity.during_call():
            self._say(**await self._outcome(name))
        if self._afterwards:
            await self._afterwards()

    async def _outcome(self, name: str) -> dict[str, Any]:
        began, self._caller = time.monotonic(), peer_of(self._stream.socket)
        call = getattr(type(self), f"_call_{name}", None)
        arguments: dict[str, Any] = {}
        outcome = "failed"
        try:
            if self._public:
                token = self.request.headers.get("Authorization", "").removeprefix("token ")
                self._caller = await self._host.identify(self._caller, token)
            if not call:
                raise SpaceKernelsError(
                    f"The running daemon is too old to know {name!r}.",
                    "Ask your admin to upgrade it."
                    if self._public
                    else "Run `space-kernels daemon stop`; the next command starts a new one.",
                )
            arguments = self._read_arguments(call)
            self._service = self._host.service_for(self._caller, arguments.get("kernel"))
            await self._service.roaming.before(name, arguments.get("kernel"))
            result = await call(self, **arguments)
            outcome = "done"
            return {"result": result}
        except SpaceKernelsError as error:
            outcome = "refused" if isinstance(error, NotPermitted) else outcome
            return {"error": [error.cause, error.fix, error.detail], "kind": type(error).__name__}
        except Exception as error:
            log.exception("The call %s failed", name)
            if self._public:
                return {"error": ["The daemon failed.", "Ask your admin to read its log.", ""]}
            cause = f"The daemon failed with {type(error).__name__}: {error}."
            return {"error": [cause, f"Its log is {self._host.paths.log}.", ""]}
        finally:
            if oversight := self._host.oversight:
                who = {"user": self._caller.user, "uid": self._caller.uid}
                who |= {} if self._public else {"admin": True}
                seconds = time.monotonic() - began
                oversight.called(name if call else "unknown", arguments, outcome, seconds, **who)

    def _read_arguments(self, call: Callable[..., Any]) -> dict[str, Any]:
        try:
            # Python's reader, because paths and variables can hold bytes that are not UTF-8.
            given = json.loads(self.request.body)
            return msgspec.structs.asdict(msgspec.convert(given, _arguments_of(call)))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise BadInput(
                f"The daemon cannot use the call's arguments: {error}.",
                "Correct them, or check that it runs the same release as this client.",
            ) from None
