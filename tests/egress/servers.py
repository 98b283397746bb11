"""The servers of the test world. Each one records what reaches it."""

import base64
import contextlib
import gzip
import hashlib
import html
import io
import json
import select
import socket
import socketserver
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import parse_qs, parse_qsl, urlencode, urlsplit

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

INDEX_LOGIN = "reader:index-pa55word"
WHEEL = "demo-1.0-py3-none-any.whl"


class Site:
    """The servers at one address. Make it on a thread of the namespace that holds the address."""

    def __init__(self, address, handlers, authority):
        self.address, self.authority = address, authority
        self.connections, self.requests = [], []
        self._servers = [self._start(port, handler) for port, handler in handlers.items()]

    def clear(self):
        self.connections.clear()
        self.requests.clear()

    def close(self):
        for server in self._servers:
            server.stopped = True
            with contextlib.suppress(OSError):
                server.socket.shutdown(socket.SHUT_RDWR)
            server.server_close()

    def _start(self, port, handler):
        server = (_Udp if handler is Resolver else _Tcp)((self.address, port), handler)
        server.site, server.stopped = self, False

        def serve():
            with contextlib.suppress(OSError, ValueError):
                while not server.stopped:
                    server.handle_request()

        threading.Thread(target=serve, daemon=True).start()
        return server


class _Udp(socketserver.UDPServer):
    def handle_error(self, request, client_address):
        if not self.stopped:
            super().handle_error(request, client_address)


