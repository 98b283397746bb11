"""Whether a VM fits into a budget of memory, and which idle kernel should make way."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from space_kernels.base.units import format_size
from space_kernels.config.source import ConfigSource
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import Event
from space_kernels.errors import NotPermitted, Unreachable

K = TypeVar("K")
_SHARE_OF_RAM = 0.8


@dataclass(frozen=True)
class Resident(Generic[K]):
    kernel: K
    memory: int
    idle_since: float | None  # None: it is busy, or has proved that it cannot be suspended


@dataclass(frozen=True)
class Budget:
    name: str
    memory: int
    fix: str


def next_to_suspend(wanted: int, budget: Budget, residents: Sequence[Resident[K]]) -> K | None:
    """None once there is room. Raises, before anyone is disturbed, if there cannot be."""
    if sum(each.memory for each in residents) + wanted <= budget.memory:
        return None
    busy = sum(each.memory for each in residents if each.idle_since is None)
    if busy + wanted > budget.memory:
        raise NotPermitted(
            f"The kernel needs {format_size(wanted)}, but {budget.name} is "
            f"{format_size(budget.memory)}, and busy kernels hold {format_size(busy)} of it.",
            budget.fix,
        )
    idle = [each for each in residents if each.idle_since is not None]
    return min(idle, key=lambda each: each.idle_since or 0).kernel


class MemoryBudget:
    """The host's memory for kernels. A daemon that is stopping gives none out."""

    def __init__(self, config: ConfigSource, kernels: Callable[[], Iterable[Kernel]]) -> None:
        self._config, self._kernels = config, kernels
        self._closed = 0

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """For good, unless the block fails."""
        self._closed += 1
        try:
            yield
        except BaseException:
            self._closed -= 1
            raise

    def require_open(self) -> None:
        if self._closed:
            raise Unreachable("The daemon is stopping.", "Try again.")

    def limit(self) -> int:
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self._config.current().system.memory or int(ram * _SHARE_OF_RAM)

    async def make_room(self, wanted: int, quota: int | None, own: Iterable[Kernel]) -> None:
        """Suspends idle kernels until `wanted` fits the host, and with `own` the user's quota."""
        fix = "Try again when one has finished, or ask your admin to raise system.memory."
        budgets = [(Budget("this host's memory for kernels", self.limit(), fix), self._kernels)]
        if quota:
            fix = "Interrupt or shut down one of your kernels."
            budgets.insert(0, (Budget("your memory quota", quota, fix), lambda: own))
        tried: set[Kernel] = set()

        def next_victim() -> Kernel | None:
            found = []
            for budget, kernels in budgets:
                residents = [
                    Resident(k, k.record.spec.profile.memory, None if k in tried else k.idle_since)
                    for k in kernels()
                    if k.resident
                ]
                found.append(next_to_suspend(wanted, budget, residents))
            return next(filter(None, found), None)

        watched: set[Kernel] = set()

        async def watch(kernel: Kernel) -> None:
            watched.add(kernel)
            if await kernel.has_background_job():
                tried.add(kernel)

        # All budgets are looked at again after each wait, as others come and go meanwhile.
        while victim := next_victim():
            if victim not in watched:  # all at once, so that none is suspended in vain
                others = [k for k in self._kernels() if k.resident and k not in watched]
                await asyncio.gather(*map(watch, dict.fromkeys([victim, *others])))
                continue
            tried.add(victim)
            await victim.save_unasked(Event.IDLE)
