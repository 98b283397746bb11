"""Masks secrets in what a WebSocket server sends (RFC 6455, 5.2)."""

from space_kernels.egress.decisions import Refusal
from space_kernels.egress.masking import Mask
from space_kernels.egress.streams import Stream, Throttle

UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

_FINAL, _CONTROL, _RESERVED, _OPCODE, _MASKED = 0x80, 0x08, 0x70, 0x0F, 0x80


async def copy_masked(server: Stream, guest: Stream, mask: Mask, throttle: Throttle) -> None:
    """Messages are cut into frames anew, as a secret may lie across two of them."""
    while await server.peek():
        first, second = await server.read_exactly(2)
        length = second & ~_MASKED
        if first & _RESERVED or second & _MASKED or (first & _CONTROL and length > 125):
            raise Refusal("its WebSocket frames cannot be checked", status=502)
        if length > 125:
            length = int.from_bytes(await server.read_exactly(2 if length == 126 else 8))
        if first & _CONTROL:
            await guest.write(_frame(first, mask.whole(await server.read_exactly(length))))
            await throttle.take(length)
            continue
        opcode = first & _OPCODE
        while True:
            data = await server.read(length) if length else b""
            if length and not data:
                raise ConnectionResetError("a WebSocket frame was cut short")
            length -= len(data)
            final = 0 if length else first & _FINAL
            data = mask.feed(data) + (mask.flush() if final else b"")
            await guest.write(_frame(final | opcode, data))
            await throttle.take(len(data))
            opcode = 0
            if not length:
                break
    await guest.finish()


def _frame(first: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return bytes([first, size]) + payload
    marker, width = (126, 2) if size < 65536 else (127, 8)
    return bytes([first, marker]) + size.to_bytes(width) + payload
