"""How many calls one user may make of a system daemon. No I/O."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from space_kernels.errors import NotPermitted

PER_SECOND, AT_A_STRETCH, AT_ONCE = 500, 5000, 500
# These have a ration of their own, so that a flood of others costs no interrupt and no kernel.
_URGENT = {"signal", "release", "stop", "attach", "porter"}
_COSTS = {"work": 0.05}  # a copy of a folder makes a call for each file, one after another


class Rationed(NotPermitted):
    pass


@dataclass
class _Ration:
    left: float = AT_A_STRETCH
    counted: float = float("-inf")
    open: int = 0


class Rations:
    def __init__(self) -> None:
        self._rations: dict[tuple[str | None, bool], _Ration] = {}

    @contextlib.contextmanager
    def call(self, user: str | None, name: str, now: float) -> Iterator[None]:
        ration = self._rations.setdefault((user, name in _URGENT), _Ration())
        ration.left = min(AT_A_STRETCH, ration.left + (now - ration.counted) * PER_SECOND)
        ration.counted = now
        if ration.left < 1 or ration.open >= AT_ONCE:
            raise Rationed(
                f"You may make {PER_SECOND} calls a second of this daemon, and {AT_ONCE} at once.",
                "Wait a moment, and look for a program of yours that calls it without end.",
            )
        ration.left, ration.open = ration.left - _COSTS.get(name, 1), ration.open + 1
        try:
            yield
        finally:
            ration.open -= 1
