"""Whether a kernel that runs no cell is still at work, judged by the CPU time of its VMM.

The host measures it, so it holds for any agent and costs a cell nothing.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

GLANCE_SECONDS, LONGEST_SECONDS = 0.5, 60.0
_SHARE_OF_A_CPU = 0.1
_GLANCES = 4


class Reading(NamedTuple):
    time: float
    pid: int  # 0 without a VM
    cpu_seconds: float


def worked_between(first: Reading, second: Reading) -> bool:
    used = second.cpu_seconds - first.cpu_seconds
    return first.pid == second.pid and used > _SHARE_OF_A_CPU * (second.time - first.time)


async def keeps_working(read: Callable[[], Reading]) -> bool:
    """For a caller that cannot wait long. What follows a cell or a snapshot soon dies down."""
    for _ in range(_GLANCES):
        before = read()
        await asyncio.sleep(GLANCE_SECONDS)
        if not worked_between(before, read()):
            return False
    return True
