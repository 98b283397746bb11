"""The kernel's process and its standby: their output, and the line to the launcher in each."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from typing import Any

from guest.loop import Loop
from guest.microvm import MicroVm

Reply = Callable[[dict[str, Any]], None]
_FORK_SECONDS = 30


class KernelProcess:
    def __init__(
        self,
        loop: Loop,
        machine: MicroVm,
        argv: list[str],
        env: dict[str, str],
        standby: "Standby | None" = None,
    ) -> None:
        self._loop, self._machine, self.argv, self.env = loop, machine, argv, env
        self._tail = b""
        self._waiting: deque[Reply] = deque()
        self._spawned: subprocess.Popen[bytes] | None = None
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output, writer = os.pipe()
        with theirs, open(writer, "wb"):
            forked = standby.fork(argv, env, writer, theirs.fileno()) if standby else None
            self.pid = forked or self._spawn(writer, theirs.fileno())
        os.set_blocking(self._output, False)
        loop.watch(self._output, self._read_output)
        loop.watch(self._line.fileno(), self._read_line)

    def _spawn(self, output: int, line: int, *, as_standby: bool = False) -> int:
        mark = self._machine.run_folder / "preload-differs"
        env = {**self.env, "SPACE_LAUNCHER_FD": str(line), "SPACE_PRELOAD_MARK": str(mark)}
        env |= {"SPACE_STANDBY": "1"} if as_standby else {}
        self._spawned = self._machine.spawn(self.argv, env, output, line, as_standby=as_standby)
        return self._spawned.pid

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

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

    def close(self, code: int) -> str:
        """For a process that was reaped. Returns the last of what it wrote."""
        if self._spawned:
            self._spawned.returncode = code
        self._read_output()
        self._loop.forget(self._output)
        self._loop.forget(self._line.fileno())
        os.close(self._output)
        self._line.close()
        for reply in self._waiting:
            reply({"error": "the kernel exited"})
        return self._tail.decode(errors="replace")


class Standby(KernelProcess):
    """Started like the kernel, but it only imports. See standby.py."""

    def __init__(
        self,
        loop: Loop,
        machine: MicroVm,
        argv: list[str],
        env: dict[str, str],
        modules: list[str],
        ready: Reply,
    ) -> None:
        super().__init__(loop, machine, argv, env)
        self._modules, self._has_ended = modules, False
        self.tell_launcher({"modules": modules}, ready)

    def _spawn(self, output: int, line: int, *, as_standby: bool = True) -> int:
        return super()._spawn(output, line, as_standby=as_standby)

    def end_unless_it_has(self, modules: list[str] | None) -> None:
        if modules != self._modules:
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        self._line.shutdown(socket.SHUT_RDWR)  # a fork that comes late finds it so, and exits
        self.signal(signal.SIGKILL)

    def fork(self, argv: list[str], env: dict[str, str], output: int, line: int) -> int | None:
        """The new kernel's pid, if there is one.

        The agent can wait for it, since the standby touches no file before it answers.
        """
        if not self._has_ended and (argv, env) == (self.argv, self.env):
            with contextlib.suppress(OSError, ValueError):
                self.signal(signal.SIGCONT)
                self._line.settimeout(_FORK_SECONDS)
                socket.send_fds(self._line, [os.fsencode("\0".join(argv))], [output, line])
                self._machine.take_as_kernel(pid := int(self._line.recv(16)))
                return pid
        self._end()
        return None
