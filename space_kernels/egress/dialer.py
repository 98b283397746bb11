"""The host's side of a connection: one look-up, then the judged addresses or the host's proxy."""

import asyncio
import base64
import errno
import functools
import os
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import h11

from space_kernels.egress import messages
from space_kernels.egress.access import Kinds
from space_kernels.egress.addresses import Address, Host, Kind, authority, classify, plain
from space_kernels.egress.decisions import Refusal, inert
from space_kernels.egress.package_index import PackageIndex
from space_kernels.egress.policy import Destination
from space_kernels.egress.rules import Site
from space_kernels.egress.settings import Proxy, Settings, ca_files, proxy_for
from space_kernels.egress.streams import Stream, Tcp, Tls
from space_kernels.errors import SpaceKernelsError

_CONNECT_SECONDS, _HANDSHAKE_SECONDS = 10, 30
_MOST_ADDRESSES = 8
_UNKNOWN_ISSUER = (2, 18, 19, 20, 21)  # of OpenSSL's X509_V_ERR codes
_RTM_GETROUTE, _NLM_F_REQUEST, _NLMSG_ERROR, _RTA_DST, _RTN_UNICAST = 26, 1, 2, 1, 1


@dataclass
class Upstream:
    tcp: Tcp
    stream: Stream
    # Set if requests go to this proxy as whole URLs, and not through a tunnel.
    forwarder: Proxy | None = None


def is_own(address: Address) -> bool:
    """Asks the routing table, which also knows addresses that came after the daemon started."""
    address = plain(address)
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    route = struct.pack("BB10x", family, address.max_prefixlen)
    route += struct.pack("HH", 4 + len(address.packed), _RTA_DST) + address.packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(route), _RTM_GETROUTE, _NLM_F_REQUEST) + route)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    # An error means that there is no route to it, as on a host that must use a proxy.
    return bool(struct.unpack_from("H", reply, 4)[0] != _NLMSG_ERROR and reply[23] != _RTN_UNICAST)


def site_of(settings: Settings) -> Site:
    """A proxy is sent any name that a rule spells out, even one that this host cannot resolve."""
    variables = ("http_proxy", "https_proxy", "all_proxy")
    proxied = settings.proxy or any(os.getenv(v) or os.getenv(v.upper()) for v in variables)
    return Site(None if proxied else settings.hosts, is_own)


def proxy_headers(proxy: Proxy) -> messages.Headers:
    if proxy.login is None:
        return []
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(proxy.login.encode()))]


@functools.lru_cache(maxsize=16)
def _client_context(files: tuple[Path, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for path in files:
        try:
            context.load_verify_locations(*((None, path) if path.is_dir() else (path,)))
        except OSError as error:
            raise Refusal(f"the CA file {path} cannot be read: {error}", status=502) from error
    return context


class Dialer:
    def __init__(self, settings: Settings, index: PackageIndex | None) -> None:
        self._settings, self.index = settings, index
        # Its own threads, so that one kernel's slow look-ups hold up nobody else.
        self._threads = ThreadPoolExecutor(4, "egress")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def locate(self, to: Destination) -> dict[Address, Kind]:
        """Empty if the name does not resolve."""
        public = self._settings.unsafe_public_ranges
        found = await self._resolve(self._real_host(to), to.port)
        return {address: classify(address, own=is_own(address), public=public) for address in found}

    async def dial(
        self, to: Destination, kinds: Kinds, *, plain_http: bool, named: bool
    ) -> Upstream:
        """Only a `named` host goes to a proxy by name, since the proxy resolves it again."""
        proxy = self._proxy(to, kinds, plain_http)
        if not kinds and not (proxy and named):
            raise Refusal("its name was not found in DNS", status=502)
        if proxy is None:
            tcp = await _connect(list(kinds), to.port, "the host")
            return Upstream(tcp, tcp)
        addresses = await self._resolve(proxy.host, proxy.port)
        tcp = await _connect(addresses, proxy.port, "this host's proxy")
        try:
            stream = await self.secure(tcp, to, proxy.host) if proxy.tls else tcp
            if plain_http and named:
                return Upstream(tcp, stream, proxy)
            await _tunnel(stream, proxy, to.host if named else next(iter(kinds)), to.port)
        except BaseException:
            tcp.close()
            raise
        return Upstream(tcp, stream)

    async def secure(self, stream: Stream, to: Destination, name: str | None = None) -> Tls:
        files = ca_files(self._settings, os.environ)
        if self.index and self.index.ca_file and self.index.serves(to):
            files += (self.index.ca_file,)
        loop = asyncio.get_running_loop()
        context = await loop.run_in_executor(self._threads, _client_context, files)
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                server = name or to.claimed or str(self._real_host(to))
                return await Tls(stream, context, server).handshake()
        except ssl.SSLCertVerificationError as error:
            reason = f"its certificate is not trusted: {inert(error.verify_message).rstrip('.')}"
            if error.verify_code in _UNKNOWN_ISSUER:
                reason += ", so network.ca_file in config.toml would have to hold its authority"
            raise Refusal(reason, status=502) from error
        except OSError as error:
            raise Refusal("the TLS handshake with it failed", status=502) from error

    def _real_host(self, to: Destination) -> Host:
        return self.index.real_host(to) if self.index else to.host

    def _proxy(self, to: Destination, kinds: Kinds, plain_http: bool) -> Proxy | None:
        # To a proxy, these would mean its own machine or link.
        if to.host in self._settings.hosts or set(kinds.values()) - {Kind.PUBLIC, Kind.PRIVATE}:
            return None
        for_index = self.index.proxy if self.index and self.index.serves(to) else None
        chosen = for_index or self._settings.proxy
        try:
            return proxy_for(
                to.host, to.port, plain_http=plain_http, chosen=chosen, environ=os.environ
            )
        except SpaceKernelsError as error:
            raise Refusal(str(error), status=502) from error

    async def _resolve(self, host: Host, port: int) -> list[Address]:
        if not isinstance(host, str):
            return [host]
        if host in self._settings.hosts:
            return [self._settings.hosts[host]]
        look_up = functools.partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._threads, look_up)
        except socket.gaierror:
            return []
        return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))[:_MOST_ADDRESSES]


async def _connect(addresses: list[Address], port: int, whom: str) -> Tcp:
    code = errno.EHOSTUNREACH
    for address in addresses:
        try:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            return await connect(socket.socket(family), str(address), port)
        except OSError as error:
            code = error.errno or errno.ETIMEDOUT
    raise Refusal(f"{whom} is down or out of reach: {os.strerror(code)}", status=502)


async def connect(sock: socket.socket, address: str, port: int) -> Tcp:
    try:
        tcp = Tcp(sock)
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    return tcp


async def _tunnel(stream: Stream, proxy: Proxy, host: Host, port: int) -> None:
    target = authority(host, port).encode()
    headers = [(b"Host", target), *proxy_headers(proxy)]
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await stream.write(messages.head(b"CONNECT %b HTTP/1.1" % target, headers))
            reply = await messages.read_response(stream, "CONNECT")
    except (OSError, h11.RemoteProtocolError) as error:
        raise Refusal("the host's proxy gave no proper answer", status=502) from error
    if not 200 <= reply.status < 300:
        raise Refusal(f"the host's proxy answered {reply.status}", status=502)
    reply.end()
