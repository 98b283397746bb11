"""The agent's ZMQ sockets to the kernel. Clients' identities ride along as extra routing frames."""

import contextlib
import json
from pathlib import Path
from typing import cast

import zmq

from space_kernels.guest.loop import Loop
from space_kernels.link.endpoint import GuestEndpoint
from space_kernels.link.jupyter import Message, too_large_notice
from space_kernels.link.streams import MessageTooLargeError, Stream

_PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}
_STREAMS = (Stream.CONTROL, Stream.STDIN, Stream.SHELL, Stream.IOPUB)
# Past this, output waits in the kernel's memory and not in the agent's.
_LARGEST_BACKLOG = 16 * 2**20
_BATCH = 64
_LARGEST_QUOTED, _PARTS_QUOTED = 2**16, 16
# Plain numbers: arithmetic on pyzmq's enums is slow enough to show under emulation.
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)
_send, _recv, _get = zmq.backend.Socket.send, zmq.backend.Socket.recv, zmq.backend.Socket.get


def _receive(socket: "zmq.Socket[bytes]") -> list[memoryview]:
    """As recv_multipart, without a copy of each part or an enum for each question."""
    parts = []
    while True:
        frame = _recv(socket, 0, False)
        parts.append(frame.buffer)
        if not frame.more:
            return parts


class Channels:
    def __init__(self, loop: Loop, link: GuestEndpoint, folder: Path, key: str) -> None:
        self._loop, self._link = loop, link
        self._sockets: dict[Stream, zmq.Socket[bytes]] = {}
        self._stirred: set[Stream] = set()
        self.connection_file = folder / "kernel.json"
        address = f"{folder}/kernel"
        ports = {f"{name}_port": port for name, port in _PORTS.items()}
        info = {"transport": "ipc", "ip": address, "key": key, "signature_scheme": "hmac-sha256"}
        self.connection_file.write_text(json.dumps(info | ports))
        for stream in _STREAMS:
            self._connect(stream, f"ipc://{address}-{_PORTS[stream.name.lower()]}")

    def _connect(self, stream: Stream, address: str) -> None:
        kind = zmq.SUB if stream is Stream.IOPUB else zmq.DEALER
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.linger, socket.sndhwm, socket.reconnect_ivl = 0, 0, 25
        if stream is Stream.IOPUB:
            socket.rcvhwm = _BATCH  # ZMQ counts messages, however large
            socket.subscribe(b"")
        else:
            socket.identity = b"agent"  # input() finds its client by the identity seen on shell
        socket.connect(address)
        self._sockets[stream] = socket
        self._stirred.add(stream)
        self._loop.watch(socket.fileno(), lambda: self._stirred.add(stream))

    def deliver(self, stream: Stream, parts: list[bytes]) -> None:
        socket = self._sockets[stream]
        for part in parts[:-1]:
            _send(socket, part, _MORE)
        _send(socket, parts[-1])
        self._stirred.add(stream)  # a send can swallow the descriptor's signal

    def collect(self) -> bool:
        """Move the kernel's messages to the link. True when more are ready to move."""
        more = False
        for stream in list(self._stirred):
            socket = self._sockets[stream]
            for _ in range(_BATCH):
                if self._link.backlog(stream) > _LARGEST_BACKLOG:
                    break
                if not cast(int, _get(socket, _EVENTS)) & _POLLIN:
                    self._stirred.remove(stream)
                    break
                self._forward(stream, _receive(socket))
            else:
                more = True
        return more

    def _forward(self, stream: Stream, parts: list[memoryview]) -> None:
        try:
            self._link.send(stream, parts)
        except MessageTooLargeError:
            # Only its headers are needed. Process 1 must outlive a message that has none.
            start = [bytes(part[:_LARGEST_QUOTED]) for part in parts[:_PARTS_QUOTED]]
            with contextlib.suppress(ValueError, RecursionError):
                self._link.send(stream, too_large_notice(Message.from_wire(start)).to_wire())

    def close(self) -> None:
        self._stirred.update(_STREAMS)
        while self.collect():
            pass
        for socket in self._sockets.values():
            self._loop.forget(socket.fileno())
            socket.close()
