"""Commands. Their input and output go by offsets, so that any request can be repeated."""

import contextlib
import errno
import fcntl
import math
import os
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from guest.worker.files import Answer, account_of

_BUFFER, _PIECE = 2**20, 2**16
_MOST_IN_ANSWER, _MOST_PIECES = 2**19, 5000
_POLL_SECONDS = 10.0
_GATHER_SECONDS = 0.02  # a short command's output and its end then share one answer
# Counted in several waits, since the clock can leap ahead after a pause.
_UNHEARD_SECONDS, _MOST_UNHEARD = 60.0, 5
_MOST_ENDED = 64
STDOUT, STDERR = 1, 2


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _signal_session(leader: int, number: int) -> None:
    """A process that has made a session of its own meant to stay."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader and os.getpgid(pid) != leader:
                os.kill(pid, number)


class Job:
    def __init__(self, timeout: float | None, is_detached: bool) -> None:
        """Nobody may be reading a detached one, so its oldest output makes way."""
        self.changed = threading.Condition()
        self._is_detached, self._heard, self._unheard = is_detached, time.monotonic(), 0
        self._deadline = math.inf if timeout is None else self._heard + timeout
        self._output: deque[tuple[int, int, bytes]] = deque()  # offset, stream, bytes
        self._start = self._end = self._input_end = 0
        self._input, self._input_ends = bytearray(), False
        self._readers: dict[int, int] = {}
        self._writer = self.terminal = self.pid = self._wake = -1
        self.exit_code: int | None = None
        self._timed_out = False

    def start(self, argv: list[str], size: list[int] | None, **options: Any) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            if size:
                self.terminal, other = os.openpty()
                self._readers, self._writer = {self.terminal: STDOUT}, os.dup(self.terminal)
                ends, options["preexec_fn"] = [other] * 3, _take_terminal
                self.resize(size)
            else:
                (stdin, self._writer), (out, stdout), (err, stderr) = (
                    os.pipe(),
                    os.pipe(),
                    os.pipe(),
                )
                self._readers, ends = {out: STDOUT, err: STDERR}, [stdin, stdout, stderr]
            for fd in {*ends}:
                theirs.callback(os.close, fd)
            for fd in (*self._readers, self._writer):
                undo.callback(os.close, fd)
                os.set_blocking(fd, False)
            options.update(zip(("stdin", "stdout", "stderr"), ends, strict=True))
            try:
                process = subprocess.Popen(argv, start_new_session=True, **options)
            except OSError as error:
                if error.filename != argv[0]:  # such as its folder
                    raise
                self._add(STDERR, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
                self.exit_code = 127 if error.errno == errno.ENOENT else 126
                return
            undo.pop_all()
        self.pid, self._wake = process.pid, os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        threading.Thread(target=self._follow, args=[process]).start()

    def _add(self, stream: int, data: bytes) -> None:
        self._output.append((self._end, stream, data))
        self._end += len(data)
        while self._is_detached and self._is_full():
            self._start += len(self._output.popleft()[2])

    def _is_full(self) -> bool:
        return self._end - self._start > _BUFFER or len(self._output) > 4 * _MOST_PIECES

    def _read(self, fd: int, size: int = _PIECE) -> bytes:
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return b""
        except OSError:  # a terminal whose other side is closed
            data = b""
        if not data:
            del self._readers[fd]
            if fd != self.terminal:
                os.close(fd)
        return data

    def _feed(self) -> None:
        try:
            del self._input[: os.write(self._writer, self._input[:_PIECE])]
        except BlockingIOError:
            pass
        except OSError:  # it does not read its input
            self._input.clear()

    def _follow(self, process: "subprocess.Popen[bytes]") -> None:
        ended = os.pidfd_open(self.pid)
        while ended not in (ready := self._wait(ended)):
            with self.changed:
                for fd, stream in [*self._readers.items()]:
                    if fd in ready and (data := self._read(fd)):
                        self._add(stream, data)
                if self._writer in ready:
                    self._feed()
                self.changed.notify_all()
        with self.changed:
            for fd, stream in [*self._readers.items()]:
                for _ in range(_BUFFER // 4096):  # a child may go on writing
                    if not (fd in self._readers and (data := self._read(fd))):
                        break
                    self._add(stream, data)
            self.exit_code = process.wait()
            self.changed.notify_all()
            for fd in {ended, self._wake, self._writer, self.terminal} - {-1}:
                self._readers.pop(fd, None)
                os.close(fd)
        while self._readers:  # or a child that it has left would get SIGPIPE
            for fd in _ready(dict.fromkeys(self._readers, select.POLLIN), None):
                self._read(fd)

    def _wait(self, ended: int) -> set[int]:
        with self.changed:
            now, wanted = time.monotonic(), dict.fromkeys((ended, self._wake), select.POLLIN)
            if not self._is_detached and now >= self._heard + _UNHEARD_SECONDS:
                self._heard, self._unheard = now, self._unheard + 1
            due = min(
                self._deadline, math.inf if self._is_detached else self._heard + _UNHEARD_SECONDS
            )
            if now >= self._deadline or self._unheard >= _MOST_UNHEARD:
                self._timed_out, due = self._timed_out or now >= self._deadline, now + 1
                _signal_session(self.pid, signal.SIGKILL)
            if self._input_ends and not self._input and self._writer >= 0:
                os.close(self._writer)
                self._writer = -1
            wanted |= {self._writer: select.POLLOUT} if self._input else {}
            wanted |= {} if self._is_full() else dict.fromkeys(self._readers, select.POLLIN)
        ready = _ready(wanted, None if due == math.inf else min(due - now, 3600))
        if self._wake in ready:
            os.eventfd_read(self._wake)
        return ready

    def _stir(self) -> None:
        if self.exit_code is None and self._wake >= 0:
            os.eventfd_write(self._wake, 1)

    def poll(self, offset: int, seconds: float) -> Answer:
        with self.changed:
            self._heard, self._unheard, was_full = time.monotonic(), 0, self._is_full()
            while not self._is_detached and self._output and self._output[0][0] < offset:
                self._start += len(self._output.popleft()[2])
            if was_full:
                self._stir()
            self.changed.wait_for(lambda: self._end > offset or self.exit_code is not None, seconds)
            if self.terminal < 0 and self._end - offset < _PIECE:
                self.changed.wait_for(lambda: self.exit_code is not None, _GATHER_SECONDS)
            pieces: list[tuple[int, int, bytes]] = []
            size = 0
            for piece in (each for each in self._output if each[0] >= offset):
                if (size := size + len(piece[2])) > _MOST_IN_ANSWER or len(pieces) == _MOST_PIECES:
                    break
                pieces.append(piece)
            first = pieces[0][0] if pieces else offset
            data = b"".join(piece[2] for piece in pieces)
            answer = {"offset": first, "pieces": [(s, len(each)) for _, s, each in pieces]}
            if self.exit_code is not None and first + len(data) >= self._end:
                answer |= {"exit_code": self.exit_code, "timed_out": self._timed_out}
            return answer, data

    def give(self, data: bytes, offset: int, ends: bool) -> int:
        """Gives how much input it has had, which may not yet include this."""
        with self.changed:
            has_room = self.changed.wait_for(
                lambda: len(self._input) < _BUFFER or self.exit_code is not None, _POLL_SECONDS
            )
            if has_room and offset == self._input_end:
                self._input += data if self.exit_code is None else b""
                self._input_end, self._input_ends = offset + len(data), ends
                self._stir()
            return self._input_end

    def resize(self, size: list[int]) -> None:
        with self.changed:
            if self.terminal >= 0 and self.exit_code is None:
                fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))


def _ready(wanted: dict[int, int], seconds: float | None) -> set[int]:
    poller = select.poll()
    for fd, events in wanted.items():
        poller.register(fd, events)
    return {fd for fd, _ in poller.poll(None if seconds is None else 1000 * seconds)}


class Jobs:
    def __init__(self, resolve: Callable[[str], str]) -> None:
        self._resolve = resolve
        self._jobs: dict[str, Job] = {}
        self._lock = threading.Lock()

    def _start(
        self,
        job: Job,
        command: list[str] | str | None,
        cwd: str,
        env: dict[str, str],
        user: str | None,
        size: list[int] | None,
    ) -> None:
        options: dict[str, Any] = {}
        if user is not None:
            uid, gid, home = account_of(user)
            env, options = {"HOME": home, "USER": user, **env}, {"user": uid, "group": gid}
            options["extra_groups"] = []
        if not isinstance(command, list):
            shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
            command = [shell, "-i"] if command is None else [shell, "-c", command]
        merged = {**os.environ, **env} if env else None
        job.start(command, size, cwd=self._resolve(cwd), env=merged, **options)

    def poll(
        self, data: bytes, job: str, offset: int, wait: bool, start: dict[str, Any] | None = None
    ) -> Answer:
        """With `start`, it begins the job unless it has, and `data` is the first of its input."""
        with self._lock:
            if start and (is_new := job not in self._jobs):
                ended = [id for id, each in self._jobs.items() if each.exit_code is not None]
                for id in ended[:-_MOST_ENDED]:
                    del self._jobs[id]
                self._jobs[job] = Job(start.pop("timeout"), start.pop("detached"))
            if not (found := self._jobs.get(job)):
                return {"lost": True}, b""
        if start and is_new:
            found.give(data, 0, start.pop("input_ends"))
            try:
                self._start(found, **start)
            except BaseException:
                del self._jobs[job]
                raise
        return found.poll(offset, _POLL_SECONDS if wait else 0)

    def give(self, data: bytes, job: str, offset: int, ends: bool) -> Answer:
        if not (found := self._jobs.get(job)):
            return {"lost": True}, b""
        return {"offset": found.give(data, offset, ends)}, b""

    def signal(self, _: bytes, job: str, number: int) -> Answer:
        if found := self._jobs.get(job):
            with found.changed:
                found.changed.wait_for(lambda: found.pid > 0 or found.exit_code is not None, 1)
                if found.pid > 0 and found.exit_code is None:
                    _signal_session(found.pid, number)
        return {}, b""

    def _running(self) -> list[Job]:
        return [each for each in [*self._jobs.values()] if each.exit_code is None and each.pid > 0]

    def count(self, _: bytes) -> Answer:
        """A terminal that is only open is no work."""
        return {"running": sum(each.terminal < 0 for each in self._running())}, b""

    def end_all(self) -> None:
        for job in self._running():
            _signal_session(job.pid, signal.SIGKILL)

    def resize(self, _: bytes, job: str, size: list[int]) -> Answer:
        if found := self._jobs.get(job):
            found.resize(size)
        return {}, b""
