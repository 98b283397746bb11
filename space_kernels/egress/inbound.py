"""Connections from the host to a server in the guest, wherever in there it listens."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from space_kernels.egress.dialer import connect
from space_kernels.egress.streams import Tcp, Throttle, both
from space_kernels.egress.transfer import copy, move
from space_kernels.errors import SpaceKernelsError
from space_kernels.netns import layout
from space_kernels.netns.namespaces import Namespace

Join = Callable[[socket.socket | None], None]  # takes the caller's end, or None if it has gone
_RELAY_SECONDS = 30


class NoRelay(ConnectionRefusedError):
    """Version 1 of the agent has none."""


async def dial_guest(namespace: Namespace, port: int) -> Tcp:
    """Raises ConnectionRefusedError if nothing listens there."""
    if port != layout.RELAY_PORT:  # or a visitor could choose any other
        with contextlib.suppress(ConnectionRefusedError):
            return await connect(await namespace.new_socket(), layout.GUEST_ADDRESS, port)
    try:
        relay = await connect(await namespace.new_socket(), layout.GUEST_ADDRESS, layout.RELAY_PORT)
    except ConnectionRefusedError:
        raise NoRelay(
            "an earlier release started this kernel, so its server must listen on 0.0.0.0"
        ) from None
    try:
        async with asyncio.timeout(_RELAY_SECONDS):
            await relay.write(port.to_bytes(2))
            if not await relay.read(1):
                raise ConnectionRefusedError(f"nothing in the kernel listens on port {port}")
    except BaseException:
        relay.close(reset=True)
        raise
    return relay


async def dial_for_user(namespace: Namespace, port: int) -> Tcp:
    try:
        async with asyncio.timeout(_RELAY_SECONDS):
            return await dial_guest(namespace, port)
    except NoRelay as error:
        raise SpaceKernelsError(f"Port {port} is closed: {error}.", "Start it so.") from None
    except OSError:
        raise SpaceKernelsError(
            f"Nothing in the kernel answers on port {port}.", "Start its server, and try again."
        ) from None


async def carry(caller: Tcp, guest: Tcp, throttle: Throttle, on_use: Callable[[], None]) -> None:
    """It ends with the caller, so that a guest cannot keep the connection open after that."""

    async def used(size: int) -> None:
        on_use()
        await throttle.take(size)

    async def inward() -> None:
        await move(caller, guest, used)
        raise ConnectionResetError

    await both(inward(), copy(guest, caller, throttle))
