"""One connection from the guest: finds out what it speaks, and serves it accordingly."""

import asyncio
import functools
import ssl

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
_NEEDS_HTTP2 = "the client needs HTTP/2, as gRPC does"


async def serve(route: Route, guest: Stream) -> None:
    try:
        await _serve(route, guest)
    except ssl.SSLError as error:
        # In TLS 1.3 a server says so only after the handshake.
        if getattr(error, "reason", None) == "TLSV13_ALERT_CERTIFICATE_REQUIRED":
            raise route.needs_pass_through("the server wants a client certificate") from error
        raise


async def _serve(route: Route, guest: Stream) -> None:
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
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                _check_server_name(route, await sniffing.server_name(guest))
                if handling is not Handling.PASS_THROUGH:
                    guest = await _end_tls(route, guest)
        except TimeoutError as error:
            reason = f"the client did not finish its TLS handshake in {HANDSHAKE_SECONDS} s"
            raise Refusal(reason, status=502) from error
        if handling is Handling.PASS_THROUGH:
            return await _relay(route, guest, handling)
        start = await _first_bytes(route, guest, tls=True)
    if sniffing.is_plain_http2(start):
        raise route.needs_pass_through(_NEEDS_HTTP2)
    if _expects_http(route) or sniffing.is_http(start):
        return await http.serve(route, guest, tls=tls)
    return await _relay(route, guest, Handling.DETECT, tls=tls)


def _expects_http(route: Route) -> bool:
    return route.handling is Handling.HTTP_ONLY or route.to.port in WEB_PORTS


async def _first_bytes(route: Route, guest: Stream, *, tls: bool) -> bytes:
    """Empty if the server spoke first."""
    expects_http = _expects_http(route)
    peek = functools.partial(_peek_after_handshake, route, guest) if tls else guest.peek
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS if expects_http else _GREETING_SECONDS):
            return await peek()
    except TimeoutError:
        if expects_http:
            raise
    upstream = await route.dial(tls=tls)
    return b"" if await race(peek(), upstream.stream.peek()) else await guest.peek()


async def _peek_after_handshake(route: Route, guest: Stream) -> bytes:
    """Many clients check a pin only now, and hang up with no alert."""
    try:
        if start := await guest.peek():
            return start
    except OSError:
        _report_hang_up(route)
        raise
    _report_hang_up(route)
    return b""


def _report_hang_up(route: Route) -> None:
    decisions = route.context.decisions
    # A pool may open a connection for a request that another one then carries.
    if not decisions.allowed_since(route.began, str(route.to.host)):
        reason = "the client hung up on seeing the proxy's certificate, as one with a pin does"
        decisions.refused(str(route), route.needs_pass_through(reason))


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
        secured = await Tls(guest, context).handshake()
    except OSError as error:
        reason = "the client broke off TLS, as one with a pin or its own list of authorities does"
        raise route.needs_pass_through(reason) from error
    if secured.protocol == "h2":
        raise route.needs_pass_through(_NEEDS_HTTP2)
    return secured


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
