"""The host's end of the link, on a socket that is dialled again whenever it breaks."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from space_kernels.base.tasks import explain
from space_kernels.daemon.link.offsets import AdoptedEndpoint, Offsets
from space_kernels.link.endpoint import HostEndpoint
from space_kernels.link.streams import LinkError, Sender, Stream

Dial = Callable[[], Awaitable[socket.socket]]
_FIRST_PATIENCE, _MOST_PATIENCE = 1.0, 8.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01  # a VM that was just restored refuses the first dial
_LARGE_MESSAGE = 16 * 2**20
_SCRATCH = memoryview(bytearray(2**18))  # a fresh one for each read would cost page faults
_COSTLY_READ_SECONDS = 0.01
log = logging.getLogger(__name__)


class Connection:
    def __init__(
        self,
        endpoint: HostEndpoint,
        offsets: Offsets,
        on_data: Callable[[], None],
        on_fault: Callable[[LinkError], None],
    ) -> None:
        self.endpoint, self._offsets = endpoint, offsets
        self._on_data, self._on_fault = on_data, on_fault
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket | None = None
        self._unsent = memoryview(b"")
        self._cut_mid_frame = isinstance(endpoint, AdoptedEndpoint)
        self._changed = asyncio.Event()
        self._dialling: asyncio.Task[None] | None = None
        self._rest: asyncio.TimerHandle | None = None
        self._large_on: Stream | None = None

    def open(self, dial: Dial) -> None:
        self._dialling = self._dialling or asyncio.create_task(self._keep_connected(dial))

    def close(self) -> None:
        """Nothing is lost: `open` carries on from here."""
        if self._dialling:
            self._dialling.cancel()
            self._dialling = None
        self.cut()

    def cut(self) -> None:
        if self._rest:
            self._rest.cancel()
        if self._socket:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
        self._cut_mid_frame |= bool(self._unsent)
        self._socket, self._unsent = None, memoryview(b"")
        self.endpoint.connection_lost()
        self._changed.set()

    async def _keep_connected(self, dial: Dial) -> None:
        patience, pause = _FIRST_PATIENCE, _FIRST_PAUSE
        while True:
            try:
                # A dial can hang, or be accepted and never answered.
                async with asyncio.timeout(patience):
                    self._socket = await dial()
                    self._loop.add_reader(self._socket, self._read)
                    self.endpoint.greet(again=self._cut_mid_frame or patience > _FIRST_PATIENCE)
                    self._cut_mid_frame = False
                    self.flush()
                    await self._until(lambda: self.endpoint.connected or not self._socket)
                patience = _FIRST_PATIENCE
                await self._until(lambda: not self._socket)
            except TimeoutError:
                patience = min(2 * patience, _MOST_PATIENCE)
                self.cut()
            except OSError:
                pass
            except Exception as error:
                log.warning("A VM's link will be dialled again: %s", explain(error))
                pause = _MOST_PATIENCE
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _read(self) -> None:
        assert self._socket
        was_connected, began = self.endpoint.connected, time.thread_time()
        try:
            if not (size := self._socket.recv_into(_SCRATCH)):
                raise ConnectionResetError
            if not self.endpoint.receive(_SCRATCH[:size]):
                return
        except BlockingIOError:
            return
        except OSError:
            self.cut()
            return
        except LinkError as error:
            self._on_fault(error)
            return
        if (cost := time.thread_time() - began) > _COSTLY_READ_SECONDS:  # a flood of tiny frames
            self._loop.remove_reader(self._socket)
            self._rest = self._loop.call_later(
                4 * cost, self._loop.add_reader, self._socket, self._read
            )
        if self.endpoint.connected and not was_connected:
            self._changed.set()
        self._on_data()
        self.flush()

    def send(self, stream: Stream, parts: Sequence[bytes]) -> None:
        self.endpoint.send(stream, parts)
        if stream is Stream.FILES:
            self._offsets.call_answered()
        self.flush()

    def receive(self, stream: Stream) -> list[bytes] | None:
        if self.endpoint.is_quiet(stream):
            return None
        receiver = self.endpoint.receivers[stream]
        if len(receiver.inbox) > _LARGE_MESSAGE:  # one at a time: the others get no more window
            if self._large_on not in (None, stream):
                return None
            self._large_on = stream
        acknowledged = receiver.acknowledged
        try:
            is_call = stream is Stream.FILES
            parts = self._offsets.next_call() if is_call else self.endpoint.next_message(stream)
        except LinkError as error:
            self._on_fault(error)
            return None
        if parts is not None and self._large_on is stream:
            self._large_on = None
            self._loop.call_soon(self._on_data)
        if receiver.acknowledged != acknowledged:
            self.flush()
        return parts

    def put_back_calls(self, calls: Iterable[Sequence[bytes]]) -> None:
        """All the workspace calls that were received and not answered, to be received again."""
        receiver = self.endpoint.receivers[Stream.FILES]
        laid_out = Sender(receiver.largest)
        for call in calls:
            laid_out.add(call)
            self._offsets.call_answered()
        receiver.inbox[:0] = laid_out.backlog

    def flush(self) -> None:
        if not self._socket or self._unsent:
            return
        self._write()

    def _write(self) -> None:
        assert self._socket
        waiting = bool(self._unsent)
        try:
            while unsent := self._unsent or memoryview(self.endpoint.data_to_send()):
                self._unsent = unsent
                self._offsets.write()
                self._unsent = unsent[self._socket.send(unsent) :]
        except BlockingIOError:
            self._loop.add_writer(self._socket, self._write)
        except OSError:
            self.cut()
        else:
            if waiting:
                self._loop.remove_writer(self._socket)
