"""The agent's end of its worker.

The worker is a fork of the agent that lives where the kernel does, so it serves any image, and
can wait for the workspace as the agent must not. It ends with the kernel, and is made when needed.
"""

import contextlib
import json
import os
import select
import socket
from collections.abc import Callable
from typing import Any

from guest.loop import Loop
from guest.microvm import MicroVm
from guest.worker import main
from space_kernels.link.streams import LARGEST_MESSAGE, Receiver, Sender, Stream

Answer = Callable[[dict[str, Any], bytes], None]
_SO_SNDBUFFORCE = 32


class Worker:
    def __init__(self, loop: Loop, machine: MicroVm, answer: Answer) -> None:
        self._loop, self._machine, self._answer = loop, machine, answer
        self._line: socket.socket | None = None
        self._unanswered: set[int] = set()
        self._scratch = memoryview(bytearray(0))
        self.env: dict[str, str] = {}  # that the kernel was started with
        self.place: dict[str, Any] = {}  # the `cwd` and further `env` that its user gave it

    def move(self, place: dict[str, Any]) -> None:
        self.close()
        self.place = place

    def ask(self, number: int, request: dict[str, Any], data: bytes) -> None:
        if request["op"] == "count" and not self._line:
            self._answer({"id": number, "running": 0}, b"")
            return
        line = self._line or self._start()
        self._unanswered.add(number)
        self._outbox.add([json.dumps([number, request]).encode(), data])
        self._send(line)

    def _start(self) -> socket.socket:
        env = self._machine.environment(self.env | self.place.get("env", {}))
        ours, theirs = socket.socketpair()
        with theirs:
            for each in (ours, theirs):
                with contextlib.suppress(PermissionError):
                    each.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 2**20)
            if not os.fork():
                main.run(theirs, self._machine.enter, self.place.get("cwd", "~"), env)
        ours.setblocking(False)
        largest = LARGEST_MESSAGE[Stream.AGENT]
        self._line, self._outbox, self._inbox = ours, Sender(largest), Receiver(largest)
        self._scratch, self._is_blocked = memoryview(bytearray(2**18)), False
        self._loop.watch(ours.fileno(), self._tend)
        return ours

    def _send(self, line: socket.socket) -> None:
        unsent = self._outbox.unsent
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while unsent:
                if (sent := line.send(unsent[0])) < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[sent:]
                else:
                    unsent.popleft()
        if bool(unsent) != self._is_blocked:
            self._is_blocked = bool(unsent)
            events = select.EPOLLIN | (select.EPOLLOUT if unsent else 0)
            self._loop.watch(line.fileno(), self._tend, events)

    def _tend(self) -> None:
        assert self._line
        self._send(self._line)
        try:
            if not (size := self._line.recv_into(self._scratch)):
                raise ConnectionResetError
            self._inbox.inbox += self._scratch[:size]
            while parts := self._inbox.next_message():
                self._unanswered.discard((answer := json.loads(parts[0]))["id"])
                self._answer(answer, parts[1])
        except BlockingIOError:
            pass
        except Exception:  # the kernel's code can kill it, or take its end of the line
            self.close()

    def close(self) -> None:
        if line := self._line:
            self._loop.forget(line.fileno())
            line.close()
        self._line = None
        while self._unanswered:
            self._answer({"id": self._unanswered.pop(), "lost": True}, b"")
