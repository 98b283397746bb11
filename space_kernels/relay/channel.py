"""One listening socket and its clients, read no faster than their messages are taken."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable

from space_kernels.link import zmtp
from space_kernels.relay.peer import Peer

MOST_CLIENTS = 100
_ALWAYS_FITS = 2**16
_READ_SIZE = 2**16
_LARGEST_INBOX = 2**18
_SEND_BUFFER = 2**20  # what is in it reaches the client even if the daemon is killed
LINGER_SECONDS = 1.0


class Channel:
    def __init__(
        self, path: str, kind: bytes, largest: int, on_activity: Callable[[], None]
    ) -> None:
        """`largest` bounds a message, and all that are arriving at one time."""
        self.peers: list[Peer] = []
        self._opening, self._largest, self._on_activity = zmtp.opening(kind), largest, on_activity
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[tuple[Peer, zmtp.Received]] = deque()
        self._inbox_size = 0
        self._unread: set[Peer] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._listener.bind(path)
            self._listener.listen()
        except OSError:
            self._listener.close()
            raise
        self._listen()

    def _listen(self) -> None:
        # By number: given a new socket, asyncio formats it for a KeyError that it then drops.
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:  # out of descriptors, most likely
            self._loop.remove_reader(self._listener)
            self._retry = self._loop.call_later(1, self._listen)
            return
        if len(self.peers) >= MOST_CLIENTS:
            connection.close()
            return
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self.peers.append(peer := Peer(connection, self._write))
        self._loop.add_reader(connection.fileno(), self._read, peer)
        peer.queue([self._opening])
        peer.flush()

    def _write(self, peer: Peer) -> None:
        peer.write()
        self._on_activity()

    def _read(self, peer: Peer) -> None:
        if self._inbox_size >= _LARGEST_INBOX:
            self._loop.remove_reader(peer.socket)
            self._unread.add(peer)
            return
        others = sum(each.reader.reserved for each in self.peers if each is not peer)
        try:
            if not (data := peer.socket.recv(_READ_SIZE)):
                raise ConnectionResetError
            self._inbox_size += len(data)
            for event in peer.reader.feed(data, max(self._largest - others, _ALWAYS_FITS)):
                self._note(peer, event)
        except BlockingIOError:
            return
        except (OSError, zmtp.ProtocolError):
            self.drop(peer)
        if not self._inbox:
            self._inbox_size = 0
        self._on_activity()

    def _note(self, peer: Peer, event: zmtp.Ready | zmtp.Ping | zmtp.Received) -> None:
        if isinstance(event, zmtp.Received):
            self._inbox.append((peer, event))
            self._inbox_size += sum(map(len, event.parts))
        elif isinstance(event, zmtp.Ready):
            peer.identity = event.identity or b"\0" + os.urandom(8)
        elif not peer.queued:  # any bytes show that we are alive
            peer.queue([event.answer])

    @property
    def has_input(self) -> bool:
        """False if `receive` would do nothing."""
        return bool(self._inbox or self._inbox_size or self._unread)

    def receive(self) -> tuple[Peer, zmtp.Received] | None:
        if self._inbox:
            return self._inbox.popleft()
        self._inbox_size = 0
        while self._unread:
            peer = self._unread.pop()
            self._loop.add_reader(peer.socket, self._read, peer)
        return None

    def drop(self, peer: Peer) -> None:
        if peer in self.peers:
            self.peers.remove(peer)
        self._unread.discard(peer)
        peer.close()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        peers, self.peers = self.peers, []
        self._unread.clear()
        for peer in peers:
            peer.flush()
            if peer.queued:
                self._loop.remove_reader(peer.socket)
                self._loop.call_later(LINGER_SECONDS, peer.close)
            else:
                peer.close()
