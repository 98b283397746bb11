"""Whether a VM fits into a budget of memory, and which idle kernel should make way. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from space_kernels.base.units import format_size
from space_kernels.errors import NotPermitted

K = TypeVar("K")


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
