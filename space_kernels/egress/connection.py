"""One connection from the guest: finds out what it speaks, and serves it accordingly."""

import asyncio

from space_kernels.egress import http, sniffing
from space_kernels.egress.addresses import parse_host
from space_kernels.egress.decisions import Refusal
from space_kernels.egress.policy import Handling
from space_kernels.egress.route import Route
from space_kernels.egress.rules import WEB_PORTS
from space_kernels.egress.streams import Stream, Tls, both, race
from space_kernels.egress.transfer import copy

HANDSHAKE_SECONDS = 30
# A client that is silent for this long is waiting for the server to speak first.
_GREETING_SECONDS = 0.05


async def serve(route: Route, guest: Stream) -> None:
    await route.locate()
    handling = route.handling
    if handling is Handling.RELAY:
        return await _relay(route, guest, handling)
    start = await _first_bytes(route, guest, tls=False)
    if handling is Handling.PASS_THROUGH and sniffing.is_plain_http2(start):
        return await _relay(route, guest, handling)
    tls = sniffing.is_tls(start)
    if tls:
        # Handshakes are costly, so those that a guest lines up must take turns.
        await route.context.throttle.take(len(start))
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            _check_server_name(route, await sniffing.server_name(guest))
            if handling is not Handling.PASS_THROUGH:
                guest = await _end_tls(route, guest)
        if handling is Handling.PASS_THROUGH:
            return await _relay(route, guest, handling)
        start = await _first_bytes(route, guest, tls=True)
    if _expects_http(route) or sniffing.is_http(start):
        return await http.serve(route, guest, tls=tls)
    return await _relay(route, guest, Handling.DETECT, tls=tls)


def _expects_http(route: Route) -> bool:
    return route.handling is Handling.HTTP_ONLY or route.to.port in WEB_PORTS


async def _first_bytes(route: Route, guest: Stream, *, tls: bool) -> bytes:
    """Empty if the server spoke first."""
    expects_http = _expects_http(route)
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS if expects_http else _GREETING_SECONDS):
            return await guest.peek()
    except TimeoutError:
        if expects_http:
            raise
    upstream = await route.dial(tls=tls)
    return b"" if await race(guest.peek(), upstream.stream.peek()) else await guest.peek()


def _check_server_name(route: Route, sent: str | None) -> None:
    name, host = None if sent is None else parse_host(sent), route.to.host
    if isinstance(name, str) and not isinstance(host, str):
        route.claim(name)
    elif sent is not None and name != host:
        raise Refusal("its TLS server name is not the name that was looked up")
    elif sent is None and isinstance(host, str) and route.handling is Handling.PASS_THROUGH:
        raise Refusal("pass-through needs a TLS server name")


async def _end_tls(route: Route, guest: Stream) -> Tls:
    context = route.context.authority.context(route.to.claimed or route.to.host)
    try:
        return await Tls(guest, context).handshake()
    except OSError as error:
        raise Refusal(
            "the client broke off TLS; one that pins certificates or needs HTTP/2 needs a "
            "pass-through rule",
            status=502,
        ) from error


async def _relay(route: Route, guest: Stream, handling: Handling, *, tls: bool = False) -> None:
    route.relaying = handling
    verdict = route.check()
    upstream = (await route.dial(tls=tls)).stream
    route.context.decisions.allowed(str(route), verdict.reason)
    throttle = route.context.throttle

    async def send() -> None:
        start, line = await guest.peek(), sniffing.FirstLine()
        if handling is Handling.RELAY and not (sniffing.is_tls(start) or sniffing.is_http(start)):
            # A closer look would have relayed it too, so a stricter policy need not cut it.
            route.relaying = Handling.DETECT
        while route.relaying is Handling.DETECT and not line.ended and (data := await guest.read()):
            if line.shows_http(data):
                route.relaying = Handling.RELAY
                if handling is not Handling.RELAY:
                    raise Refusal("it sent HTTP in a form that cannot be checked")
                route.check()
            await upstream.write(data)
            await throttle.take(len(data))
        await copy(guest, upstream, throttle)

    await both(send(), copy(upstream, guest, throttle))
