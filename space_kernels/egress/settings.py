"""The [network] table, and the host's own proxy and CA settings."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, ip_address, ip_network
from pathlib import Path
from urllib.parse import unquote, urlsplit

from space_kernels.base import values
from space_kernels.base.units import GIB, MIB
from space_kernels.egress.addresses import (
    Address,
    Host,
    Kind,
    Network,
    classify,
    parse_authority,
    parse_written_name,
)
from space_kernels.errors import SpaceKernelsError


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    tls: bool
    login: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Settings:
    hosts: Mapping[str, Address] = field(default_factory=dict)
    ca_file: Path | None = None
    proxy: Proxy | None = None
    max_connections: int = 256
    # Bytes a second, both ways together.
    bandwidth: int = GIB
    unsafe_public_ranges: tuple[Network, ...] = ()
    public_stand_ins: IPv4Network | None = None


def read_network(value: object, place: str, base: Path) -> Settings:
    """`base` is the folder that relative paths start from."""
    readers: dict[str, values.Reader] = {
        "hosts": _hosts,
        "ca_file": lambda item, at: base / os.path.expanduser(values.text(item, at)),
        "proxy": read_proxy,
        "max_connections": values.whole_number(1, 65535),
        "bandwidth": values.size(MIB),
        "unsafe_public_ranges": values.list_of(_network),
        "public_stand_ins": _public_block,
    }
    return Settings(**values.fields(value, place, readers))


def read_proxy(value: object, place: str) -> Proxy:
    with contextlib.suppress(ValueError):
        text = value.strip() if isinstance(value, str) else ""
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname:
            tls = url.scheme == "https"
            login = url.username and f"{unquote(url.username)}:{unquote(url.password or '')}"
            return Proxy(url.hostname, url.port or (443 if tls else 80), tls, login or None)
    # The value is not shown, as it may hold a password.
    raise SpaceKernelsError(
        f"{place} is not the URL of an HTTP proxy.", 'Write it as "http://proxy.example.org:3128".'
    )


def proxy_for(
    host: Host, port: int, *, plain_http: bool, chosen: Proxy | None, environ: Mapping[str, str]
) -> Proxy | None:
    """The proxy that the host's own programs would use. `chosen` overrides the environment's."""
    exceptions = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
    if any(_excepted(entry, host, port) for entry in exceptions.replace(",", " ").split()):
        return None
    if chosen:
        return chosen
    for name in ("http_proxy" if plain_http else "https_proxy", "all_proxy"):
        for spelling in (name, name.upper()):
            if environ.get(spelling):
                return read_proxy(environ[spelling], spelling)
    return None


def ca_files(settings: Settings, environ: Mapping[str, str]) -> tuple[Path, ...]:
    """What to trust besides OpenSSL's defaults, which follow SSL_CERT_FILE and SSL_CERT_DIR."""
    named = (settings.ca_file, environ.get("REQUESTS_CA_BUNDLE"), environ.get("CURL_CA_BUNDLE"))
    return tuple(Path(each) for each in named if each)


def _excepted(entry: str, host: Host, port: int) -> bool:
    if entry == "*":
        return True
    with contextlib.suppress(ValueError):
        network = ip_network(entry, strict=False)
        return not isinstance(host, str) and host in network
    parsed = parse_authority(entry.lstrip("*."))
    if parsed is None or parsed[1] not in (None, port):
        return False
    return host == parsed[0] or str(host).endswith(f".{parsed[0]}")


def _hosts(value: object, place: str) -> dict[str, Address]:
    hosts = {}
    for written, item in values.table(value, place).items():
        name = parse_written_name(written)
        if name is None:
            raise values.wrong(written, f"A name in {place}", 'a name such as "db.local"')
        try:
            hosts[name] = ip_address(str(item).strip())
        except ValueError:
            expected = 'an address, with both it and the name in quotes: "db.local" = "127.0.0.1"'
            raise values.wrong(item, f"{place}.{written}", expected) from None
    return hosts


def _public_block(value: object, place: str) -> IPv4Network:
    with contextlib.suppress(ValueError):
        block = IPv4Network(str(value).strip())
        if block.prefixlen == 16 and all(classify(a[0]) is Kind.PUBLIC for a in block.subnets(8)):
            return block
    raise values.wrong(value, place, 'a /16 of public IPv4 addresses, such as "30.0.0.0/16"')


def _network(value: object, place: str) -> Network:
    try:
        return ip_network(str(value).strip())
    except ValueError:
        raise values.wrong(value, place, 'a network, such as "192.0.2.0/24"') from None
