"""The ZMQ sockets that clients connect to. They outlast any restart or pause of the kernel."""

import asyncio
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import zmq

from space_kernels.link.streams import LARGEST_JUPYTER_MESSAGE

_KINDS = {
    "shell": zmq.ROUTER,
    "iopub": zmq.XPUB,
    "stdin": zmq.ROUTER,
    "control": zmq.ROUTER,
    "hb": zmq.ROUTER,
}
_PORTS = {name: port for port, name in enumerate(_KINDS, start=1)}
_QUEUED_PER_CLIENT = 10_000
_POLLIN = int(zmq.POLLIN)


class ClientSockets:
    def __init__(self, folder: Path, on_activity: Callable[[], None], owner: int | None) -> None:
        self.folder = folder
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        folder.mkdir(mode=0o700, exist_ok=True)
        for port in _PORTS.values():  # links to an earlier daemon's sockets
            (folder / f"k-{port}").unlink(missing_ok=True)
        try:
            for name, kind in _KINDS.items():
                socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
                self._sockets[name] = socket
                socket.linger, socket.sndhwm = 1000, _QUEUED_PER_CLIENT
                socket.maxmsgsize = 2 * LARGEST_JUPYTER_MESSAGE
                if kind == zmq.XPUB:
                    socket.xpub_verbose = socket.xpub_nodrop = 1  # verbose: welcome every client
                else:
                    socket.router_handover = 1
                socket.bind(f"ipc://{folder / name}")
                self._loop.add_reader(socket.fileno(), on_activity)
            self.advertise()
            self.give_to(owner)
        except BaseException:
            self.close()
            raise

    def advertise(self) -> None:
        """Jupyter deletes the paths that it knows at each restart, so it is given links."""
        for name, port in _PORTS.items():
            if not (link := self.folder / f"k-{port}").exists():
                os.link(self.folder / name, link)

    def give_to(self, owner: int | None) -> None:
        """Let one other user connect. The folder stays ours, so they can plant nothing in it."""
        for name in _PORTS:
            (self.folder / name).chmod(0o600)
            os.chown(self.folder / name, os.geteuid() if owner is None else owner, -1)
        self.folder.chmod(0o700 if owner is None else 0o711)

    @property
    def addresses(self) -> dict[str, Any]:
        ports = {f"{name}_port": port for name, port in _PORTS.items()}
        return {"transport": "ipc", "ip": str(self.folder / "k"), **ports}

    def receive(self, name: str) -> list[bytes] | None:
        """Call this after any send too, until it gives None: ZMQ signals only a change."""
        socket = self._sockets[name]
        return socket.recv_multipart() if cast(int, socket.get(zmq.EVENTS)) & _POLLIN else None

    def send(self, name: str, parts: list[bytes]) -> bool:
        """False, with nothing sent, while a subscriber's queue is full."""
        try:
            self._sockets[name].send_multipart(parts, zmq.DONTWAIT)
        except zmq.Again:
            return False
        return True

    def publish_past_full_queues(self, parts: list[bytes]) -> None:
        """ZMQ then passes over each such subscriber until it reads again."""
        iopub = self._sockets["iopub"]
        iopub.xpub_nodrop = 0
        iopub.send_multipart(parts)
        iopub.xpub_nodrop = 1

    def close(self, *, keep: bool = False) -> None:
        for socket in self._sockets.values():
            self._loop.remove_reader(socket.fileno())
            socket.close()
        if not keep:
            shutil.rmtree(self.folder, ignore_errors=True)
