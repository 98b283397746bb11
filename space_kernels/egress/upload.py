"""A request's body on its way to the server: streamed, or held whole if a secret needs it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import h11

from space_kernels.base.units import MIB
from space_kernels.egress import messages
from space_kernels.egress.aws_chunks import ChunkSigner
from space_kernels.egress.decisions import Refusal
from space_kernels.egress.messages import Request
from space_kernels.egress.streams import Stream, Throttle

LARGEST_HELD = 8 * MIB
_SMALL = 256 * 1024
_WATCHED, _OVERLAP = MIB, 64


class Upload(contextlib.AsyncExitStack):
    def __init__(self, request: Request, guest: Stream, throttle: Throttle) -> None:
        super().__init__()
        self._request, self._guest, self._throttle = request, guest, throttle

    async def hold(self, purpose: str, room: asyncio.Semaphore) -> bytes:
        """A large body keeps its place in `room` until this is closed."""
        request, body = self._request, bytearray()
        too_large = Refusal(
            f"its body is over {LARGEST_HELD // MIB} MiB, the most that the host will hold "
            f"{purpose}; send less at a time",
            status=413,
        )
        if (request.length or 0) > LARGEST_HELD:
            raise too_large
        if request.modern and b"100-continue" in request.tokens(b"expect"):
            await self._guest.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for data in self._pieces():
            if len(body) <= _SMALL < len(body) + len(data):
                await self.enter_async_context(room)
            body += data
            if len(body) > LARGEST_HELD:
                raise too_large
            await self._throttle.take(len(data))
        return bytes(body)

    async def stream(
        self, server: Stream, signer: ChunkSigner | None, watch: Callable[[bytes], None] | None
    ) -> bool:
        """Returns whether all was sent. `watch` sees the start, in pieces that overlap."""
        chunked, size, end = self._request.chunked, 0, b""
        async for data in self._pieces():
            if watch and size < _WATCHED:
                watch(end := end[-_OVERLAP:] + data)
            size += len(data)
            piece = signer.feed(data) if signer else data
            if not await offer(server, messages.chunk(piece) if chunked else piece):
                return False
            await self._throttle.take(len(data))
        if signer:
            signer.finish()
        return not chunked or await offer(server, messages.LAST_CHUNK)

    async def _pieces(self) -> AsyncIterator[bytes]:
        try:
            async for data in self._request.body(self._request.length):
                yield data
        except h11.RemoteProtocolError:
            raise Refusal("its chunked body is malformed", status=400) from None


async def offer(server: Stream, data: bytes) -> bool:
    """A server that has stopped reading may still have said why."""
    try:
        await server.write(data)
    except OSError:
        return False
    return True
