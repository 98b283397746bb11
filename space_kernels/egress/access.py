"""A kernel's policy together with its package index, which adds to it but never beats a denial."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from space_kernels.egress.addresses import Address, Kind
from space_kernels.egress.package_index import PackageIndex, Url, default_host
from space_kernels.egress.policy import Destination, Handling, Policy, Verdict
from space_kernels.egress.rules import PACKAGE_INDEX, Rule

BY_INDEX = Verdict(True, "allowed as part of the package index")

Kinds = Mapping[Address, Kind]


@dataclass(frozen=True)
class Access:
    policy: Policy
    fixed: Mapping[str, Address]
    index: PackageIndex | None

    def judge_name(self, name: str) -> Verdict:
        verdict = self.policy.judge_name(name)
        if verdict.remedy and name in self.fixed and name != default_host():
            # It may stand for this host's loopback, so its rule must not be for every port.
            return Verdict(True, "its connection will say which port to allow")
        if verdict.remedy and not self.index and name == default_host():
            # That host alone would not do: its files are elsewhere, and this host may use another.
            return replace(verdict, remedy=Rule(PACKAGE_INDEX))
        return BY_INDEX if verdict.remedy and self.index and self.index.knows(name) else verdict

    def judge_connection(self, to: Destination) -> Verdict:
        verdict = self.policy.judge_connection(to)
        return BY_INDEX if verdict.remedy and self.index and self.index.serves(to) else verdict

    def judge_address(self, to: Destination, address: Address, kind: Kind) -> Verdict:
        verdict = self.policy.judge_address(to, address, kind, fixed=to.host in self.fixed)
        if verdict.remedy and self.index and self.index.serves(to):
            if to.host in self.fixed or self.index.may_be_at(to, address, kind):
                return BY_INDEX
            reason = f"the package index points to {address}, which is {kind}"
            return Verdict(False, reason, verdict.remedy)
        return verdict

    def judge_request(
        self, to: Destination, kinds: Kinds, method: str, url: Url, *, has_body: bool
    ) -> Verdict:
        path = url.target.partition("?")[0]
        verdict = self.policy.judge_request(to, method, path, _kind(to, kinds))
        if not verdict.allowed and not verdict.remedy:
            return verdict
        if self.index and method in ("GET", "HEAD") and not has_body and self.index.offers(url):
            return BY_INDEX
        if verdict.allowed and (refusal := self._policy_refusal(to, kinds)):
            return refusal
        if verdict.allowed and method in ("GET", "HEAD") and has_body:
            # A body would make a read-only rule a way to upload.
            upload = self.policy.judge_request(to, "POST", path, _kind(to, kinds))
            if not upload.allowed:
                return Verdict(False, f"a {method} with a body counts as a POST", upload.remedy)
        return verdict

    def handling(self, to: Destination, kinds: Kinds) -> Handling:
        if self._policy_refusal(to, kinds):
            return Handling.HTTP_ONLY
        return self.policy.handling(to, _kind(to, kinds))

    def pass_through_for(self, to: Destination, kinds: Kinds) -> Rule | None:
        return self.policy.pass_through_for(to, _kind(to, kinds))

    def names(self, to: Destination) -> bool:
        return self.policy.names(to) or bool(self.index and self.index.serves(to))

    def _policy_refusal(self, to: Destination, kinds: Kinds) -> Verdict | None:
        """Why the policy alone would not have let this connection be made."""
        fixed = to.host in self.fixed
        verdicts = (self.policy.judge_address(to, *each, fixed=fixed) for each in kinds.items())
        return next((verdict for verdict in verdicts if not verdict.allowed), None)


def _kind(to: Destination, kinds: Kinds) -> Kind:
    return Kind.PUBLIC if isinstance(to.host, str) else kinds[to.host]
