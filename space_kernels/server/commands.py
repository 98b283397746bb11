"""Commands and terminals inside a kernel's VM. They run nothing on the host."""

import asyncio
import codecs
import contextlib
import json
from typing import Annotated, Any, Literal

import msgspec
from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import ws_authenticated
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from tornado import web, websocket

from space_kernels.base.tasks import spawn
from space_kernels.client.daemon import Client
from space_kernels.errors import BadInput, SpaceKernelsError
from space_kernels.sdk import commands
from space_kernels.sdk.remote import Remote
from space_kernels.server import models
from space_kernels.server.kernels import Kernels
from space_kernels.server.route import Route, guarded, needs

TERMINAL = "/space-kernels/terminals/([^/]+)"
_MOST_OUTPUT = 10_000_000
_Length = Annotated[int, msgspec.Meta(ge=1, le=10_000)]


class Exec(Route):
    _running: "asyncio.Future[commands.Completed] | None" = None

    @guarded
    @needs("execute", "kernels")
    async def post(self, kernel_id: str) -> None:
        asked = self.body(models.Exec)
        self.require_held(kernel_id)
        remote, options = Remote(self._client, kernel_id), msgspec.structs.asdict(asked)
        text = commands.as_bytes(options.pop("input"), "input")
        process = commands.Process(remote, **options)
        self._running = asyncio.ensure_future(commands.run(process, text, _MOST_OUTPUT, None))
        try:
            with contextlib.suppress(asyncio.CancelledError):
                self.answer((await self._running).to_dict())
        except OSError as error:
            raise BadInput(f"The command did not start: {error}.", "Check its `cwd`.") from None

    def on_connection_close(self) -> None:
        if self._running:
            self._running.cancel()


class Terminal(WebSocketMixin, websocket.WebSocketHandler, JupyterHandler):
    """Its messages are those of Jupyter's own terminals: a type, and then its arguments."""

    _process: commands.Process | None = None
    _task: "asyncio.Task[None] | None" = None

    def initialize(self, client: Client, kernels: Kernels) -> None:
        self._client, self._kernels = client, kernels
        self._begun = asyncio.Event()

    @ws_authenticated
    async def get(self, kernel_id: str) -> None:
        allowed = self.authorizer.is_authorized(self, self.current_user, "execute", "kernels")
        if not await ensure_async(allowed):
            raise web.HTTPError(403)
        if not self._kernels.holds(kernel_id):
            raise web.HTTPError(404)
        await super().get(kernel_id)

    def open(self, kernel_id: str) -> None:
        super().open()
        self.set_nodelay(True)
        remote, env = Remote(self._client, kernel_id), {"TERM": "xterm-256color"}
        self._process = commands.Process(remote, None, env=env, size=(24, 80))
        self._task = spawn("A terminal", self._follow(self._process))

    async def _follow(self, process: commands.Process) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            with contextlib.suppress(websocket.WebSocketClosedError):
                try:
                    pieces = await process.begin(b"", ends=False, wait=False)
                    self._begun.set()
                    while True:
                        if text := decoder.decode(b"".join(data for _, data in pieces)):
                            await self.write_message(json.dumps(["stdout", text]))
                        if process.exit_code is not None:
                            break
                        pieces = await process.read()
                    await self.write_message(json.dumps(["disconnect", 1]))
                except (SpaceKernelsError, OSError) as error:
                    await self.write_message(json.dumps(["stdout", f"\r\n{error}\r\n"]))
        finally:
            self._begun.set()
            self.close()
            await process.abandon()

    async def on_message(self, message: str | bytes) -> None:
        await self._begun.wait()
        assert self._process
        self._kernels.note_use(self.path_args[0])
        with contextlib.suppress(msgspec.MsgspecError, SpaceKernelsError, IndexError):
            parts = msgspec.json.decode(message, type=list[Any])
            if parts[0] == "stdin":
                await self._process.write(msgspec.convert(parts[1], str).encode())
            else:
                _, *size = msgspec.convert(parts[:3], tuple[Literal["set_size"], _Length, _Length])
                await self._process.resize(*size)

    def on_close(self) -> None:
        if self._task:
            self._task.cancel()
