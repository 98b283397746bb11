"""The worker's life. Once in the image it can import nothing, so all of that is done here."""

import contextlib
import errno
import gc
import json
import os
import signal
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from guest.worker import files
from guest.worker.jobs import Jobs
from space_kernels.link.streams import LARGEST_MESSAGE, Sender, Stream

_LARGEST = LARGEST_MESSAGE[Stream.AGENT]
_HEAD = struct.Struct(
    "<8xII"
)  # of a message with two parts. A Receiver would copy each twice more.


def run(line: socket.socket, enter: Callable[[], None], cwd: str, env: dict[str, str]) -> NoReturn:
    try:
        gc.freeze()  # the agent's objects must never close descriptors that are now ours
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.closerange(3, line.fileno())
        os.closerange(line.fileno() + 1, 2**16)
        os.setsid()
        enter()
        os.environ.clear()
        os.environ.update(env)
        _Server(line, cwd).serve()
    finally:
        os._exit(0)


class _Server:
    def __init__(self, line: socket.socket, cwd: str) -> None:
        self._line, self._cwd, self._sending = line, os.path.expanduser(cwd), threading.Lock()
        self._jobs = jobs = Jobs(self._path)
        self._handlers: dict[str, Callable[..., tuple[dict[str, Any], bytes]]] = {
            "poll": jobs.poll,
            "input": jobs.give,
            "signal": jobs.signal,
            "resize": jobs.resize,
            "count": jobs.count,
            "usage": files.usage,
        }

    def _path(self, path: str) -> str:
        return os.path.join(
            self._cwd, os.path.expanduser(path) if path[:2] in ("~", "~/") else path
        )

    def serve(self) -> None:
        with contextlib.suppress(ConnectionError), self._line.makefile("rb") as requests:
            while head := requests.read(_HEAD.size):
                request, data = map(requests.read, _HEAD.unpack(head))
                self._begin(*json.loads(request), data=data)
        self._jobs.end_all()

    def _begin(self, number: int, request: dict[str, Any], *, data: bytes) -> None:
        try:
            threading.Thread(target=self._answer, args=(number, request, data)).start()
        except RuntimeError:  # at the limit on processes
            self._send({"id": number, "errno": errno.EAGAIN}, b"")

    def _answer(self, number: int, request: dict[str, Any], data: bytes) -> None:
        try:
            if (op := request.pop("op")) in self._handlers:
                answer, data = self._handlers[op](data, **request)
            else:
                files.act_as(request.pop("user", None))
                answer, data = files.OPERATIONS[op](
                    self._path(request.pop("path")), data, **request
                )
        except OSError as error:
            answer, data = {"errno": error.errno or errno.EIO, "path": error.filename}, b""
        except Exception as error:
            answer, data = {"error": f"{type(error).__name__}: {error}"}, b""
        self._send({"id": number, **answer}, data)

    def _send(self, answer: dict[str, Any], data: bytes) -> None:
        (outbox := Sender(_LARGEST)).add([json.dumps(answer, default=str).encode(), data])
        with self._sending, contextlib.suppress(ConnectionError):
            for piece in outbox.unsent:
                self._line.sendall(piece)
