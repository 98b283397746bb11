"""What a kernel may reach. Every verdict is a pure function of the rules."""

import enum
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from ipaddress import ip_network

from space_kernels.egress.addresses import Address, Host, Kind, authority
from space_kernels.egress.rules import ALL_PORTS, EVERYWHERE, WEB_PORTS, WEBSOCKET, Rule, Site
from space_kernels.egress.url_paths import possibly_under, surely_under


@dataclass(frozen=True)
class Destination:
    """`host` is the name that the guest looked up, or else the address that it dialled."""

    host: Host
    port: int
    # What the name resolved to, once that is known.
    addresses: tuple[Address, ...] = ()
    # The SNI or Host sent to a bare address. The guest chose it, so it can only count against.
    claimed: str | None = None

    def __str__(self) -> str:
        return authority(self.host, self.port)


@dataclass(frozen=True)
class Verdict:
    allowed: bool
    reason: str
    # The rule that would turn a refusal round. There is none when a deny rule matched.
    remedy: Rule | None = None


class Handling(enum.IntEnum):
    """How closely the proxy must look at a connection, from least to most."""

    RELAY = enum.auto()
    PASS_THROUGH = enum.auto()
    DETECT = enum.auto()
    HTTP_ONLY = enum.auto()


_UNLISTED = "no rule allows it"


@dataclass(frozen=True, init=False)
class Policy:
    allow: tuple[Rule, ...]
    deny: tuple[Rule, ...]

    def __init__(self, allow: Iterable[Rule] = (), deny: Iterable[Rule] = ()) -> None:
        object.__setattr__(self, "allow", tuple(dict.fromkeys(allow)))
        object.__setattr__(self, "deny", tuple(dict.fromkeys(deny)))

    def allowing(self, rule: Rule) -> "Policy":
        return Policy((*self.allow, rule), self.deny)

    def denying(self, rule: Rule) -> "Policy":
        return Policy(self.allow, (*self.deny, rule))

    def judge_name(self, name: str) -> Verdict:
        """Whether the guest gets an answer when it looks the name up."""
        return _verdict(
            [r for r in self.deny if r.covers(name) and not (r.ports or r.limits_requests)],
            [r for r in self.allow if r.covers(name)],
            Rule(name, ALL_PORTS),  # a look-up does not say which port is wanted
        )

    def judge_connection(self, to: Destination) -> Verdict:
        """Comes before any look-up. Each address must then pass `judge_address` too."""
        denials = [rule for rule in self._denials(to) if not rule.limits_requests]
        return _verdict(denials, self._grants(to), _rule_for(to.host, to.port))

    def judge_address(
        self, to: Destination, address: Address, kind: Kind, *, fixed: bool = False
    ) -> Verdict:
        """`fixed` says that the address comes from the config's own table of names."""
        verdict = self.judge_connection(Destination(to.host, to.port, (address,), to.claimed))
        if not verdict.allowed or kind is Kind.PUBLIC:
            return verdict
        reason = f"{address} is {kind} address" if kind is Kind.OWN else f"{address} is {kind}"
        if kind is Kind.UNUSABLE:
            return Verdict(False, reason)
        if fixed and self.names(to):
            return verdict
        if any(rule.opens_port(to.port) and rule.written_for(address, kind) for rule in self.allow):
            return verdict
        return Verdict(False, reason, _rule_for(to.host if fixed else address, to.port))

    def judge_request(self, to: Destination, method: str, path: str, kind: Kind) -> Verdict:
        """`kind` is that of a bare address, which only the rules that open it can speak for."""
        spellings = {method.upper(), "GET"} if method == WEBSOCKET else {method.upper()}
        denials = [
            rule
            for rule in self._denials(to)
            if (not rule.methods or spellings.intersection(rule.methods))
            and (not rule.paths or any(possibly_under(path, each) for each in rule.paths))
        ]
        grants = [
            rule
            for rule in self._grants(to, kind)
            if (not rule.methods or method in rule.methods)
            and (not rule.paths or any(surely_under(path, each) for each in rule.paths))
        ]
        methods = (method,) if re.fullmatch("[A-Z]{1,20}", method) else ()
        return _verdict(denials, grants, _rule_for(to.host, to.port, methods))

    def handling(self, to: Destination, kind: Kind) -> Handling:
        grants = [rule for rule in self._grants(to, kind) if not rule.limits_requests]
        if not grants or any(rule.limits_requests for rule in self._denials(to)):
            return Handling.HTTP_ONLY
        if any(rule.pass_through for rule in grants):
            named = isinstance(to.host, str) or self._denies_names(to.port)
            return Handling.PASS_THROUGH if named else Handling.RELAY
        # Otherwise a guest could reach a denied name by dialling its address.
        if not isinstance(to.host, str) and not self._denies_names(to.port):
            return Handling.RELAY
        return Handling.HTTP_ONLY if to.port in WEB_PORTS else Handling.DETECT

    def pass_through_for(self, to: Destination, kind: Kind) -> Rule | None:
        """The rule that would leave TLS to the client, unless a denial needs its requests read."""
        host = to.host if isinstance(to.host, str) else ip_network(to.host)
        rule = Rule(host, ((to.port, to.port),), pass_through=True)
        return rule if self.allowing(rule).handling(to, kind) <= Handling.PASS_THROUGH else None

    def limits_requests(self, to: Destination) -> bool:
        return any(rule.limits_requests for rule in (*self._grants(to), *self._denials(to)))

    def names(self, to: Destination) -> bool:
        """True if a rule narrower than the whole internet allows the destination."""
        return any(rule.host != EVERYWHERE for rule in self._grants(to))

    def _grants(self, to: Destination, kind: Kind = Kind.PUBLIC) -> list[Rule]:
        rules = [rule for rule in self.allow if rule.opens_port(to.port)]
        if isinstance(to.host, str) or kind is Kind.PUBLIC:
            return [rule for rule in rules if rule.covers(to.host)]
        return [rule for rule in rules if rule.written_for(to.host, kind)]

    def _denials(self, to: Destination) -> list[Rule]:
        hosts = [host for host in (to.host, to.claimed, *to.addresses) if host is not None]
        return [r for r in self.deny if r.covers_port(to.port) and any(map(r.covers, hosts))]

    def _denies_names(self, port: int) -> bool:
        return any(isinstance(rule.host, str) and rule.covers_port(port) for rule in self.deny)


def may_add(rule: Rule, bounds: Sequence[Rule], site: Site) -> bool:
    """True if allowing `rule` opens nothing that allowing all of `bounds` would leave shut."""
    return any(rule.within(bound, site) for bound in bounds)


def _rule_for(host: Host, port: int, methods: tuple[str, ...] = ()) -> Rule:
    if isinstance(host, str):
        return Rule(host, () if port in WEB_PORTS else ((port, port),), methods)
    return Rule(ip_network(host), ((port, port),), methods)


def _verdict(denials: Sequence[Rule], grants: Sequence[Rule], remedy: Rule) -> Verdict:
    if denials:
        return Verdict(False, f"denied by {denials[0]}")
    if grants:
        return Verdict(True, f"allowed by {grants[0]}")
    return Verdict(False, _UNLISTED, remedy)
