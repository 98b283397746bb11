"""Holds one user to what the config gives them: profiles, quotas, memory and egress rules."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from space_kernels.base.units import format_size
from space_kernels.config.settings import Config, Profile
from space_kernels.config.system import Quota
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import Event
from space_kernels.daemon.users import memory_budget, permissions
from space_kernels.daemon.users.permissions import Caller
from space_kernels.egress.dialer import site_of
from space_kernels.egress.rules import Rule
from space_kernels.errors import BadInput, NotPermitted, SpaceKernelsError

if TYPE_CHECKING:
    from space_kernels.daemon.daemon import Host
    from space_kernels.daemon.users.kernels import Service

_MOST_RULES = 10_000
_MOST_SECRETS = 1000


class Allowance:
    def __init__(self, host: "Host", service: "Service") -> None:
        self._host, self._service = host, service
        self.caller: Caller | None = None  # as the user was last seen

    def _caller(self, config: Config) -> Caller:
        """Until the user calls, their groups are unknown. Nothing may be lost for want of one."""
        named = (group for each in config.access.values() for group in each.groups or ())
        return self.caller or Caller(
            self._service.user, -1, 0, frozenset((*config.system.groups, *named))
        )

    def quota(self, config: Config) -> Quota:
        return permissions.quota_for(config, self._caller(config))

    def profile(self, config: Config, name: str) -> Profile:
        return permissions.profile_for(config, self._caller(config), name)

    def require_another_kernel(self) -> None:
        most = self.quota(self._host.config()).kernels if self._service.user else None
        if most is not None and len(self._service.kernels) >= most:
            raise NotPermitted(
                f"Your quota is {most} kernel(s), suspended ones included.",
                "Shut one down. `space-kernels ps` lists them.",
            )

    async def admit(self, kernel: Kernel) -> None:
        """Before a kernel gets a VM: it must still be allowed, and there must be room."""
        if not self._host.paths.system:
            return
        config, profile = self._host.config(), kernel.record.blueprint.profile
        self.profile(config, profile.name)
        budgets = [(self._host.budget(), self._host.kernels)]
        if memory := self.quota(config).memory:
            fix = "Interrupt or shut down one of your kernels."
            own = memory_budget.Budget("your memory quota", memory, fix)
            budgets.insert(0, (own, lambda: iter(self._service.kernels.values())))
        tried: set[Kernel] = set()

        def residents(kernels: Iterable[Kernel]) -> list[memory_budget.Resident[Kernel]]:
            return [
                memory_budget.Resident(
                    each,
                    each.record.blueprint.profile.memory,
                    None if each in tried else each.idle_since,
                )
                for each in kernels
                if each.resident
            ]

        # All budgets are looked at again after each wait, as others come and go meanwhile.
        while victims := [
            victim
            for budget, kernels in budgets
            if (
                victim := memory_budget.next_to_suspend(
                    profile.memory, budget, residents(kernels())
                )
            )
        ]:
            tried.add(victims[0])
            with contextlib.suppress(SpaceKernelsError):
                await victims[0].apply(Event.IDLE)

    def _obstacle_to_allowing(self, kernel: Kernel, rule: Rule) -> NotPermitted | None:
        config, blueprint = self._host.config(), kernel.record.blueprint
        return permissions.obstacle_to_allowing(
            rule,
            config,
            blueprint.profile.name,
            blueprint.ceiling,
            site_of(config.network),
            shared=self._service.user is not None,
        )

    def standing_of(self, kernel: Kernel, remedy: str | None) -> dict[str, bool]:
        """Whether a rule that would lift a refusal may be added, and whether it holds already."""
        try:
            rule = permissions.rule_from_caller(remedy or "")
        except BadInput:
            return {"allowable": False, "allowed_now": False}
        site = site_of(self._host.config().network)
        return {
            "allowable": not self._obstacle_to_allowing(kernel, rule),
            "allowed_now": permissions.within(rule, kernel.record.blueprint.profile.allow, site),
        }

    async def add_rule(self, kernel: Kernel, text: str, *, allow: bool) -> None:
        rule, profile = permissions.rule_from_caller(text), kernel.record.blueprint.profile
        if allow and (obstacle := self._obstacle_to_allowing(kernel, rule)):
            raise obstacle
        if len(profile.allow) + len(profile.deny) >= _MOST_RULES:
            raise NotPermitted(f"A kernel has at most {_MOST_RULES} rules.", "Start a new one.")
        await kernel.add_rule(rule, allow=allow)

    def set_secret(self, name: str, value: bytes) -> None:
        if len({name, *self._service.archive.secrets().names()}) > _MOST_SECRETS:
            raise NotPermitted(f"You can store {_MOST_SECRETS} secrets.", "Remove one first.")
        self._service.archive.set_secret(name, value)

    async def require_snapshot_space(self) -> None:
        """Old snapshots make way by themselves, but each kernel's newest does not."""
        await self._service.archive.tidied()
        quota = self._service.archive.quota()
        if await asyncio.to_thread(lambda: self._service.archive.store().usage()) > quota:
            raise NotPermitted(
                f"Your snapshots fill your quota of {format_size(quota)}.",
                "Shut down kernels that you no longer need, or ask your admin for more.",
            )
