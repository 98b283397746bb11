"""Holds one user to what the config gives them: profiles, quotas and egress rules."""

import asyncio

from space_kernels.base.units import format_size
from space_kernels.config.settings import Config, Profile
from space_kernels.config.source import ConfigSource
from space_kernels.config.system import Quota
from space_kernels.daemon.storage.formats import VmSpec
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.daemon.users import permissions
from space_kernels.daemon.users.permissions import Caller
from space_kernels.egress.decisions import Remedy
from space_kernels.egress.dialer import site_of
from space_kernels.egress.package_index import default_host
from space_kernels.egress.rules import ALL_PORTS, PACKAGE_INDEX, Rule
from space_kernels.errors import BadInput, NotPermitted

_MOST_RULES = 10_000
_MOST_SECRETS = 1000


class Quotas:
    def __init__(self, config: ConfigSource, storage: UserStorage) -> None:
        self._config, self._storage, self._user = config, storage, storage.user
        self.groups: frozenset[str] | None = None  # as of the user's last call

    def _member(self, config: Config) -> Caller:
        """Until the user calls, their groups are unknown. Nothing may be lost for want of one."""
        named = (group for each in config.access.values() for group in each.groups or ())
        every = frozenset((*config.system.groups, *named))
        return Caller(self._user, -1, 0, every if self.groups is None else self.groups)

    def quota(self) -> Quota:
        config = self._config.current()
        return permissions.quota_for(config, self._member(config))

    def snapshot_space(self) -> int:
        return self.quota().snapshots or 0

    def profile(self, config: Config, name: str) -> Profile:
        return permissions.profile_for(config, self._member(config), name)

    def require_another_kernel(self, present: int) -> None:
        if self._user and (most := self.quota().kernels) is not None and present >= most:
            raise NotPermitted(
                f"Your quota is {most} kernel(s), suspended ones included.",
                "Shut one down. `space-kernels ps` lists them.",
            )

    def _obstacle_to_allowing(self, spec: VmSpec, rule: Rule) -> NotPermitted | None:
        config, shared = self._config.current(), self._user is not None
        if rule.host == PACKAGE_INDEX and (obstacle := permissions.obstacle_to_index(spec)):
            return obstacle
        return permissions.obstacle_to_allowing(
            rule, config, spec.profile.name, spec.ceiling, site_of(config.network), shared=shared
        )

    def remedy(self, spec: VmSpec, text: str | None) -> Remedy:
        try:
            rule = permissions.rule_from_caller(text or "")
        except BadInput:
            return Remedy(text)
        if rule.ports == ALL_PORTS:
            return self._remedy_for_look_up(spec, rule)
        site = site_of(self._config.current().network)
        holds = permissions.within(rule, spec.profile.allow, site)
        found = Remedy(text, not self._obstacle_to_allowing(spec, rule), holds)
        if text == PACKAGE_INDEX and not found.allowable and not holds:
            host = self.remedy(spec, default_host())  # the name that the guest asked for
            return host if host.allowable else found
        return found

    def _remedy_for_look_up(self, spec: VmSpec, rule: Rule) -> Remedy:
        """The port is not known, so it opens as many as the user may on that name."""
        name = str(rule.host)
        holds = any(permissions.rule_from_caller(each).covers(name) for each in spec.profile.allow)
        bounds = permissions.bounds_of(self._config.current(), spec.profile.name, spec.ceiling)
        choices = [rule, *(Rule(name, each.ports) for each in bounds if each.covers(name))]
        allowable = [each for each in choices if not self._obstacle_to_allowing(spec, each)]
        widest = max(allowable, key=lambda each: each.port_count, default=Rule(name))
        return Remedy(str(widest), bool(allowable), holds)

    def checked_rule(self, spec: VmSpec, text: str, *, allow: bool) -> Rule:
        rule = permissions.rule_from_caller(text)
        if allow and (obstacle := self._obstacle_to_allowing(spec, rule)):
            raise obstacle
        if len(spec.profile.allow) + len(spec.profile.deny) >= _MOST_RULES:
            raise NotPermitted(f"A kernel has at most {_MOST_RULES} rules.", "Start a new one.")
        return rule

    def set_secret(self, name: str, value: bytes) -> None:
        if len({name, *self._storage.secrets().names()}) > _MOST_SECRETS:
            raise NotPermitted(f"You can store {_MOST_SECRETS} secrets.", "Remove one first.")
        self._storage.set_secret(name, value)

    async def require_snapshot_space(self) -> None:
        """Old snapshots make way by themselves, but each kernel's newest does not."""
        quota = self.snapshot_space()
        if await asyncio.to_thread(lambda: self._storage.store().usage()) > quota:
            raise NotPermitted(
                f"Your snapshots fill your quota of {format_size(quota)}.",
                "Shut down kernels that you no longer need, or ask your admin for more.",
            )
