"""Moves bytes from one stream to another."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Awaitable, Callable

from space_kernels.egress.streams import Stream, Tcp, Throttle, Tls, ready

_BULK, _PIPE_BYTES = 32 * 1024, 1024 * 1024


async def copy(source: Stream, target: Stream, throttle: Throttle) -> None:
    await move(source, target, throttle.take)
    await target.finish()


async def move(
    source: Stream,
    target: Stream,
    moved: Callable[[int], Awaitable[None]],
    length: int | None = None,
) -> None:
    """Passes on `length` bytes, or all until the source finishes, and reports each step's size."""
    left = sys.maxsize if length is None else length
    with contextlib.ExitStack() as stack:
        pipe = None
        while left:
            if pipe and not source.has_unread:
                size = await pipe.carry(left)
            elif isinstance(source, Tls) and isinstance(target, Tls) and not source.has_unread:
                size = await source.pour(target, left)
            else:
                data = await source.read(left)
                await target.write(data)
                size = len(data)
                # Only a bulk transfer is worth the two descriptors of a pipe.
                wanted = not pipe and size >= _BULK
                if wanted and isinstance(source, Tcp) and isinstance(target, Tcp):
                    pipe = stack.enter_context(contextlib.closing(_Pipe(source, target)))
            if not size:
                if length is None:
                    return
                raise ConnectionResetError("the stream was cut short")
            left -= size
            await moved(size)


class _Pipe:
    """Carries bytes between sockets without copying them."""

    def __init__(self, source: Tcp, target: Tcp) -> None:
        self._source, self._target = source.socket, target.socket
        self._out, self._in = os.pipe()
        # A user's pipes have a quota, beyond which this one is merely slower.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    async def carry(self, limit: int) -> int:
        source, target = self._source.fileno(), self._target.fileno()
        while (size := _splice(source, self._in, min(limit, _PIPE_BYTES))) is None:
            await ready(self._source)
        left = size
        while left:
            if (sent := _splice(self._out, target, left)) is None:
                await ready(self._target, to_write=True)
            left -= sent or 0
        return size

    def close(self) -> None:
        os.close(self._out)
        os.close(self._in)


def _splice(source: int, target: int, limit: int) -> int | None:
    try:
        return os.splice(source, target, limit, flags=os.SPLICE_F_NONBLOCK)
    except BlockingIOError:
        return None
