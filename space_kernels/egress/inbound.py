"""Connections from the host to a server in the guest, wherever in there it listens."""

import asyncio
import contextlib

from space_kernels.egress.dialer import connect
from space_kernels.egress.streams import Tcp
from space_kernels.netns import layout
from space_kernels.netns.namespaces import Namespace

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
