"""HTTP on one connection. Each request is judged on its own, before any of it is sent on."""

import asyncio
import contextlib
import http
from collections.abc import Iterable

import h11

from space_kernels.egress import messages, websocket
from space_kernels.egress.access import BY_INDEX
from space_kernels.egress.addresses import parse_authority
from space_kernels.egress.credentials import Use
from space_kernels.egress.decisions import Refusal
from space_kernels.egress.dialer import proxy_headers
from space_kernels.egress.masking import Mask
from space_kernels.egress.messages import Headers, Outgoing, Request, Response
from space_kernels.egress.package_index import Url
from space_kernels.egress.route import Route
from space_kernels.egress.rules import WEBSOCKET
from space_kernels.egress.streams import CHUNK, Stream, both, race
from space_kernels.egress.transfer import copy, move
from space_kernels.egress.upload import Upload, offer
from space_kernels.errors import SpaceKernelsError

HEAD_SECONDS = 30
_HALF_CLOSED_SECONDS, _LINGER_SECONDS = 30, 2
_PAGE_STEP = 16 * 1024
# Some S3 servers label an object with the framing in which it was uploaded.
_PLAIN = (b"identity", b"aws-chunked")
# Some servers let these stand in for the host, or for the method or path.
_HOST_OVERRIDES = (b"x-forwarded-host", b"x-host", b"forwarded")
_REQUEST_OVERRIDES = (
    *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
    *(b"x-original-url", b"x-rewrite-url"),
)
# Other headers can change the links that an index writes, or make it leave the page out.
_FOR_PAGES = (b"accept", b"user-agent")
_FOR_FILES = (*_FOR_PAGES, b"range", b"if-range", b"if-none-match", b"if-modified-since")


async def serve(route: Route, guest: Stream, *, tls: bool) -> None:
    while await _another_request(route, guest):
        transaction = _Transaction(route, guest, tls)
        try:
            if not await transaction.run():
                break
        except Refusal as refusal:
            if transaction.answered:
                raise
            route.context.decisions.refused(str(route), refusal)
            route.close(reset=True)
            await guest.write(_explanation(refusal))
            break
        route.request = None
    route.request = None
    route.close()
    await guest.finish()
    # Closing with input unread would reset the connection, and could destroy the answer.
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while data := await guest.read():
                await route.context.throttle.take(len(data))


async def _another_request(route: Route, guest: Stream) -> bool:
    """An idle connection ends when either side closes it, or the server speaks out of turn."""
    if route.upstream and await race(route.upstream.stream.peek(), guest.peek()) == 0:
        return False
    return bool(await guest.peek())


def _explanation(refusal: Refusal) -> bytes:
    verb = "could not complete" if refusal.status >= 500 else "stopped"
    text = f"space-kernels {verb} this request: {refusal.reason}.\n"
    if refusal.remedy:
        text += f"This rule would allow it: {refusal.remedy}\n"
    start = f"HTTP/1.1 {refusal.status} {http.HTTPStatus(refusal.status).phrase}".encode()
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(text.encode())),
        (b"Connection", b"close"),
    ]
    return messages.head(start, headers) + text.encode()