class _Tcp(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def finish_request(self, request, client_address):
        port = self.server_address[1]
        self.site.connections.append(port)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            if port % 1000 == 443:
                request = self._secure(request)
            with request:
                super().finish_request(request, client_address)

    def _secure(self, request):
        def choose(connection, name, _):
            if name:
                connection.context = self.site.authority.context(name)

        context = self.site.authority.context(ip_address(self.site.address))
        context.sni_callback = choose
        return context.wrap_socket(request, server_side=True)


class Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        packet, sock = self.request
        query = dns.message.from_wire(packet)
        question, reply = query.question[0], dns.message.make_response(query)
        name = question.name.to_text(omit_final_dot=True)
        self.server.site.requests.append((name, dns.rdatatype.to_text(question.rdtype)))
        address = self.server.site.records.get(name)
        if address is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", str(address)))
        sock.sendto(reply.to_wire(), self.client_address)


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.server.site.requests.append(data)
            self.request.sendall(data)


class Greeter(Echo):
    def handle(self):
        self.request.sendall(b"hello\n")
        super().handle()


class _Http(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def _serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding"):
            size = int(self.rfile.readline(), 16)
            self.body += self.rfile.read(size + 2)[:-2]
            if not size:
                break
        self.server.site.requests.append(
            SimpleNamespace(
                method=self.command, path=self.path, headers=self.headers, body=self.body
            )
        )
        self.answer(urlsplit(self.path).path)

    def reply(self, body=b"", status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class Origin(_Http):
    """/echo and its kin repeat the request's headers. Any other path answers `ok`."""

    def answer(self, path):
        echo = json.dumps(dict(self.headers)).encode()
        if path == "/echo":
            self.reply(echo, headers={"X-Echo": self.headers.get("Authorization")})
        elif path in ("/echo/gzip", "/echo/deflate", "/echo/br"):
            coding = path.rpartition("/")[2]
            body = {"gzip": gzip.compress, "deflate": zlib.compress, "br": bytes}[coding](echo)
            self.reply(body, headers={"Content-Encoding": coding})
        elif path == "/echo/bytewise":
            self.reply(headers={"Content-Length": None, "Transfer-Encoding": "chunked"})
            self.wfile.write(b"".join(b"1\r\n%c\r\n" % byte for byte in echo) + b"0\r\n\r\n")
        elif path == "/parsed":
            self.reply(json.dumps(self._parsed()).encode())
        elif path == "/moved":
            query = urlsplit(self.path).query
            host = parse_qs(query)["to"][0]
            self.reply(self.path.encode(), 307, {"Location": f"https://{host}/parsed?{query}"})
        elif path == "/body":
            self.reply(self.body)
        elif path == "/until-close":
            self.reply(b"ok", headers={"Content-Length": None, "Connection": "close"})
        elif path == "/short":
            self.reply(b"ok", headers={"Content-Length": 100, "Connection": "close"})
        elif path == "/endless":
            self.reply(b"ok", headers={"Content-Length": 100})
        elif path == "/ambiguous":
            self.reply(b"0\r\n\r\n", headers={"Transfer-Encoding": "chunked"})
        elif path.startswith("/channel/"):
            package = {"name": "demo", "version": "1.0", "build": "0", "build_number": 0}
            listed = json.dumps({"packages": {"demo-1.0-0.tar.bz2": package}}).encode()
            self.reply(listed, 200 if path.endswith("/repodata.json") else 404)
        elif path == "/socket":
            self._websocket()
        elif path == "/repo.git/info/refs":
            if "Authorization" in self.headers:
                self.reply(b"1" * 40 + b"\trefs/heads/main\n")
            else:
                self.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        else:
            self.reply(b"ok", 404 if path.startswith("/repo.git") else 200)

    def _parsed(self):
        """As it came, and as a web framework would read it and write it again."""
        query, body = urlsplit(self.path).query, self.body.decode()
        is_json = "json" in self.headers.get("Content-Type", "")
        read = dict(parse_qsl(query)) | (json.loads(body) if is_json else dict(parse_qsl(body)))
        self.server.site.requests[-1].values = read
        login = urlencode({"next": self.path})
        return [self.path, body, read, urlencode(read), login, html.escape(" ".join(read.values()))]

    def _websocket(self):
        """Repeats one short message, and then the Authorization header in two frames."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Content-Length": None}
        self.reply(status=101, headers={**upgrade, "Sec-WebSocket-Accept": accept})
        size, mask = self.rfile.read(2)[1] & 0x7F, self.rfile.read(4)
        text = bytes(byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(size)))
        login = self.headers.get("Authorization", "").encode()
        for first, payload in ((0x81, text), (0x01, login[:12]), (0x80, login[12:]), (0x88, b"")):
            self.wfile.write(bytes([first, len(payload)]) + payload)
        self.rfile.read(6)
        self.close_connection = True


def wheel():
    files = {
        "demo.py": "ANSWER = 42\n",
        "demo-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
        "demo-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "demo-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


class Index(_Http):
    """Lists `demo` at files.test, which redirects to storage.test. /private/ needs a login.

    Like some real indexes, it builds its links from whatever the request suggests.
    """

    def answer(self, path):
        suggested = parse_qs(urlsplit(self.path).query).get("host", ["files.test"])[0]
        link = f"https://{self.headers.get('X-Outside-Host', suggested)}/files/{WHEEL}"
        login = "Basic " + base64.b64encode(INDEX_LOGIN.encode()).decode()
        if path.startswith("/private/") and self.headers.get("Authorization") != login:
            self.reply(status=401)
        elif path.endswith("/demo/") and "json" in self.headers.get("Accept", ""):
            file = {"filename": WHEEL, "url": link, "hashes": {}}
            page = json.dumps({"meta": {"api-version": "1.0"}, "name": "demo", "files": [file]})
            kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
            self.reply(gzip.compress(page.encode()), headers={**kind, "Content-Encoding": "gzip"})
        elif path.endswith("/demo/"):
            page = f'<a href="{link}">{WHEEL}</a><!-- {self.headers.get("Authorization")} -->'
            self.reply(page.encode(), headers={"Content-Type": "text/html"})
        elif path == f"/files/{WHEEL}":
            self.reply(status=302, headers={"Location": f"https://storage.test/{WHEEL}?signed=1"})
        elif path == f"/{WHEEL}":
            self.reply(wheel())
        else:
            self.reply(status=404)


class UpstreamProxy(_Http):
    """Tunnels CONNECT by its own table of names, and answers plain requests itself."""

    def answer(self, path):
        if self.command != "CONNECT":
            return self.reply(b"from the proxy")
        host, _, port = self.path.rpartition(":")
        address = str(self.server.site.records.get(host, host))
        with socket.create_connection((address, int(port))) as server:
            self.reply(headers={"Content-Length": None})
            self.close_connection = True
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        return None
