"""Calls the daemon, and starts it when there is none.

Everything here is a plain socket with no event loop behind it, because Jupyter calls one
provisioner from several loops and threads, and turns no loop between calls.
"""

import asyncio
import contextlib
import functools
import json
import logging
import os
import select
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

from space_kernels.base import files
from space_kernels.base.paths import Paths, private_folder
from space_kernels.base.text import file_tail
from space_kernels.client.fileserver import Holder, peer_uid
from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError, Unreachable
from space_kernels.protocol.calls import Call, Shutdown, Work, Worked, name_of, result_of

R = TypeVar("R")
T = TypeVar("T")
OnProgress = Callable[[Any], None] | None
SOCKET_VARIABLE = "SPACE_KERNELS_SOCKET"
_START_SECONDS = 120
_KINDS = {kind.__name__: kind for kind in (BadInput, NotFound, NotPermitted, Unreachable)}
# After these a kernel may run, and on a system daemon it then needs a file server.
_WAKING = {"start", "attach", "restart", "resume", "rollback", "fork", "connect", "connection"}
_WAKING |= {
    "share",
    "undo",
    "redo",
    "rewind",
    "changes",
    "apply",
    "work",
}  # it also does their work
_open_responses: "weakref.WeakSet[Response[Any]]" = weakref.WeakSet()
log = logging.getLogger("space_kernels")


def _close_in_child() -> None:
    # A forked child would otherwise keep its parent's attachments alive.
    for response in list(_open_responses):
        response.close()


os.register_at_fork(after_in_child=_close_in_child)


@functools.cache
def warn_once(text: str, log: logging.Logger = log) -> None:
    log.warning("%s", text)


def _encode(call: Call[Any] | str, arguments: dict[str, Any]) -> tuple[str, str]:
    """The name and the body. Through `json`, which unlike msgspec carries any file's name."""
    name, given = (call, arguments) if isinstance(call, str) else (name_of(type(call)), call)
    try:
        # Left to itself, msgspec would turn bytes into base64, and refuse a subclass of str.
        plain = msgspec.to_builtins(
            given, builtin_types=[bytes, bytearray], enc_hook=lambda v: json.loads(json.dumps(v))
        )
        return name, json.dumps(plain)
    except TypeError as error:
        raise BadInput(f"An argument has the wrong type: {error}.", "Correct it.") from None