class _Transaction:
    """One request and its response."""

    _use: Use

    def __init__(self, route: Route, guest: Stream, tls: bool) -> None:
        self._route, self._guest, self._tls = route, guest, tls
        self._throttle, self._index = route.context.throttle, route.context.access.index
        self._mask: Mask | None = None
        self._passwords: list[bytes] = []
        self._for_index = self._sent = self._reusable = self._switched = False
        self.answered = False
        self._progress = 0

    async def run(self) -> bool:
        """Returns whether the connection can carry another request."""
        route = self._route
        await self._throttle.take(0)
        request = await self._read_request()
        url = Url(self._tls, route.to.host, route.to.port, request.target)
        route.request = (
            WEBSOCKET if request.opens_websocket else request.method,
            url,
            request.has_body,
        )
        self._check_target(request)
        verdict = route.check()
        self._for_index = verdict is BY_INDEX
        verified = self._tls and not self._for_index
        self._use = route.context.credentials.use(route.to, request, verified=verified)
        async with Upload(request, self._guest, self._throttle) as upload:
            sent = Outgoing(request.method, request.target, request.headers)
            if purpose := self._use.needs_body:
                sent.body = await upload.hold(purpose, route.context.credentials.room_for_bodies)
            upstream = await route.dial(tls=self._tls, plain_http=not self._tls)
            await self._prepare(request, url, sent)
            note = f", with {' and '.join(self._use.names)}" if self._use.names else ""
            route.context.decisions.allowed(str(route), verdict.reason + note)
            self._tell(self._use.left_in(sent))
            if upstream.forwarder:
                sent.target = str(url)
                sent.headers += proxy_headers(upstream.forwarder)
            head = messages.head(f"{sent.method} {sent.target} HTTP/1.1".encode(), sent.headers)
            server = upstream.stream
            await server.write(head)
            self._sent = not request.has_body
            if self._sent:
                request.end()
            # Both at once, as a server may answer early or ask for the body with 100 Continue.
            sending = self._send_body(upload, sent, server, len(head))
            await race(self._answer(request, url, server), sending)
        if self._switched:
            back = (
                websocket.copy_masked(server, self._guest, self._mask, self._throttle)
                if self._mask
                else copy(server, self._guest, self._throttle)
            )
            await both(copy(self._guest, server, self._throttle), back)
        return self._reusable and self._sent

    async def _read_request(self) -> Request:
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                return await messages.read_request(self._guest)
        except TimeoutError:
            raise Refusal("its headers took too long", status=408) from None
        except h11.RemoteProtocolError:
            raise Refusal("it is malformed, ambiguous or oversized HTTP", status=400) from None

    def _check_target(self, request: Request) -> None:
        to = self._route.to
        # A whole URL or a CONNECT would name a second host.
        if not request.target.startswith("/") or request.method.upper() in ("CONNECT", WEBSOCKET):
            self._route.request = None
            raise Refusal("it is a request for a proxy, and none need be set", status=400)
        host, port = parse_authority(request.get(b"host").decode("latin-1")) or (None, None)
        if not self._tls and not isinstance(to.host, str):
            self._route.claim(host if isinstance(host, str) else None)
        if host != (self._route.to.claimed or to.host) or port not in (None, to.port):
            raise Refusal("its Host header is not the host of the connection", status=421)

    async def _prepare(self, request: Request, url: Url, sent: Outgoing) -> None:
        to = self._route.to
        limited = self._route.context.access.policy.limits_requests(to)
        unwanted = [b"host", *_HOST_OVERRIDES, *(_REQUEST_OVERRIDES if limited else ())]
        if sent.body is not None:
            unwanted.append(b"expect")
        sent.headers = messages.without(sent.headers, unwanted)
        self._passwords = self._index.passwords(to) if self._index else []
        try:
            await self._use.fill(sent)
        except SpaceKernelsError as error:
            raise Refusal(f"{error.cause} {error.fix}".rstrip("."), status=502) from error
        sent.headers = self._headers(request, url, sent)
        self._use.sign(sent)
        self._mask = self._use.mask(self._passwords)

    def _headers(self, request: Request, url: Url, sent: Outgoing) -> Headers:
        headers, host = sent.headers, request.get(b"host")
        encoding = b"identity" if self._passwords or self._use.values() else None
        if self._index and self._for_index:
            is_page = self._index.is_page(url)
            wanted = _FOR_PAGES if is_page else _FOR_FILES
            headers = [field for field in headers if field[0].lower() in wanted]
            if login := self._index.authorization(url):
                headers.append((b"Authorization", login))
            host, encoding = str(url).split("/")[2].encode(), b"gzip" if is_page else b"identity"
        if encoding:
            headers = messages.without(headers, (b"accept-encoding", b"sec-websocket-extensions"))
            headers.append((b"Accept-Encoding", encoding))
        length = request.length if sent.body is None else len(sent.body)
        if length is not None:
            headers.append((b"Content-Length", b"%d" % length))
        elif request.chunked:
            headers.append(messages.CHUNKED)
        # No other upgrade is passed on: after h2c, say, requests could name any host.
        if request.opens_websocket:
            headers += websocket.UPGRADE
        return [(b"Host", host), *headers]

    def _tell(self, placeholders: Iterable[str]) -> None:
        for text in placeholders:
            self._route.context.decisions.warned(str(self._route), text)

    def _watch(self, data: bytes) -> None:
        self._tell(self._use.left_in_body(data))

    async def _send_body(
        self, upload: Upload, sent: Outgoing, server: Stream, head_size: int
    ) -> None:
        """Then watches for the guest to leave, so that a silent server cannot hold its place."""
        await self._throttle.take(head_size)
        if sent.body is not None:
            self._sent, sent.body = await offer(server, sent.body), None
            await upload.aclose()
        elif not self._sent:
            watch = self._watch if self._use.watches else None
            self._sent = await upload.stream(server, self._use.chunks, watch)
        if await self._guest.peek():
            await asyncio.Event().wait()
        # It may have closed only its sending half, and still be reading.
        while True:
            progress = self._progress
            await asyncio.sleep(_HALF_CLOSED_SECONDS)
            if progress == self._progress:
                raise ConnectionResetError("the guest has left")

    async def _answer(self, request: Request, url: Url, server: Stream) -> None:
        try:
            while (response := await messages.read_response(server, request.method)).status < 200:
                response.end()
                if response.status == 101:
                    if not request.opens_websocket or response.tokens(b"upgrade") != [b"websocket"]:
                        raise h11.RemoteProtocolError("a switch that was not asked for")
                    if self._mask and response.get(b"sec-websocket-extensions"):
                        raise h11.RemoteProtocolError("compression that was not asked for")
                    self.answered = self._switched = True
                    return await self._pass(self._head(response, websocket.UPGRADE))
                await self._pass(self._head(response, []) if request.modern else b"")
            return await self._pass_response(request, url, response, server)
        except h11.RemoteProtocolError:
            raise Refusal("its reply is malformed or was cut short", status=502) from None

    async def _pass_response(
        self, request: Request, url: Url, response: Response, server: Stream
    ) -> None:
        learn, mask = None, self._mask
        is_file = response.get(b"etag") and response.get(b"last-modified")
        if mask and is_file and response.status in (200, 206):
            mask = self._use.mask(self._passwords, in_a_file=True)
        if self._index and self._for_index:
            if response.status in (301, 302, 303, 307, 308):
                self._index.note_redirect(url, response.get(b"location").decode("latin-1"))
            elif response.status == 200:
                learn = self._index.reader(url, response.get(b"content-type").decode("latin-1"))
            if response.status in (200, 206) and not self._index.is_page(url):
                # A package is no echo, and a chance match with a password would break its hash.
                mask = None
        empty = request.method == "HEAD" or response.status in (204, 304)
        codings = [each for each in response.tokens(b"content-encoding") if each not in _PLAIN]
        decoder, length = None, response.length
        if codings and (mask or learn) and not empty:
            decoder, length = messages.Decoder(codings), None
            response.headers = messages.without(response.headers, [b"content-encoding"])
        chunked = length is None and not empty and request.modern
        delimited = empty or response.chunked or response.length is not None
        reusable = request.keeps_alive and response.keeps_alive and delimited and self._sent
        framing = [messages.CHUNKED] if chunked else []
        if length is not None:
            framing.append((b"Content-Length", b"%d" % length))
        if not reusable:
            framing.append((b"Connection", b"close"))
        self.answered = True
        await self._pass(self._head(response, framing))
        if length and not (empty or mask or learn):
            response.end()
            await move(server, self._guest, self._passed, length)
            self._reusable = reusable
            return
        step = _PAGE_STEP if learn else 2 * CHUNK
        async for received in response.body(0 if empty else response.length):
            for data in decoder.feed(received) if decoder else (received,):
                for start in range(0, len(data) or 1, step):
                    piece = data[start : start + step]
                    # Before the guest has the links, so that it never gets ahead of the proxy.
                    if learn:
                        learn(piece)
                    piece = mask.feed(piece) if mask else piece
                    await self._pass(messages.chunk(piece) if chunked else piece)
        if decoder and not decoder.complete:
            raise Refusal("its compressed reply was cut short", status=502)
        rest = mask.flush() if mask else b""
        if rest := messages.chunk(rest) + messages.LAST_CHUNK if chunked else rest:
            await self._pass(rest)
        self._reusable = reusable

    def _head(self, response: Response, framing: Headers) -> bytes:
        start = b"HTTP/1.1 %d %b" % (response.status, response.reason)
        # Alt-Svc would send clients to try QUIC, which goes nowhere.
        headers = self._use.restore_links(messages.without(response.headers, [b"alt-svc"]))
        head = messages.head(start, headers + framing)
        return self._mask.whole(head) if self._mask else head

    async def _pass(self, data: bytes) -> None:
        await self._guest.write(data)
        await self._passed(len(data))

    async def _passed(self, size: int) -> None:
        self._progress += 1
        await self._throttle.take(size)
