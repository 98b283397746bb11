"""One entry of an allow or deny list: how it is written, and what it names."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from ipaddress import IPv6Network, ip_network
from urllib.parse import quote

from space_kernels.base import values as config_values
from space_kernels.egress.addresses import (
    Address,
    Host,
    Kind,
    Network,
    classify,
    parse_written_name,
    plain,
    range_of,
)
from space_kernels.egress.url_paths import is_ambiguous, surely_under
from space_kernels.errors import SpaceKernelsError

EVERYWHERE = "*"
# In place of a host. No name has a space, so it covers none.
PACKAGE_INDEX = "package index"
WEB_PORTS = (80, 443)
ALL_PORTS = ((1, 65535),)
# A WebSocket opens with GET but carries data both ways, so rules know it by a name of its own.
WEBSOCKET = "WEBSOCKET"

_FORMS = (
    'Write a name, wildcard or network, with ports if needed: "api.example.org", '
    '"*.example.net:8443", "192.0.2.0/24:5432", "*" for the public internet, or "package index".'
)
_SCHEME_PORTS = {"http": "80", "ws": "80", "https": "443", "wss": "443"}
_TARGET = re.compile(
    r"(?P<host>\[[^\]]*\](?:/[0-9]+)?|[0-9.]+/[0-9]+(?=:|$)|[^:/]*)"
    r"(?::(?P<ports>[^/]*))?(?P<path>/.*)?"
)


@dataclass(frozen=True)
class Site:
    """What makes a narrow rule open more on this host. By default, anything may."""

    # The config's own table of names, or None if it is not known.
    fixed: Collection[str] | None = None
    is_own: Callable[[Address], bool] = lambda address: True


@dataclass(frozen=True)
class Rule:
    """`host` is a name, `*.suffix`, `*` or a network. An empty tuple means that none was given."""

    host: str | Network
    ports: tuple[tuple[int, int], ...] = ()
    methods: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    pass_through: bool = False

    def __str__(self) -> str:
        target = str(self.host)
        if not isinstance(self.host, str):
            if self.host.num_addresses == 1:
                target = str(self.host.network_address)
            if isinstance(self.host, IPv6Network):
                target = f"[{target}]"
        if self.ports == ALL_PORTS:
            target += ":*"
        elif self.ports:
            target += ":" + ",".join(str(a) if a == b else f"{a}-{b}" for a, b in self.ports)
        words = [
            target,
            self.methods and "methods=" + ",".join(self.methods),
            self.paths and "paths=" + ",".join(self.paths),
            self.pass_through and "pass-through",
        ]
        return " ".join(word for word in words if isinstance(word, str))

    @property
    def limits_requests(self) -> bool:
        return bool(self.methods or self.paths)

    @property
    def port_count(self) -> int:
        return sum(last - first + 1 for first, last in self._opened_ports)

    def covers(self, host: Host) -> bool:
        if not isinstance(self.host, str):
            return not isinstance(host, str) and plain(host) in self.host
        if not isinstance(host, str):
            return self.host == EVERYWHERE
        if self.host == PACKAGE_INDEX:
            return False
        return host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host

    def covers_port(self, port: int) -> bool:
        """A rule without ports covers them all here. Allowing is narrower: see `opens_port`."""
        return not self.ports or any(first <= port <= last for first, last in self.ports)

    def opens_port(self, port: int) -> bool:
        return any(first <= port <= last for first, last in self._opened_ports)

    def written_for(self, address: Address, kind: Kind) -> bool:
        """True if the rule was written for this address, and does not merely happen to span it."""
        if isinstance(self.host, str) or not self.covers(address):
            return False
        if kind in (Kind.OWN, Kind.METADATA):
            return self.host.num_addresses == 1
        return self.host.prefixlen >= range_of(address)[0].prefixlen

    def within(self, other: "Rule", site: Site) -> bool:
        """True if `other`, as an allow rule, allows all that this one would."""
        if PACKAGE_INDEX in (self.host, other.host):  # it may be private, so `*` does not open it
            return self == other
        paths_within = all(any(surely_under(a, b) for b in other.paths) for a in self.paths)
        return (
            self._hosts_within(other, site)
            and self._ports_within(other)
            and (not other.methods or set() < set(self.methods) <= set(other.methods))
            and (not other.paths or (bool(self.paths) and paths_within))
            and (other.pass_through or not self.pass_through)
        )

    @property
    def _opened_ports(self) -> tuple[tuple[int, int], ...]:
        if self.ports or self.host == EVERYWHERE:
            return self.ports or ALL_PORTS
        return tuple((port, port) for port in WEB_PORTS)

    def _ports_within(self, other: "Rule") -> bool:
        # A gap can begin only where one of our ranges begins or one of the other's has ended.
        starts = [first for first, _ in self._opened_ports]
        starts += [last + 1 for _, last in other._opened_ports]
        return all(other.opens_port(port) for port in starts if self.opens_port(port))

    def _hosts_within(self, other: "Rule", site: Site) -> bool:
        if self.host == other.host:
            return True
        if isinstance(self.host, str):
            if other.host == EVERYWHERE:  # which does not open a fixed name's private address
                return site.fixed is not None and not any(map(self.covers, site.fixed))
            return other.covers(self.host)
        ends = (self.host.network_address, self.host.broadcast_address)
        single = self.host.num_addresses == 1
        kinds = {end: classify(end, own=single and site.is_own(end)) for end in set(ends)}
        return all(
            other.written_for(end, kind)
            if kind is not Kind.PUBLIC and self.written_for(end, kind)
            else other.covers(end)
            for end, kind in kinds.items()
        )


class _Malformed(Exception):
    """Holds the fix."""


def read_rule(value: object, place: str) -> Rule:
    try:
        if isinstance(value, str) and value.lower().split() == PACKAGE_INDEX.split():
            return Rule(PACKAGE_INDEX)
        if isinstance(value, str):
            return _from_table(_as_table(value), place)
        if isinstance(value, dict):
            return _from_table(value, place)
        raise _Malformed(_FORMS)
    except _Malformed as error:
        # A pasted URL may hold a password.
        shown = re.sub(r"[^\s'\"]*@", "...@", repr(value))
        raise SpaceKernelsError(f"{place} cannot be {shown}.", str(error)) from None


def _as_table(text: str) -> dict[str, object]:
    host, *words = text.split() or [""]
    table: dict[str, object] = {"host": host}
    for word in words:
        key, _, values = word.partition("=")
        if word.lower() in ("pass-through", "pass_through"):
            table["pass_through"] = True
        elif key in ("methods", "paths") and key not in table:
            table[key] = values.split(",")
        else:
            raise _Malformed(
                "Give one host in each rule. After it may come methods=GET,HEAD and paths=/a,/b, "
                "or pass-through."
            )
    return table


def _from_table(table: dict[str, object], place: str) -> Rule:
    keys = ("host", "ports", "methods", "paths", "pass_through")
    given = config_values.fields(
        {key.replace("-", "_"): value for key, value in table.items()},
        place,
        dict.fromkeys(keys, lambda value, _: value),
    )
    if not isinstance(given.get("host"), str):
        raise _Malformed('Give the table a host, as in { host = "api.example.org" }.')
    host, ports, paths = _split(given["host"].strip())
    for key, inline in (("ports", ports), ("paths", paths)):
        if inline and key in given:
            raise _Malformed(f"Give the {key} either with the host or as `{key}`, not both.")
        if given.get(key) == []:
            raise _Malformed(f"List some {key}, or leave the key out.")
    if given.get("methods") == []:
        raise _Malformed("List some methods, or leave the key out.")
    pass_through = given.get("pass_through", False)
    if not isinstance(pass_through, bool):
        raise _Malformed("Set pass_through to true or false.")
    rule = Rule(
        _host(host),
        tuple(sorted({_port_range(port) for port in _listed(given.get("ports", ports))})),
        tuple(sorted({_method(method) for method in _listed(given.get("methods", []))})),
        tuple(sorted({_path(path) for path in _listed(given.get("paths", paths))})),
        pass_through,
    )
    if rule.pass_through and rule.limits_requests:
        raise _Malformed("Pass-through traffic is not read, so drop it or the methods and paths.")
    return rule


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _split(text: str) -> tuple[str, list[str], list[str]]:
    """The host, ports and paths of a target or a URL."""
    scheme, is_url, rest = text.partition("://")
    rest = rest if is_url else text
    if re.match(r"[^/]*@|[^/\[]*:[^/]*[^0-9/*].*@", rest):
        raise _Malformed("Leave out the user and password, and declare a secret for them.")
    if rest.partition("/")[0].count(":") > 1 and not rest.startswith("["):
        rest = f"[{rest}]"
    match = _TARGET.fullmatch(rest)
    if not match:
        raise _Malformed(_FORMS)
    host, ports, path = match.group("host", "ports", "path")
    if is_url and "/" in host and not host.startswith("["):
        host, _, number = host.partition("/")
        path = f"/{number}{path or ''}"
    if is_url and ports is None and (ports := _SCHEME_PORTS.get(scheme.lower())) is None:
        raise _Malformed('Give the host and its port, as in "db.example.org:5432".')
    if path and is_url and scheme.lower() not in _SCHEME_PORTS:
        raise _Malformed("Only HTTP has paths that a rule can limit. Give just the host and port.")
    return host, [] if ports is None else ports.split(","), [path] if path and path != "/" else []


def _host(text: str) -> str | Network:
    if text == EVERYWHERE:
        return text
    wildcard = "*." if text.startswith("*.") else ""
    if name := parse_written_name(text.removeprefix(wildcard)):
        return wildcard + name
    if "*" in text or text.startswith("."):
        raise _Malformed('A wildcard is a whole first label, as in "*.example.net".')
    bare = text.replace("[", "").replace("]", "") if text.startswith("[") else text
    try:
        network = ip_network(bare, strict=False)
    except ValueError:
        if ":" in text:
            raise _Malformed('Write IPv6 in brackets, as in "[2001:db8::/32]:443".') from None
        if re.fullmatch(r"[0-9][0-9a-fA-FxX./]*", text):
            raise _Malformed("Write an address as four decimal numbers: 192.0.2.1.") from None
        raise _Malformed(_FORMS) from None
    if "%" in bare:
        raise _Malformed("Leave out the zone, which is the part from % on.")
    if ip_network(bare.partition("/")[0]).network_address != network.network_address:
        raise _Malformed(f"Write {network} for the network, or the address without a prefix.")
    first = plain(network.network_address)
    if first.version != network.version and network.prefixlen >= 96:
        return ip_network((first, network.prefixlen - 96))
    return network


def _port_range(value: object) -> tuple[int, int]:
    if value == "*":
        return ALL_PORTS[0]
    if match := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", str(value)):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= 65535:
            return first, last
    raise _Malformed("Ports run from 1 to 65535. Write 443, 80,443, 8000-8100, or * for all.")


def _method(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z][A-Za-z-]*", value):
        raise _Malformed('List HTTP methods one by one, as in methods = ["GET", "HEAD"].')
    return value.upper()


def _path(value: object) -> str:
    if not isinstance(value, str) or not value.startswith("/") or not value.isprintable():
        raise _Malformed('Start each path with a slash, as in paths = ["/v1"].')
    path = value[:-1] if value.endswith("/*") else value
    if re.search(r"[*?#]", path) or is_ambiguous(path):
        raise _Malformed(
            "A path covers itself and all that is below it. Write it plainly, with no query, "
            "wildcard, semicolon, double slash or dot segment."
        )
    return quote(path, safe="/%:@+=")
