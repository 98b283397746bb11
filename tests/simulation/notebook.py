"""A kernel's client, which behaves as Jupyter's do and writes down all that it sees."""

import asyncio
import contextlib
import itertools
import socket
from dataclasses import dataclass, field
from pathlib import Path

from space_kernels.errors import SpaceKernelsError, Unreachable
from space_kernels.link import zmtp
from space_kernels.link.jupyter import compose
from space_kernels.protocol import calls
from space_kernels.relay.signing import signed, verified

LAUNCH = calls.Launch("/", {}, [], [])
_words = itertools.count()


@dataclass(eq=False)
class Cell:
    word: str
    sent: float
    written: int | None = None  # the loop's turn in which it left this client
    unread: bool = False  # its daemon ended before it could have read it
    replies: list = field(default_factory=list)
    answered: float = 0.0
    idle: bool = False
    notices: list = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def reply(self):
        (reply,) = self.replies
        return reply

    @property
    def words(self):
        """What the kernel remembered, this cell's own word apart."""
        assert self.reply["status"] == "ok", self.reply
        return self.reply["words"][:-1]

    def __await__(self):
        yield from self.ended.wait().__await__()
        return self


class _Socket:
    """Like libzmq's, it connects again every 100 ms and keeps what it could not yet send."""

    def __init__(self, path, kind, identity, on_message):
        self._outbox, self._socket, self._loop = [], None, asyncio.get_running_loop()
        self._task = asyncio.create_task(self._run(path, kind, identity, on_message))

    async def _run(self, path, kind, identity, on_message):
        while True:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect(path)
                connection.sendall(zmtp.opening(kind, identity))
                reader = zmtp.Reader()
                while data := await self._loop.sock_recv(connection, 2**16):
                    for event in reader.feed(data, 2**20):
                        if isinstance(event, zmtp.Received):
                            on_message(event.parts)
                        elif kind == b"SUB":
                            connection.sendall(b"".join(zmtp.encode([b"\1"])))
                        else:
                            self._socket = connection
                            self._flush()
            self._socket = None
            await asyncio.sleep(0.1)

    def send(self, parts, cell):
        self._outbox.append((parts, cell))
        self._flush()

    def _flush(self):
        with contextlib.suppress(OSError):
            while self._socket and self._outbox:
                self._socket.sendall(b"".join(zmtp.encode(self._outbox[0][0])))
                self._outbox.pop(0)[1].written = self._loop.turns

    def close(self):
        self._task.cancel()


class Notebook:
    def __init__(self, host, client, kernel_id):
        self.host, self.client, self.id = host, client, kernel_id
        self.cells, self.answered = {}, []
        self.told = []  # the times at which it heard that work was lost
        self.exit_code, self.is_gone, self.has_left = None, False, False
        self._sockets, self._attachment = [], None
        self._now = asyncio.get_running_loop().time

    async def start(self, profile="python", cwd="/", **options):
        launch = calls.Launch(cwd, {}, [], [])
        return await self._open(calls.Start(self.id, "key", profile, launch, **options))

    async def attach(self):
        return await self._open(calls.Attach(self.id))

    async def _open(self, call):
        response = await self.client.async_open(call)
        info = (await response.async_result()).connection
        self.sockets_folder = Path(info["ip"]).parent
        self._key, self._welcomed = info["key"].encode(), asyncio.Event()
        self.exit_code, self.is_gone = None, False
        self._attachment = asyncio.create_task(self._stay_attached(response))
        self._sockets = [
            _Socket(f"{info['ip']}-{info[f'{name}_port']}", kind, self.id.encode(), self._received)
            for name, kind in (("shell", b"DEALER"), ("iopub", b"SUB"))
        ]
        with contextlib.suppress(TimeoutError):  # its daemon has gone, and the next may not have it
            await asyncio.wait_for(self._welcomed.wait(), 60)
        return self

    async def _stay_attached(self, response):
        while response:
            with contextlib.closing(response):
                while True:
                    for line in response.arrived(calls.Exit):
                        self.exit_code = line.exit
                        self.told += [] if line.exit is None else [self._now()]
                    if response.ended:
                        break
                    await response.readable()
            response = await self._reattach()
        self.is_gone = True
        for cell in self.cells.values():  # Jupyter shows that the kernel has died
            cell.ended.set()

    async def _reattach(self):
        while True:
            await asyncio.sleep(1)
            try:
                response = await self.client.async_open(calls.Attach(self.id))
                await response.async_result()
            except Unreachable:
                continue
            except SpaceKernelsError as error:
                self.why_gone = error
                return None
            return response

    @property
    def is_open(self):
        return bool(self._attachment) and not (self.is_gone or self.has_left)

    def close(self):
        self.has_left = True
        for each in self._sockets:
            each.close()
        if self._attachment:
            self._attachment.cancel()

    def run(self, seconds=0.0):
        cell = Cell(f"w{next(_words)}", self._now())
        request = compose("execute_request", {"word": cell.word, "seconds": seconds}, "s", route=[])
        self.cells[request.id] = cell
        self._sockets[0].send(signed(self._key, request), cell)
        if self.is_gone:
            cell.ended.set()
        return cell

    def _received(self, parts):
        message = verified(self._key, parts)
        self._welcomed.set()
        if not (cell := self.cells.get(message.parent_id)):
            return
        if message.type == "execute_reply":
            cell.replies.append(message.content)
            cell.answered = self._now()
            self.answered.append(cell)
            if message.content.get("ename") in ("KernelRewound", "KernelDied", "KernelMoved"):
                self.told.append(self._now())
        elif message.type == "stream":
            cell.notices.append(text := message.content["text"])
            if "is back where" in text or "VM was lost" in text:
                self.told.append(self._now())
        cell.idle |= message.content.get("execution_state") == "idle"
        if cell.replies and cell.idle:
            cell.ended.set()

    def daemon_ended(self, turn):
        """What lies unread in a socket goes with its reader, and no later daemon can know of it."""
        for cell in self.cells.values():
            if cell.written and turn - cell.written <= 3 and not cell.replies:
                cell.unread = True
                cell.ended.set()

    async def ask(self, call, *arguments, **options):
        return await self.client.async_ask(call(self.id, *arguments, **options))

    async def state(self):
        return (await self.ask(calls.Describe)).state