def _decode(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fix = "Check that it runs the same release as this client."
        raise SpaceKernelsError(f"The daemon's answer makes no sense: {error}.", fix) from None


class Response(Generic[R]):
    """The lines that the daemon sends in answer to one call."""

    def __init__(self, connection: socket.socket, kind: type[R], advice: str) -> None:
        self._connection, self._kind, self._advice = connection, kind, advice
        self._buffer = b""
        self._in_body = self.ended = False
        _open_responses.add(self)

    def close(self) -> None:
        self.ended = True
        self._connection.close()

    def take_over(self) -> socket.socket:
        """The connection itself, for a call that goes on in another protocol."""
        return self._connection.dup()

    def poll(self) -> dict[str, Any] | None:
        """The next line, if it has arrived."""
        while True:
            if not self._in_body and b"\r\n\r\n" in self._buffer:
                self._in_body, self._buffer = True, self._buffer.partition(b"\r\n\r\n")[2]
            if self._in_body and b"\n" in self._buffer:
                line, _, self._buffer = self._buffer.partition(b"\n")
                return dict(json.loads(line))
            if self.ended:
                return None
            try:
                data = self._connection.recv(2**16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return None
            except ConnectionError:
                data = b""
            self._buffer += data
            self.ended = not data

    def arrived(self, kind: type[T]) -> Iterator[T]:
        """The lines after the result that have come so far."""
        return (_decode(line, kind) for line in iter(self.poll, None))

    async def read(self, size: int) -> bytes:
        """The plain bytes that follow the result."""
        data = bytearray(self._buffer)
        while len(data) < size:
            try:
                data += (more := self._connection.recv(size - len(data), socket.MSG_DONTWAIT))
            except BlockingIOError:
                await self.readable()
                continue
            except ConnectionError:
                more = b""
            if not more:
                raise Unreachable("The daemon stopped before it answered.", self._advice)
        return bytes(data)

    def line(self) -> dict[str, Any] | None:
        """Waits for the next line. None once the response has ended."""
        while not (line := self.poll()) and not self.ended:
            self._wait()
        return line

    def _wait(self) -> None:
        waiter = select.poll()
        waiter.register(self._connection, select.POLLIN)
        waiter.poll()

    async def readable(self) -> None:
        # A duplicate, so that two tasks can wait at once and `close` cannot pull it from under us.
        with self._connection.dup() as watched:
            loop, arrived = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(watched, arrived.set)
            try:
                await arrived.wait()
            finally:
                loop.remove_reader(watched)

    def _outcome(self, progress: OnProgress) -> dict[str, Any] | None:
        while line := self.poll():
            if warning := line.get("warning"):
                warn_once(warning)
            if "error" in line:
                raise _KINDS.get(line.get("kind", ""), SpaceKernelsError)(*line["error"])
            if "result" in line:
                return line
            if progress:
                progress(line["progress"])
        if self.ended:
            raise Unreachable("The daemon stopped before it answered.", self._advice)
        return None

    def result(self, progress: OnProgress = None) -> R:
        while not (outcome := self._outcome(progress)):
            self._wait()
        return _decode(outcome["result"], self._kind)

    async def async_result(self, progress: OnProgress = None) -> R:
        """The response stays open only if this returns."""
        try:
            while not (outcome := self._outcome(progress)):
                await self.readable()
            return _decode(outcome["result"], self._kind)
        except BaseException:
            self.close()
            raise


class Client:
    """A call is a struct, with a typed result. Or it is a name and arguments, with plain JSON."""

    def __init__(self, paths: Paths | None = None) -> None:
        self.paths = paths or Paths.from_environment()
        self._public_socket = None if self.paths.system else os.environ.get(SOCKET_VARIABLE)
        self._token = os.environ.get("JUPYTERHUB_API_TOKEN", "") if self.shared else ""
        self.file_server: Holder | None = None
        if self._public_socket:
            public = os.path.abspath(self._public_socket)
            variables = {SOCKET_VARIABLE: public, "JUPYTERHUB_API_TOKEN": self._token}
            self.file_server = Holder(variables)

    @property
    def shared(self) -> bool:
        """Whether this is one of a system daemon's users."""
        return bool(self._public_socket)

    def may_have_kernels(self) -> bool:
        """False when asking would only start a daemon to say that there are none."""
        if self.shared or any(self.paths.running.glob("*")) or self.is_running():
            return True
        on_record = self.paths.records.exists() and not self.paths.no_kernels.exists()
        return on_record or (self.paths.state / "host-token").exists()  # other hosts may have some

    def _connect(self) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            connection.connect(self._public_socket or str(self.paths.api_socket))
            # It is about to see our environment. A container may not know root by its number.
            if self.shared or peer_uid(connection) == os.getuid():
                return connection
        connection.close()
        return None

    def is_running(self) -> bool:
        if connection := self._connect():
            connection.close()
        return bool(connection)

    def _start_daemon(self) -> socket.socket:
        if self.shared or self.paths.system:
            raise Unreachable(
                f"No system daemon answers at {self._public_socket or self.paths.api_socket}.",
                "Ask your admin to start it."
                if self.shared
                else "As root, run: systemctl start space-kernels",
            )
        private_folder(self.paths.state)
        with files.locked(self.paths.start_lock):
            if connection := self._connect():
                return connection
            env = dict(os.environ)
            if "SPACE_KERNELS_HOME" in env:
                env["SPACE_KERNELS_HOME"] = str(self.paths.config)  # it may be relative
            with self.paths.log.open("ab") as output:
                try:
                    subprocess.run(
                        [sys.executable, "-P", "-m", "space_kernels.daemon.main"],
                        cwd="/",
                        env=env,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,  # the daemon closes it once it listens
                        stderr=output,
                        start_new_session=True,
                        timeout=_START_SECONDS,
                        check=False,
                    )
                except subprocess.TimeoutExpired:
                    output.write(b"It was not listening after %d s.\n" % _START_SECONDS)
            if connection := self._connect():
                return connection
        raise SpaceKernelsError(
            "The daemon did not start.",
            f"The end of its log, {self.paths.log}, follows.",
            file_tail(self.paths.log),
        )

    def _send(
        self, connection: socket.socket, call: Call[R] | str, name: str, text: str, *data: bytes
    ) -> Response[R]:
        body = b"\n".join((text.encode(), *data))
        # HTTP/1.0, so that the response is neither chunked nor kept alive.
        head = f"POST /v1/{name} HTTP/1.0\r\nContent-Length: {len(body)}\r\n"
        if self._token.isascii() and self._token.isprintable() and self._token:
            head += f"Authorization: token {self._token}\r\n"
        with contextlib.suppress(ConnectionError):  # reading the response reports it
            connection.sendall(f"{head}\r\n".encode() + body)
        where = "" if self.shared or self.paths.system else f" Its log is {self.paths.log}."
        kind: Any = Any if isinstance(call, str) else result_of(type(call))
        return Response(connection, kind, f"Try again.{where}")

    @property
    def file_server_name(self) -> str:
        return self.file_server.name if self.file_server else ""

    async def hold_file_server(self) -> None:
        if self.file_server and not self.file_server.is_held() and self.is_running():
            await asyncio.to_thread(self.file_server.hold)

    def open(self, call: Call[R] | str, /, **arguments: Any) -> Response[R]:
        name, body = _encode(call, arguments)
        holder = self.file_server
        if name in _WAKING and holder and not holder.is_held() and self.is_running():
            holder.hold()
        return self._send(self._connect() or self._start_daemon(), call, name, body)

    async def async_open(
        self, call: Call[R] | str, /, *data: bytes, **arguments: Any
    ) -> Response[R]:
        name, body = _encode(call, arguments)
        if name in _WAKING:
            await self.hold_file_server()
        connection = self._connect() or await asyncio.to_thread(self._start_daemon)
        return self._send(connection, call, name, body, *data)

    def ask(self, call: Call[R] | str, /, progress: OnProgress = None, **arguments: Any) -> R:
        with contextlib.closing(self.open(call, **arguments)) as response:
            return response.result(progress)

    async def async_ask(self, call: Call[R] | str, /, **arguments: Any) -> R:
        with contextlib.closing(await self.async_open(call, **arguments)) as response:
            return await response.async_result()

    async def work(self, call: Work, data: bytes) -> tuple[Worked, bytes]:
        with contextlib.closing(await self.async_open(call, data)) as response:
            done = await response.async_result()
            return done, await response.read(done.size)

    call, async_call = ask, async_ask  # as they read with a name

    def stop_daemon(self) -> None:
        """Returns once it is gone."""
        if self.shared:
            self.ask(Shutdown())  # which says whose job that is
        elif self.is_running():
            # None starts while we hold the first lock; the old one holds the second to its end.
            with files.locked(self.paths.start_lock):
                if connection := self._connect():
                    with connection:
                        self._send(connection, Shutdown(), name_of(Shutdown), "{}").result()
                with files.locked(self.paths.daemon_lock):
                    pass
