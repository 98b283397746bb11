"""Byte streams over sockets and TLS. Nothing is read ahead, so memory use is constant."""

import asyncio
import contextlib
import socket
import ssl
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any

CHUNK = 512 * 1024
_RECORD = 16 * 1024
_LONGEST_HANDSHAKE = 128 * 1024


class Stream(ABC):
    """One task may read while another writes. A cancelled read loses nothing."""

    def __init__(self) -> None:
        self._unread = b""

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    async def read(self, limit: int = 2 * CHUNK) -> bytes:
        """Returns nothing once the peer has finished."""
        data = self._unread or await self._receive()
        self._unread = data[limit:]
        return data[:limit]

    async def read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self.read(size - len(data))):
                raise ConnectionResetError("the stream was cut short")
            data += more
        return data

    async def peek(self) -> bytes:
        self._unread = self._unread or await self._receive()
        return self._unread

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    @abstractmethod
    async def _receive(self) -> bytes: ...

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def finish(self) -> None:
        """Tells the peer that nothing more will be written."""


class Tcp(Stream):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__()
        self.socket, self._loop = sock, asyncio.get_running_loop()
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._reset_on_close(True)  # also if the daemon is killed

    def _reset_on_close(self, reset: bool) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    async def _receive(self) -> bytes:
        while True:
            try:
                return self.socket.recv(CHUNK)
            except BlockingIOError:
                await ready(self.socket)

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self.socket, data)

    async def finish(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool = False) -> None:
        """A reset keeps a transfer that was cut short from looking complete."""
        if not reset:
            self._reset_on_close(False)
        self.socket.close()


class Tls(Stream):
    def __init__(self, inner: Stream, context: ssl.SSLContext, server: str | None = None) -> None:
        """With `server`, this is the client's end, and verifies that name."""
        super().__init__()
        self._inner, self._in, self._out = inner, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, server is None, server)

    @property
    def protocol(self) -> str | None:
        return self._tls.selected_alpn_protocol()

    async def handshake(self) -> "Tls":
        received = 0
        while received < _LONGEST_HANDSHAKE:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self._inner.read(_RECORD)):
                    raise ConnectionResetError("the TLS handshake was broken off") from None
                received += self._in.write(data)
            else:
                await self._flush()
                return self
        raise ConnectionAbortedError("the TLS handshake is too long")

    async def pour(self, target: "Tls", limit: int) -> int:
        """Passes on what has arrived record by record, which saves joining them."""
        records = await self._records()
        size = sum(map(len, records))
        if size > limit:
            data = b"".join(records)
            records, size = [data[:limit]], limit
            self.unread(data[limit:])
        while records:
            target._tls.write(records.pop(0))
        await target._flush()
        return size

    async def _receive(self) -> bytes:
        return b"".join(await self._records())

    async def _records(self) -> list[bytes]:
        read, records, fed = self._tls.read, [], 0
        while True:
            try:
                while record := read(_RECORD):
                    records.append(record)
            except ssl.SSLZeroReturnError:
                pass
            except ssl.SSLWantReadError:
                # Endless records that hold no data would keep the event loop to themselves.
                if not records and fed > 2 * _RECORD:
                    raise ConnectionAbortedError("the TLS records hold no data") from None
                if not records and (data := await self._inner.read()):
                    fed += self._in.write(data)
                    continue
            return records

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        # OpenSSL's shutdown would trip over records that are still to be read.
        unread = self._in.read()
        with contextlib.suppress(OSError):
            self._tls.unwrap()
        self._in.write(unread)
        with contextlib.suppress(OSError):
            await self._flush()
        await self._inner.finish()

    async def _flush(self) -> None:
        if self._out.pending:
            await self._inner.write(self._out.read())


class Throttle:
    """Holds one kernel to a rate, and to one step for each turn of the event loop."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._busy_until = 0.0
        self._turn = asyncio.Lock()

    async def take(self, amount: int) -> None:
        async with self._turn:
            now = time.monotonic()
            # A quarter of a second that went unused may be spent in a burst.
            self._busy_until = max(self._busy_until, now - 0.25) + amount / self._per_second
            await asyncio.sleep(max(0, self._busy_until - now))


async def ready(sock: socket.socket, *, to_write: bool = False) -> None:
    """Unlike the loop's own socket calls, this can be cancelled without dropping what arrived."""
    loop, fd, event = asyncio.get_running_loop(), sock.fileno(), asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(fd, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(fd)


async def accept(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return listener.accept()[0]
        except BlockingIOError:
            await ready(listener)
        except OSError:
            # The daemon is out of descriptors or memory, which may pass.
            await asyncio.sleep(0.1)


async def race(*jobs: Coroutine[Any, Any, object]) -> int:
    """Runs the jobs until one ends, and returns its position. The others have stopped by then."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    winner = min(map(tasks.index, done))
    tasks[winner].result()
    return winner


async def both(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs to their ends, unless one fails."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
