"""Calls the daemon, and starts it when there is none.

Everything here is a plain socket with no event loop behind it, because Jupyter calls one
provisioner from several loops and threads, and turns no loop between calls.
"""

import asyncio
import contextlib
import json
import os
import select
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from space_kernels.base import files
from space_kernels.base.paths import Paths, private_folder
from space_kernels.base.text import file_tail
from space_kernels.client.fileserver import Holder
from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError

SOCKET_VARIABLE = "SPACE_KERNELS_SOCKET"
_START_SECONDS = 120
_KINDS = {kind.__name__: kind for kind in (BadInput, NotFound, NotPermitted)}
# After these a kernel may run, and on a system daemon it then needs a porter for its files.
_WAKING = {"start", "attach", "restart", "resume", "rollback", "fork", "connect", "connection"}
_open_responses: "weakref.WeakSet[Response]" = weakref.WeakSet()


def _close_in_child() -> None:
    # A forked child would otherwise keep its parent's leases alive.
    for response in list(_open_responses):
        response.close()


os.register_at_fork(after_in_child=_close_in_child)


def _any_on_record(records: Path) -> bool:
    if not records.exists():
        return False
    import sqlite3  # only here, so that a provisioner loads quickly

    try:
        with contextlib.closing(sqlite3.connect(records, timeout=0)) as db:
            return bool(db.execute("SELECT 1 FROM kernels WHERE NOT ended").fetchone())
    except sqlite3.Error:
        return True


class Unreachable(SpaceKernelsError):
    """The daemon is down. It may come back, with its kernels."""


class Response:
    """The lines that the daemon sends in answer to one call."""

    def __init__(self, connection: socket.socket, advice: str) -> None:
        self._connection, self._advice = connection, advice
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

    def _outcome(self, progress: Callable[[Any], None]) -> dict[str, Any] | None:
        while line := self.poll():
            if "error" in line:
                raise _KINDS.get(line.get("kind", ""), SpaceKernelsError)(*line["error"])
            if "result" in line:
                return line
            progress(line["progress"])
        if self.ended:
            raise Unreachable("The daemon stopped before it answered.", self._advice)
        return None

    def result(self, progress: Callable[[Any], None] = lambda text: None) -> Any:
        while not (outcome := self._outcome(progress)):
            self._wait()
        return outcome["result"]

    async def async_result(self, progress: Callable[[Any], None] = lambda text: None) -> Any:
        while not (outcome := self._outcome(progress)):
            await self.readable()
        return outcome["result"]


class Client:
    def __init__(self, paths: Paths | None = None) -> None:
        self.paths = paths or Paths.from_environment()
        self._public_socket = None if self.paths.system else os.environ.get(SOCKET_VARIABLE)
        self._token = os.environ.get("JUPYTERHUB_API_TOKEN", "") if self.shared else ""
        self.porter: Holder | None = None
        if self._public_socket:
            public = os.path.abspath(self._public_socket)
            self.porter = Holder({SOCKET_VARIABLE: public, "JUPYTERHUB_API_TOKEN": self._token})

    @property
    def shared(self) -> bool:
        """Whether this is one of a system daemon's users."""
        return bool(self._public_socket)

    def may_have_kernels(self) -> bool:
        """False when asking would only start a daemon to say that there are none."""
        if self.shared or any(self.paths.running.glob("*")) or self.is_running():
            return True
        has_other_hosts = (self.paths.state / "host-token").exists()
        return has_other_hosts or _any_on_record(self.paths.state / "records.sqlite")

    def _connect(self) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self._public_socket or str(self.paths.api_socket))
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            # It is about to see our environment. A container may not know root by its number.
            if self.shared or struct.unpack("iII", peer)[1] == os.getuid():
                return connection
        except OSError:
            pass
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
            with self.paths.log.open("ab") as log:
                try:
                    subprocess.run(
                        [sys.executable, "-P", "-m", "space_kernels.daemon.main"],
                        cwd="/",
                        env=env,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,  # the daemon closes it once it listens
                        stderr=log,
                        start_new_session=True,
                        timeout=_START_SECONDS,
                        check=False,
                    )
                except subprocess.TimeoutExpired:
                    log.write(b"It was not listening after %d s.\n" % _START_SECONDS)
            if connection := self._connect():
                return connection
        raise SpaceKernelsError(
            "The daemon did not start.",
            f"The end of its log, {self.paths.log}, follows.",
            file_tail(self.paths.log),
        )

    def _send(self, connection: socket.socket, name: str, arguments: dict[str, Any]) -> Response:
        body = json.dumps(arguments)
        # HTTP/1.0, so that the response is neither chunked nor kept alive.
        head = f"POST /v1/{name} HTTP/1.0\r\nContent-Length: {len(body)}\r\n"
        if self._token.isascii() and self._token.isprintable() and self._token:
            head += f"Authorization: token {self._token}\r\n"
        with contextlib.suppress(ConnectionError):  # reading the response reports it
            connection.sendall(f"{head}\r\n{body}".encode())
        log = "" if self.shared or self.paths.system else f" Its log is {self.paths.log}."
        return Response(connection, f"Try again.{log}")

    @property
    def porter_name(self) -> str:
        return self.porter.name if self.porter else ""

    async def hold_porter(self) -> None:
        if self.porter and not self.porter.is_held() and self.is_running():
            await asyncio.to_thread(self.porter.hold)

    async def async_open(self, name: str, /, **arguments: Any) -> Response:
        if name in _WAKING:
            await self.hold_porter()
        connection = self._connect() or await asyncio.to_thread(self._start_daemon)
        return self._send(connection, name, arguments)

    async def async_call(self, name: str, /, **arguments: Any) -> Any:
        with contextlib.closing(await self.async_open(name, **arguments)) as response:
            return await response.async_result()

    def stop_daemon(self) -> None:
        """Returns once it is gone."""
        if self.shared:
            self.call("shutdown")  # which says whose job that is
        elif self.is_running():
            # None starts while we hold the first lock; the old one holds the second to its end.
            with files.locked(self.paths.start_lock):
                if connection := self._connect():
                    with contextlib.closing(self._send(connection, "shutdown", {})) as response:
                        response.result()
                with files.locked(self.paths.daemon_lock):
                    pass

    def open(self, name: str, /, **arguments: Any) -> Response:
        if name in _WAKING and self.porter and not self.porter.is_held() and self.is_running():
            self.porter.hold()
        return self._send(self._connect() or self._start_daemon(), name, arguments)

    def call(
        self, name: str, /, progress: Callable[[Any], None] = lambda text: None, **arguments: Any
    ) -> Any:
        with contextlib.closing(self.open(name, **arguments)) as response:
            return response.result(progress)
