"""The kernel's process, its output, and the private line to the launcher inside it."""

import contextlib
import json
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from guest.loop import Loop
from guest.microvm import MicroVm

Reply = Callable[[dict[str, Any]], None]


class KernelProcess:
    def __init__(self, loop: Loop, machine: MicroVm, argv: list[str], env: dict[str, str]) -> None:
        self._loop = loop
        self._tail = b""
        self._waiting: deque[Reply] = deque()
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output, writer = os.pipe()
        with theirs, open(writer, "wb") as output:
            env = {**env, "SPACE_LAUNCHER_FD": str(theirs.fileno())}
            self.process = machine.spawn(argv, env, output.fileno(), theirs.fileno())
        os.set_blocking(self._output, False)
        loop.watch(self._output, self._read_output)
        loop.watch(self._line.fileno(), self._read_line)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def tell_launcher(self, order: dict[str, Any], reply: Reply) -> None:
        self._line.send(json.dumps(order).encode())
        self._waiting.append(reply)

    def _read_line(self) -> None:
        try:
            self._waiting[0](json.loads(self._line.recv(2**16)))
            self._waiting.popleft()
        except (OSError, ValueError, IndexError):
            self._loop.forget(self._line.fileno())

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._output, 2**16):
                self._tail = (self._tail + data)[-4096:]
            else:
                self._loop.forget(self._output)

    def close(self) -> str:
        """Returns the last of what the process wrote."""
        self._read_output()
        self._loop.forget(self._output)
        self._loop.forget(self._line.fileno())
        os.close(self._output)
        self._line.close()
        for reply in self._waiting:
            reply({"error": "the kernel exited"})
        return self._tail.decode(errors="replace")
