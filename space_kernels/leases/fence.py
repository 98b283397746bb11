"""Keeps a VMM from running past its lease, even if this process hangs or is killed."""

import fcntl
import math
import os
import signal
import socket
import subprocess
import sys

from space_kernels.leases import fence_process

_SEND_SECONDS = 5


class _Guard:
    """Linux itself stops the process when this one dies, even if the fence is killed along.

    Closing either end of a pipe signals the owner of the other end.
    """

    def __init__(self, pid: int) -> None:
        self.handle, self.deadline = os.pidfd_open(pid), 0.0
        self._pipe = os.pipe()
        for end in self._pipe:
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        for end in self._pipe:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for fd in (self.handle, *self._pipe):
            os.close(fd)


class Fence:
    def __init__(self) -> None:
        self._guards: dict[int, _Guard] = {}
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def allow(self, pid: int, deadline: float) -> None:
        """Let the process run until then, by `lease.now`. It is continued if it was stopped."""
        if pid not in self._guards:
            try:
                self._guards[pid] = _Guard(pid)
            except ProcessLookupError:
                return
        self._guards[pid].deadline = deadline
        self._tell(pid)

    def lift(self, pid: int) -> None:
        """For a process that has ended, or that cannot run its guest without being asked to."""
        if guard := self._guards.get(pid):
            guard.deadline = math.inf
            try:
                self._tell(pid)
            finally:
                self._guards.pop(pid).close()

    def _tell(self, pid: int) -> None:
        try:
            self._send(pid)
        except OSError:
            self._start()
            for each in self._guards:
                self._send(each)

    def _send(self, pid: int) -> None:
        if not self._child:
            raise BrokenPipeError
        guard = self._guards[pid]
        message = fence_process.MESSAGE.pack(pid, guard.deadline)
        socket.send_fds(self._child[1], [message], [guard.handle])

    def _start(self) -> None:
        self.close()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.settimeout(_SEND_SECONDS)
        with theirs:
            command = [sys.executable, "-I", "-S", fence_process.__file__]
            child = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        self._child = child, ours

    def close(self) -> None:
        if self._child:
            (child, orders), self._child = self._child, None
            child.kill()
            child.wait()
            orders.close()
