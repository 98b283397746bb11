"""The agent's channels to the kernel. Clients' identities ride along as extra routing frames."""

import contextlib
import functools
import json
from pathlib import Path

from guest.kernel_socket import KernelSocket
from guest.loop import Loop
from space_kernels.link import zmtp
from space_kernels.link.endpoint import GuestEndpoint
from space_kernels.link.jupyter import Message, too_large_notice
from space_kernels.link.streams import MessageTooLargeError, Stream

CONNECTION_FILE = "kernel.json"
_PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}
_STREAMS = (Stream.CONTROL, Stream.STDIN, Stream.SHELL, Stream.IOPUB)
# Past this, output waits in the kernel's memory and not in the agent's.
_LARGEST_BACKLOG = 16 * 2**20
_LARGEST_QUOTED, _PARTS_QUOTED = 2**16, 16
_RETRY_SECONDS = 0.025


class Channels:
    def __init__(self, loop: Loop, link: GuestEndpoint, folder: Path, key: str) -> None:
        self._link = link
        self._held: set[Stream] = set()
        address = f"{folder}/kernel"
        ports = {f"{name}_port": port for name, port in _PORTS.items()}
        info = {"transport": "ipc", "ip": address, "key": key, "signature_scheme": "hmac-sha256"}
        (folder / CONNECTION_FILE).write_text(json.dumps(info | ports))
        self._sockets = {
            stream: KernelSocket(
                loop,
                f"{address}-{_PORTS[stream.name.lower()]}",
                functools.partial(self._forward, stream),
                subscribes=stream is Stream.IOPUB,
            )
            for stream in _STREAMS
        }

    def deliver(self, stream: Stream, parts: list[bytes]) -> None:
        self._sockets[stream].send(parts)

    def tend(self) -> float | None:
        """Call it at each turn of the loop. Gives the seconds until the next must come."""
        for stream in tuple(self._held):
            if self._link.backlog(stream) <= _LARGEST_BACKLOG:
                self._held.remove(stream)
                self._sockets[stream].hold(False)
        seconds = None
        for socket in self._sockets.values():
            if not socket.connect():
                seconds = _RETRY_SECONDS
        return seconds

    def _forward(self, stream: Stream, message: zmtp.Received) -> None:
        try:
            if not message.whole:
                raise MessageTooLargeError
            self._link.send(stream, message.parts)
        except MessageTooLargeError:
            # Only its headers are needed. Process 1 must outlive a message that has none.
            start = [part[:_LARGEST_QUOTED] for part in message.parts[:_PARTS_QUOTED]]
            with contextlib.suppress(ValueError, RecursionError):
                notice = too_large_notice(Message.from_wire([*start, b"{}", b"{}", b"{}"]))
                self._link.send(stream, notice.to_wire())
        if self._link.backlog(stream) > _LARGEST_BACKLOG:
            self._held.add(stream)
            self._sockets[stream].hold(True)

    def close(self) -> None:
        for socket in self._sockets.values():
            socket.close()
