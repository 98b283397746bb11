"""The five sockets that clients connect to. They outlast any restart or pause of the kernel."""

import asyncio
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from space_kernels.link import zmtp
from space_kernels.link.streams import LARGEST_JUPYTER_MESSAGE
from space_kernels.relay.channel import Channel
from space_kernels.relay.peer import Peer

LARGEST_FROM_CLIENT = {
    "shell": LARGEST_JUPYTER_MESSAGE,
    "iopub": 2**16,
    "stdin": 16 * 2**20,
    "control": 16 * 2**20,
    "hb": 2**16,
}
_PORTS = {name: port for port, name in enumerate(LARGEST_FROM_CLIENT, start=1)}
_MOST_TOPICS, _LONGEST_TOPIC = 64, 255
FURTHEST_BEHIND = 16 * 2**20
STALL_SECONDS = 5.0
MOST_UNREAD = dict.fromkeys(_PORTS, LARGEST_JUPYTER_MESSAGE + 4 * FURTHEST_BEHIND) | {
    "stdin": 2**20,
    "hb": 2**20,
}


class ClientSockets:
    """What is sent is only queued. `flush` writes it."""

    def __init__(self, folder: Path, on_activity: Callable[[], None], owner: int | None) -> None:
        self.folder, self._on_activity = folder, on_activity
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, Channel] = {}
        self._stall: asyncio.TimerHandle | None = None
        self.congested = False  # output must wait for a client that is behind
        self._links = {f"{folder}/{name}": f"{folder}/k-{port}" for name, port in _PORTS.items()}
        try:
            folder.mkdir(mode=0o700)
        except FileExistsError:  # with an earlier daemon's sockets
            folder.chmod(0o700)
            for path in (*self._links.values(), *self._links):
                Path(path).unlink(missing_ok=True)
        try:
            for name, largest in LARGEST_FROM_CLIENT.items():
                kind = b"XPUB" if name == "iopub" else b"ROUTER"
                self._channels[name] = Channel(f"{folder}/{name}", kind, largest, on_activity)
            self.advertise()
            self.give_to(owner)
        except BaseException:
            self.close()
            raise

    def advertise(self) -> None:
        """Jupyter deletes the paths that it knows at each restart, so it is given links."""
        for path, link in self._links.items():
            if not os.access(link, os.F_OK):
                os.link(path, link)

    def give_to(self, owner: int | None) -> None:
        """Let one other user connect. The folder stays ours, so they can plant nothing in it."""
        for path in self._links:
            os.chmod(path, 0o600)
            os.chown(path, os.geteuid() if owner is None else owner, -1)
        self.folder.chmod(0o700 if owner is None else 0o711)

    @property
    def addresses(self) -> dict[str, Any]:
        ports = {f"{name}_port": port for name, port in _PORTS.items()}
        return {"transport": "ipc", "ip": str(self.folder / "k"), **ports}

    @property
    def has_input(self) -> bool:
        return any(channel.has_input for channel in self._channels.values())

    def receive(self, name: str) -> zmtp.Received | None:
        """Its first part is the client's identity."""
        if not (arrival := self._channels[name].receive()):
            return None
        peer, message = arrival
        message.parts.insert(0, peer.identity or b"")
        return message

    def send(self, name: str, parts: list[bytes]) -> None:
        """To the newest client whose identity is the first part, if there is one."""
        for peer in reversed(self._channels[name].peers):
            if peer.identity == parts[0]:
                peer.queue(zmtp.encode(parts[1:]))
                return

    def next_subscription(self) -> bytes | None:
        iopub = self._channels["iopub"]
        while arrival := iopub.receive():
            peer, (parts, _) = arrival
            action, topic = (parts[0][:1], parts[0][1:]) if parts else (b"", b"")
            if len(topic) > _LONGEST_TOPIC or len(peer.topics) > _MOST_TOPICS:
                iopub.drop(peer)
            elif action == b"\0":
                peer.topics = tuple({*peer.topics} - {topic})
            elif action == b"\1":
                peer.topics = tuple({*peer.topics, topic})
                return topic
        return None

    def publish(self, parts: list[bytes]) -> None:
        pieces = zmtp.encode(parts)
        for peer in self._channels["iopub"].peers:
            if parts[0].startswith(peer.topics) and not peer.passed_over:
                peer.queue(pieces)
                self.congested |= peer.queued > FURTHEST_BEHIND

    def flush(self) -> bool:
        """True if all has been written, to every client that is waited for."""
        behind: list[Peer] = []
        for name, channel in self._channels.items():
            for peer in channel.peers:
                peer.flush()
                if peer.queued:
                    behind.append(peer)
            if behind:
                self._bound_unread(name)
        if behind or self.congested:
            self._judge_subscribers()
        return all(peer.passed_over for peer in behind)

    def _bound_unread(self, name: str) -> None:
        """Subscribers that are waited for share their messages, so only the last of them counts."""
        channel, most = self._channels[name], MOST_UNREAD[name]
        apart = [peer for peer in channel.peers if peer.passed_over or name != "iopub"]
        apart.sort(key=lambda peer: peer.queued)
        while sum(peer.queued for peer in apart) > most:
            channel.drop(apart.pop())
        for peer in [peer for peer in channel.peers if peer.queued > most]:
            channel.drop(peer)

    def _judge_subscribers(self) -> None:
        """Output waits for a slow client, but not for one that has stopped reading."""
        was_congested, self.congested = self.congested, False
        for peer in self._channels["iopub"].peers:
            if peer.queued > FURTHEST_BEHIND and not peer.passed_over:
                deadline = peer.last_progress + STALL_SECONDS
                peer.passed_over = self._loop.time() >= deadline
                self.congested |= not peer.passed_over
                if not (peer.passed_over or self._stall):
                    self._stall = self._loop.call_at(deadline, self._look_again)
        if was_congested and not self.congested:
            self._on_activity()

    def _look_again(self) -> None:
        self._stall = None
        self._on_activity()

    def close(self, *, keep: bool = False) -> None:
        if self._stall:
            self._stall.cancel()
        for channel in self._channels.values():
            channel.close()
        if not keep:
            shutil.rmtree(self.folder, ignore_errors=True)
