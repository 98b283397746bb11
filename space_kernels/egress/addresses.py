"""Host names in one spelling, and what kind of place an address is."""

import enum
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Host = str | Address


class Kind(enum.StrEnum):
    PUBLIC = "public"
    PRIVATE = "private"
    LOOPBACK = "loopback"
    LINK_LOCAL = "link-local"
    METADATA = "cloud metadata"
    OWN = "this host's own"
    UNUSABLE = "reserved"


# The first match counts. `is_global` would accept multicast, and IPv6 forms of loopback.
_RANGES = [
    (ip_network(network), kind)
    for kind, networks in {
        Kind.METADATA: "169.254.169.254 169.254.170.2 169.254.170.23 100.100.100.200 "
        "168.63.129.16 192.0.0.192 fd00:ec2::/32 fd20:ce::254",
        Kind.LOOPBACK: "127.0.0.0/8 ::1",
        Kind.LINK_LOCAL: "169.254.0.0/16 fe80::/10",
        Kind.PRIVATE: "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 192.0.0.0/24 "
        "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 198.18.0.0/15 192.88.99.0/24 240.0.0.0/4 "
        "fc00::/7 fec0::/10 2001:db8::/32 3fff::/20 64:ff9b:1::/48",
        Kind.UNUSABLE: "0.0.0.0/8 224.0.0.0/4 2001::/23 2002::/16",
        Kind.PUBLIC: "0.0.0.0/0 2000::/3",
        # Everything else in IPv6, the IPv4-compatible forms included.
    }.items()
    for network in networks.split()
]
_NAT64 = IPv6Network("64:ff9b::/96")
_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_NAME = re.compile(rf"(?:{_LABEL}\.)*{_LABEL}")
# The C library reads 2130706433, 127.1 and 0x7f.1 as addresses.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


def plain(address: Address) -> Address:
    """The IPv4 address that a packet to this one would reach, or else the address itself."""
    if isinstance(address, IPv6Address):
        if address in _NAT64 or address.ipv4_mapped:
            return IPv4Address(int(address) & 0xFFFFFFFF)
        return IPv6Address(int(address))  # without its zone
    return address


def range_of(address: Address) -> tuple[Network, Kind]:
    address = plain(address)
    found = (entry for entry in _RANGES if address in entry[0])
    return next(found, (ip_network(address), Kind.UNUSABLE))


def classify(address: Address, *, own: bool = False, public: Iterable[Network] = ()) -> Kind:
    """`own` says that this host holds the address; `public` lists private ranges to open."""
    kind = range_of(address)[1]
    if own and kind in (Kind.PUBLIC, Kind.PRIVATE, Kind.LINK_LOCAL):
        return Kind.OWN
    if kind is Kind.PRIVATE and any(plain(address) in network for network in public):
        return Kind.PUBLIC
    return kind


def parse_name(text: str) -> str | None:
    """An ASCII host name in lower case, without its trailing dot."""
    name = text.lower().removesuffix(".")
    if not text.isascii() or len(name) > 253 or not _NAME.fullmatch(name):
        return None
    return None if _NUMBER.fullmatch(name.rpartition(".")[2]) else name


def parse_written_name(text: str) -> str | None:
    """As `parse_name`, for a name that a person wrote, which may be international."""
    if text.isascii():
        return parse_name(text)
    import idna  # Its tables are slow to load, and few configs need them.

    try:
        return parse_name(idna.encode(text, uts46=True).decode())
    except UnicodeError:
        return None


def parse_host(text: str) -> Host | None:
    if name := parse_name(text):
        return name
    try:
        return None if "%" in text else ip_address(text)
    except ValueError:
        return None


def parse_authority(text: str) -> tuple[Host, int | None] | None:
    """The host and port of a Host header."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([^:]+))(?::([0-9]{1,5}))?", text)
    if not match or (host := parse_host(match[1] or match[2])) is None:
        return None
    return host, int(match[3]) if match[3] else None


def authority(host: Host, port: int) -> str:
    return f"[{host}]:{port}" if isinstance(host, IPv6Address) else f"{host}:{port}"
