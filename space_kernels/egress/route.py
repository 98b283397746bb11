"""Where one connection leads, and whether the policy still lets it."""

import time
from dataclasses import dataclass, replace

from space_kernels.egress.access import Access, Kinds
from space_kernels.egress.addresses import Kind
from space_kernels.egress.authority import Authority
from space_kernels.egress.credentials import Credentials
from space_kernels.egress.decisions import Decisions, Refusal, require
from space_kernels.egress.dialer import Dialer, Upstream
from space_kernels.egress.package_index import Url
from space_kernels.egress.policy import Destination, Handling, Verdict
from space_kernels.egress.streams import Throttle


@dataclass
class Context:
    """What the connections of one kernel share."""

    access: Access
    authority: Authority
    credentials: Credentials
    decisions: Decisions
    dialer: Dialer
    throttle: Throttle


class Route:
    def __init__(self, context: Context, to: Destination, *, seems_public: bool = False) -> None:
        """`seems_public` says that the guest was given a public address for the name."""
        self.context, self.to, self._seems_public = context, to, seems_public
        self.began = time.time()
        self.upstream: Upstream | None = None
        self._kinds: Kinds = {}
        self._secured = False
        # What is under way: one request, or bytes that pass under some handling.
        self.request: tuple[str, Url, bool] | None = None
        self.relaying: Handling | None = None

    def __str__(self) -> str:
        if self.request:
            method, url, _ = self.request
            # A query may hold a token.
            return f"{method} {str(url).partition('?')[0]}"
        return f"{self.to} as {self.to.claimed}" if self.to.claimed else str(self.to)

    @property
    def handling(self) -> Handling:
        return self.context.access.handling(self.to, self._kinds)

    async def locate(self) -> None:
        """Resolves the name, once and only if it is allowed, and keeps the addresses that are."""
        self.check()
        found = await self.context.dialer.locate(self.to)
        if self._seems_public and set(found.values()) - {Kind.PUBLIC}:
            raise Refusal("it was public when it was looked up, and now is not")
        access = self.context.access
        verdicts = {at: access.judge_address(self.to, at, kind) for at, kind in found.items()}
        self._kinds = {at: kind for at, kind in found.items() if verdicts[at].allowed}
        if found and not self._kinds:
            require(next(iter(verdicts.values())))
        self.to = replace(self.to, addresses=tuple(self._kinds))
        if access.index:
            access.index.found_at(self.to, self._kinds)

    def claim(self, name: str | None) -> None:
        self.to = replace(self.to, claimed=name)
        self.check()

    def check(self) -> Verdict:
        """Judges what is under way by the present policy, and raises if it is not allowed."""
        access = self.context.access
        verdict = require(access.judge_connection(self.to))
        for address, kind in self._kinds.items():
            verdict = require(access.judge_address(self.to, address, kind))
        if self.relaying and self.handling > self.relaying:
            raise Refusal("the rules now need its requests to be read")
        if self.request:
            method, url, has_body = self.request
            return require(
                access.judge_request(self.to, self._kinds, method, url, has_body=has_body)
            )
        return verdict

    async def dial(self, *, tls: bool = False, plain_http: bool = False) -> Upstream:
        """Connects once, and then gives the same connection."""
        dialer = self.context.dialer
        if self.upstream is None:
            named = isinstance(self.to.host, str) and self.context.access.names(self.to)
            self.upstream = await dialer.dial(
                self.to, self._kinds, plain_http=plain_http, named=named
            )
        if tls and not self._secured:
            try:
                secured = await dialer.secure(self.upstream.stream, self.to)
            except Refusal as refusal:
                raise self.needs_pass_through(refusal.reason) from refusal
            self.upstream.stream, self._secured = secured, True
        return self.upstream

    def needs_pass_through(self, reason: str) -> Refusal:
        if rule := self.context.access.pass_through_for(self.to, self._kinds):
            return Refusal(reason, rule, status=502)
        return Refusal(f"{reason}, and a deny rule rules out pass-through", status=502)

    def close(self, *, reset: bool = False) -> None:
        if self.upstream:
            self.upstream.tcp.close(reset=reset)
            self.upstream = None
