"""The proxy to a guest's port, between a real HTTP client and a guest that sends any bytes."""

import asyncio
import contextlib
import logging
import queue
import socket
import threading

import pytest
import requests
from tornado import httpserver, netutil, web

from space_kernels.errors import SpaceKernelsError
from space_kernels.server.ports import crossing, routes
from space_kernels.server.ports.grants import Grants
from tests.support.notebook import PATIENCE

OK = b"HTTP/1.1 200 OK\r\n"
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
SWITCH = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
CREDENTIALS = ("Authorization", "Proxy-Authorization", "X-Forwarded-Access-Token", "Referer")
POWERS = (
    *("Clear-Site-Data", "Service-Worker-Allowed", "Alt-Svc", "Strict-Transport-Security", "NEL"),
    *("Report-To", "WWW-Authenticate", "X-Accel-Redirect", "Link", "Refresh", "Cache-Control"),
    *("Content-Security-Policy", "Access-Control-Allow-Origin", "Referrer-Policy"),
)


class Jupyter(web.RequestHandler):
    def get(self):
        self.finish("Jupyter's own")


class Rig(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.loop, self.guests, self.grants = asyncio.new_event_loop(), queue.Queue(), Grants()
        self.logged = []
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.callback(self.loop.call_soon_threadsafe, self.loop.stop)
        self.callback(self.call, self.call(self._serve).stop)
        self.key = self.call(self.grants.renew, "k", 8050).key
        self.prefix = f"/user/a/space-kernels/pages/{self.key}"

    def call(self, function, *arguments):
        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self.loop).result()

    def _serve(self):
        app = web.Application(xsrf_cookies=True, log_function=self._log)
        app.add_handlers(".*", [(".*", Jupyter)])
        routes.install(app, "/user/a/", self.grants, self._dial, logging.getLogger())
        server = httpserver.HTTPServer(app)
        server.add_sockets(sockets := netutil.bind_sockets(0, "127.0.0.1"))
        self.address = sockets[0].getsockname()
        return server

    def _log(self, handler):
        self.logged.append(f"{handler.request.uri} {dict(handler.request.headers)}")

    async def _dial(self, kernel, port):
        if port != 8050:
            raise SpaceKernelsError("Nothing answers.", "Start <it>.")
        ours, theirs = socket.socketpair()
        theirs.settimeout(PATIENCE)
        self.guests.put(self.enter_context(theirs))
        return ours

    def exchange(self, reply, path="/", method="GET", *, own_host=False, until=b"\r\n\r\n", **more):
        """The browser's response, and the bytes that the guest got."""
        got = bytearray()

        def guest():
            with self.guests.get() as connection, contextlib.suppress(OSError):
                while until not in got:
                    got.extend(connection.recv(2**16))
                connection.sendall(reply)

        threading.Thread(target=guest, daemon=True).start()
        if own_host:
            more["headers"] = more.get("headers", {}) | {"Host": f"{self.key}.localhost:88"}
        return self.request(path if own_host else self.prefix + path, method, **more), bytes(got)

    def request(self, path, method="GET", **more):
        with requests.Session() as http:
            http.trust_env = False
            url = f"http://127.0.0.1:{self.address[1]}{path}"
            return http.request(method, url, timeout=PATIENCE, allow_redirects=False, **more)

    def open(self, headers):
        """Both ends, once the guest has the request."""
        browser = self.enter_context(socket.create_connection(self.address, PATIENCE))
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        browser.sendall(f"GET {self.prefix}/ HTTP/1.1\r\nHost: a\r\n{lines}\r\n".encode())
        guest = self.guests.get(timeout=PATIENCE)
        read_until(guest, b"\r\n\r\n")
        return browser, guest


def read_until(connection, end):
    data = b""
    while not data.endswith(end):
        more = connection.recv(1)
        assert more, data
        data += more
    return data


@pytest.fixture
def rig(caplog):
    with Rig() as rig:
        yield rig
        assert rig.key not in str(rig.logged)
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


@pytest.mark.parametrize("own_host", [False, True])
def test_no_credential_goes_in_and_no_power_over_the_origin_comes_out(rig, own_host):
    sent = dict.fromkeys(CREDENTIALS, "jupyters") | {"Cookie": "a=b", "X-XSRFToken": "a=b"}
    head = "".join(f"{name}: hostile\r\n" for name in POWERS)
    reply = OK + f"{head}Set-Cookie: c=d; Domain=localhost; Path=/\r\n\r\nhi".encode()

    response, got = rig.exchange(reply, "/api/me?a=%FF", headers=sent, own_host=own_host)

    assert got.startswith(b"GET /api/me?a=%FF HTTP/1.1\r\n") and response.text == "hi"
    assert b"jupyters" not in got and (b"a=b" in got) == own_host
    assert "hostile" not in str(response.headers)
    cookie = "c=d; Path=/; SameSite=None; Secure; Partitioned" if own_host else None
    assert response.headers.get("Set-Cookie") == cookie
    policy = response.headers["Content-Security-Policy"].split()
    assert policy[0] == "sandbox" and ("allow-same-origin" in policy) == own_host


