"""The agent: runs the host's orders, and carries messages between the link and the kernel.

An order is a JSON object with an `id` and an `op`. Its answer repeats the `id`, and has `error` if
it failed. Whatever the agent says unasked has an `event`. An order for the worker, and its answer,
have a second part, of plain bytes.
"""

import binascii
import contextlib
import json
import os
import signal
from typing import Any

from guest.channels import CONNECTION_FILE, Channels
from guest.connections import Probes
from guest.kernel_process import KernelProcess, Standby
from guest.loop import Loop
from guest.microvm import MicroVm
from guest.transport import Transport
from guest.worker.line import Worker
from space_kernels.link.endpoint import GuestEndpoint
from space_kernels.link.streams import Stream
from space_kernels.workspace.stamps import Stamp

_PAGE = 2**19  # of an answer, which the link bounds
_FROM_HOST = (Stream.FILES, Stream.AGENT, Stream.CONTROL, Stream.STDIN, Stream.SHELL)


class Agent:
    def __init__(self, machine: MicroVm) -> None:
        self._machine = machine
        self._loop, self._link = Loop(), GuestEndpoint(self._began_epoch)
        self.transport = Transport(self._loop, self._link, self._take_messages)
        self._kernel: KernelProcess | None = None
        self._standby: Standby | None = None
        self._channels: Channels | None = None
        self._exit: dict[str, Any] | None = None
        self._probes = Probes()
        self._worker = Worker(self._loop, machine, self._say)
        self._files, self._folders = machine.open_folders(
            self._loop, lambda call: self._link.send(Stream.FILES, call)
        )
        machine.watch_memory(self._loop, lambda: self._say({"event": "out_of_memory"}))
        self._disk = machine.disk
        self._disk.watch(self._loop)
        self._freed = freed = machine.freed_memory
        self._loop.watch(freed.fd, lambda: self._say({"event": "balloon", "size": freed.take()}))

        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._loop.watch(self._signals, self._reap)

    def run(self) -> None:
        while True:
            waits = [self._files.tend(), self._channels.tend() if self._channels else None]
            self.transport.flush()
            self._freed.stir()
            waits += self._probes.tend(), self._disk.tend()
            self._loop.turn(min((each for each in waits if each is not None), default=None))

    def _take_messages(self) -> None:
        link = self._link
        for stream in _FROM_HOST:
            while not link.is_quiet(stream) and (parts := link.next_message(stream)):
                if stream is Stream.FILES:
                    self._files.on_reply(parts)
                elif stream is Stream.AGENT:
                    self._obey(json.loads(parts[0]), *parts[1:])
                elif self._channels:
                    self._channels.deliver(stream, parts)

    def _began_epoch(self) -> None:
        self._files.begin_epoch()
        self._report_exit()

    def _report_exit(self) -> None:
        """Said again whenever the host may have come back from a snapshot without knowing."""
        if self._exit:
            self._say(self._exit)

    def _say(self, words: dict[str, Any], *data: bytes) -> None:
        self._link.send(Stream.AGENT, [json.dumps(words).encode(), *data])

    def _obey(self, order: dict[str, Any], data: bytes = b"") -> None:
        number = order.pop("id")

        def reply(answer: dict[str, Any]) -> None:
            self._say({"id": number, **answer})

        try:
            if not order["op"].startswith("disk_"):
                self._disk.release()
            if "now" in order:
                self._machine.set_clock(order.pop("now"))
                self._files.wake()
            if "zone" in order:
                self._machine.set_zone(*order.pop("zone"))
            if "place" in order:
                self._worker.move(order.pop("place"))
            if "show" in order:  # these four ride on other orders, to save round trips
                self._folders.show(**order.pop("show"))
            if (op := order.pop("op")) == "standby":  # it answers, once it has imported
                argv = self._filled_in(order.pop("argv"))
                self._standby = Standby(self._loop, self._machine, argv, ready=reply, **order)
            elif op == "work":
                self._worker.ask(number, order["request"], data)
            elif op != "launcher":
                reply(getattr(self, "_do_" + op)(**order) or {})
            elif self._kernel:  # the launcher answers, once it has done its part
                self._kernel.tell_launcher(reply=reply, **order)
            else:
                raise RuntimeError("the kernel exited")
        except Exception as error:  # process 1 must outlive any order
            reply({"error": f"{type(error).__name__}: {error}"})

    def _do_nothing(self) -> None:
        """It only carries what rides on any order."""

    def _filled_in(self, argv: list[str]) -> list[str]:
        file, launcher = self._machine.run_folder / CONNECTION_FILE, self._machine.launcher
        return [
            word.replace("{connection_file}", str(file)).replace("{launcher}", str(launcher))
            for word in argv
        ]

    def _do_start(self, argv: list[str], env: dict[str, str], key: str) -> None:
        if self._kernel:
            raise RuntimeError("a kernel is already running")
        channels = Channels(self._loop, self._link, self._machine.run_folder, key)
        argv = self._filled_in(argv)
        try:
            self._kernel = KernelProcess(self._loop, self._machine, argv, env, self._standby)
        except Exception:
            channels.close()
            raise
        self._channels, self._exit, self._worker.env = channels, None, env

    def _do_place(self) -> dict[str, Any]:
        return self._worker.place

    def _do_check_standby(self, modules: list[str] | None) -> None:
        if self._standby:
            self._standby.end_unless_it_has(modules)

    def _do_signal(self, number: int) -> None:
        if self._kernel:
            self._kernel.signal(number)
        self._report_exit()

    def _do_entropy(self, entropy: str) -> None:
        self._machine.add_entropy(bytes.fromhex(entropy))

    def _do_network(self, **settings: Any) -> None:
        self._machine.join_network(self._loop, **settings)

    def _do_probe_connections(self) -> None:
        self._probes.begin()

    def _do_pip(self, settings: str) -> None:
        (self._machine.run_folder / "pip.conf").write_text(settings)

    def _do_flush(self) -> None:
        self._disk.flush()

    def _do_disk_hold(self) -> None:
        self._disk.hold()

    def _do_disk_report(self) -> dict[str, Any]:
        return self._disk.report()

    def _do_disk_forget(self, number: int) -> None:
        self._disk.forget(number)

    def _do_draft_changes(self, after: str) -> dict[str, Any]:
        entries, size = [], 0
        for path, base, stamp in self._files.draft.changes(bytes.fromhex(after)):
            entries.append((path.hex(), base, stamp))
            if (size := size + 2 * len(path) + 150) > _PAGE:
                break
        return {"entries": entries}

    def _do_draft_read(self, path: str, offset: int, size: int) -> dict[str, Any]:
        draft, name = self._files.draft, bytes.fromhex(path)
        stamp = draft.stamp_of_copy(name)
        data = draft.content(name, offset, size) if stamp else b""
        return {"data": binascii.b2a_base64(data, newline=False).decode(), "stamp": stamp}

    def _do_draft_applied(self, path: str, stamp: list[int], on_host: list[int]) -> None:
        stamps = (Stamp(*each) if each else None for each in (stamp, on_host))
        draft, name = self._files.draft, bytes.fromhex(path)
        self._files.between_requests(lambda: draft.applied(name, *stamps))

    def _reap(self) -> None:
        os.read(self._signals, 4096)
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:  # process 1 inherits every orphan
                if self._kernel and child[0] == self._kernel.pid:
                    self._kernel_exited(os.waitstatus_to_exitcode(child[1]))
                elif self._standby and child[0] == self._standby.pid:
                    self._standby.close(os.waitstatus_to_exitcode(child[1]))
                    self._standby = None

    def _kernel_exited(self, code: int) -> None:
        assert self._kernel and self._channels
        self._machine.end_strays()
        self._worker.close()
        self._channels.close()
        self._exit = {"event": "exited", "code": code, "output": self._kernel.close(code)}
        self._report_exit()
        self._kernel = self._channels = None
