"""Passes a browser's requests and WebSockets to the guest's port that their key leads to."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import h11
from tornado import web
from tornado.iostream import IOStream, StreamClosedError

from space_kernels.errors import SpaceKernelsError
from space_kernels.server.ports import crossing
from space_kernels.server.ports.grants import Grant, Grants

Dial = Callable[[str, int], Awaitable[socket.socket]]
_PIECE = 2**16  # also the longest head of a response
_MOST_ADAPTED = 2**21
_NO_KEY = "This address has expired. Open the port again from JupyterLab."
_BROKEN = "What listens on port {} of the kernel hung up, or does not speak HTTP. Check its output."


@web.stream_request_body
class Proxy(web.RequestHandler):
    """Not a JupyterHandler, which would read the login and put its cookies in the response."""

    def initialize(self, grants: Grants, dial: Dial, log: logging.Logger) -> None:
        self._grants, self._dial, self.log = grants, dial, log
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_PIECE)
        self._browser: IOStream = self.request.connection.stream  # type: ignore[union-attr]
        self._guest: IOStream | None = None
        self._site = crossing.Site("", "", "/", 0)
        self._release = contextlib.ExitStack()

    def check_xsrf_cookie(self) -> None:
        """No cookie gives any right here."""

    def compute_etag(self) -> None:
        """That is the guest's to do."""

    def decode_argument(self, value: bytes, name: str | None = None) -> str:
        return value.decode("latin-1")

    async def prepare(self) -> None:
        request, prefix = self.request, ""
        target = request.uri or ""
        if key := self.path_kwargs.get("key"):
            above, _, target = target.partition(key)
            prefix = above + key
        grant = self._grants.find(key or request.host_name.partition(".")[0])
        port = grant.port if grant else 0
        self._site = crossing.Site(request.protocol, request.host, prefix, port)
        # For the server's log, which must have neither the key nor text of the guest's.
        request.host, request.uri = "", f"/space-kernels/pages/(port {port})"
        for name in ("Referer", "Host"):
            request.headers.pop(name, None)
        if not grant:
            self._refuse(403, _NO_KEY)
        elif request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            self._answer_preflight()
        else:
            try:
                await self._call_guest(grant, target)
            except SpaceKernelsError as error:
                self._refuse(502, str(error))
            except (h11.LocalProtocolError, UnicodeError):
                self._refuse(400, "That request is not valid HTTP.")

    async def _call_guest(self, grant: Grant, target: str) -> None:
        headers = crossing.to_guest(self._site, self.request.headers.get_all())
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers]
        head = h11.Request(method=self.request.method or "", target=target, headers=encoded)
        grant.cuts.add(self._cut)
        self._release.callback(grant.cuts.discard, self._cut)
        self._guest = IOStream(await self._dial(grant.kernel, grant.port))
        self._release.callback(self._guest.close)
        if self._browser.closed():
            self._release.close()
        await self._send(head)

    async def data_received(self, chunk: bytes) -> None:
        await self._send(h11.Data(chunk))

    async def _send(self, event: h11.Event) -> None:
        if self._guest and not self._guest.closed():
            with contextlib.suppress(StreamClosedError):  # it may have answered early
                await self._guest.write(self._http.send(event) or b"")

    async def _next(self) -> Any:
        assert self._guest
        while (event := self._http.next_event()) is h11.NEED_DATA:
            try:
                self._http.receive_data(await self._guest.read_bytes(_PIECE, partial=True))
            except StreamClosedError as closed:
                if closed.real_error:
                    raise
                self._http.receive_data(b"")
        await asyncio.sleep(0)  # a guest that never pauses must not starve the server
        return event

    async def _answer(self, **_: str) -> None:
        try:
            await self._send(h11.EndOfMessage())
            head = await self._next()
            while isinstance(head, h11.InformationalResponse) and head.status_code != 101:
                head = await self._next()
            if not isinstance(head, h11.Response | h11.InformationalResponse):
                raise StreamClosedError
            given = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
            self._begin(head.status_code, headers := crossing.to_browser(self._site, given))
            if head.status_code == 101:  # h11 allows it only in answer to an upgrade
                await self._tunnel()
            else:
                await self._pass_body(adapt=crossing.is_adapted(headers))
        except (h11.ProtocolError, StreamClosedError, ValueError):
            if self._headers_written:
                self._cut()  # or half of a body would look whole
            else:
                self._refuse(502, _BROKEN.format(self._site.port))

    get = head = post = put = patch = delete = options = _answer

    def _begin(self, status: int, headers: crossing.Headers) -> None:
        self.clear()
        self.clear_header("Content-Type")
        self.set_status(status)
        for name, value in (*headers, *crossing.confinement(self._site)):
            self.add_header(name, value)

    async def _pass_body(self, *, adapt: bool) -> None:
        event = None
        if self.get_status() in (204, 304):
            self.clear_header("Content-Length")
        elif adapt and self.request.method != "HEAD":
            start = bytearray()
            while len(start) < _MOST_ADAPTED and isinstance(event := await self._next(), h11.Data):
                start += event.data
            self.write(crossing.adapted(self._site, bytes(start)))
        await self.flush()
        while not isinstance(event, h11.EndOfMessage):
            if isinstance(event := await self._next(), h11.Data):
                self.write(bytes(event.data))
                await self.flush()

    async def _tunnel(self) -> None:
        assert self._guest
        self.set_header("Connection", "Upgrade")
        self.set_header("Upgrade", "websocket")
        cleanup, browser = self._release.pop_all(), self._browser
        with cleanup, contextlib.closing(browser):
            self.finish()
            self.detach()
            browser.set_nodelay(True)
            await browser.write(self._http.trailing_data[0])
            await asyncio.gather(_copy(browser, self._guest), _copy(self._guest, browser))

    def _answer_preflight(self) -> None:
        asked = self.request.headers
        allowed = [
            ("access-control-allow-methods", asked["Access-Control-Request-Method"]),
            ("access-control-allow-headers", asked.get("Access-Control-Request-Headers", "")),
            ("access-control-max-age", "600"),
        ]
        self._begin(204, allowed)
        self.finish()

    def _refuse(self, status: int, text: str) -> None:
        self._begin(status, [("content-type", "text/plain; charset=utf-8")])
        self.finish(text)

    def _cut(self) -> None:
        self._browser.close()
        if self._guest:
            self._guest.close()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._release.close()

    def on_finish(self) -> None:
        self._release.close()


async def _copy(source: IOStream, target: IOStream) -> None:
    with contextlib.suppress(StreamClosedError), contextlib.closing(target):
        while True:
            await target.write(await source.read_bytes(_PIECE, partial=True))
            await asyncio.sleep(0)