def test_a_key_is_needed_and_its_end_cuts_what_is_open(rig):
    browser, guest = rig.open(UPGRADE)
    guest.sendall(SWITCH + b"Set-Cookie: a=b\r\n\r\nfirst")
    assert b"cookie" not in read_until(browser, b"\r\n\r\nfirst").lower()
    browser.sendall(b"back")
    assert read_until(guest, b"back") == b"back"
    streaming, _ = rig.open({})
    assert rig.request(f"/user/a/space-kernels/pages/{'0' * 32}/").status_code == 403
    assert rig.request("/lab", headers={"Host": f"{'0' * 32}.localhost"}).status_code == 403

    rig.grants._seconds = 0
    rig.call(rig.grants.renew, "k", 8050)

    assert browser.recv(1) == guest.recv(1) == streaming.recv(1) == b""
    assert "expired" in rig.request(f"{rig.prefix}/").text
    assert rig.call(rig.grants.renew, "k", 8050).key != rig.key


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        OK + b"A: " + b"a" * 2**20,
        SWITCH + b"\r\n",
        OK + b"ETag: \x01\r\n\r\n",
    ],
    ids=["nothing", "not HTTP", "endless head", "unasked upgrade", "control character"],
)
def test_a_broken_reply_is_explained(rig, reply):
    response, _ = rig.exchange(reply)

    assert response.status_code == 502 and "port 8050" in response.text


def test_a_closed_port_is_explained_as_text(rig):
    key = rig.call(rig.grants.renew, "k", 1).key
    response = rig.request(f"/user/a/space-kernels/pages/{key}/")

    assert (response.status_code, response.text) == (502, "Nothing answers. Start <it>.")
    assert response.headers["Content-Type"].startswith("text/plain")


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 9\r\n\r\nab", b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n"]
)
def test_half_of_a_body_does_not_look_whole(rig, rest):
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        rig.exchange(OK + rest)


@pytest.mark.parametrize(
    ("method", "reply", "status", "body"),
    [
        ("GET", OK + b"Content-Length: 1\r\n\r\na" + OK + b"\r\nsecond", 200, b"a"),
        (
            "GET",
            OK + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n",
            200,
            b"ab",
        ),
        ("GET", b"HTTP/1.1 103 A\r\n\r\nHTTP/1.0 404 B\r\n\r\nno", 404, b"no"),
        ("GET", b"HTTP/1.1 304 A\r\nContent-Length: 5\r\n\r\n", 304, b""),
        ("GET", b"HTTP/1.1 204 A\r\nContent-Type: text/html\r\n\r\n", 204, b""),
        ("HEAD", OK + b"Content-Length: 5\r\n\r\n", 200, b""),
    ],
    ids=range(6),
)
def test_each_framing_gives_one_response(rig, method, reply, status, body):
    response, _ = rig.exchange(reply, method=method)

    assert (response.status_code, response.content) == (status, body)


@pytest.mark.parametrize(
    ("form", "last"),
    [(bytes, b"END"), (lambda data: iter([data]), b"\r\n0\r\n\r\n")],
    ids=["sized", "chunked"],
)
def test_an_upload_arrives(rig, form, last):
    data = b"~" * 2**20 + b"END"
    # A guest that closes with bytes unread resets the connection, which cuts its reply short.
    response, got = rig.exchange(OK + b"\r\n", method="PUT", data=form(data), until=last)

    assert response.ok and got.count(b"~") == 2**20


def test_a_stream_flows_at_once_and_ends_with_the_browser(rig):
    browser, guest = rig.open({})
    guest.sendall(OK + b"Content-Type: text/event-stream\r\n\r\ndata: 1")
    read_until(browser, b"data: 1\r\n")

    browser.close()

    assert guest.recv(1) == b""


def test_a_page_under_the_prefix_is_led_back_to_it_however_long(rig):
    page = b'<!DOCTYPE html><img src="/a"><a href="//b/c">' + b"x" * 2**22
    reply = OK + b"Content-Type: text/html\r\nContent-Length: %d\r\n\r\n" % len(page) + page

    text = rig.exchange(reply)[0].text

    assert text.startswith("<!DOCTYPE html><script>")
    assert text.endswith(f'<img src="{rig.prefix}/a"><a href="//b/c">' + "x" * 2**22)
    assert rig.exchange(reply, own_host=True)[0].content.endswith(page[15:])


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a?b#c", "/p/a?b#c"),
        ("a", "a"),
        ("http://localhost:8050/a", "/p/a"),
        ("http://hub.test/a", "/p/a"),
        ("https://elsewhere.test/a", "https://elsewhere.test/a"),
        ("http://[/a", "/p/"),
    ],
)
def test_a_redirect_stays_with_the_guests_server(given, sent):
    site = crossing.Site("https", "hub.test", "/p", 8050)

    assert crossing.to_browser(site, [("Location", given)]) == [("location", sent)]
