"""Which fault strikes during which operation, and when. A seed decides all of it."""

import itertools
import random
from dataclasses import dataclass

FAULTS = ("daemon", "vmm", "agent", "client", "link", "disk")
WITH_PAGER = (*FAULTS, "pager")  # only Firecracker has a page server
WITHOUT_SNAPSHOTS = ("nothing", "start")
OPERATIONS = (*WITHOUT_SNAPSHOTS, "checkpoint", "suspend", "pause", "fork")


@dataclass(frozen=True)
class Round:
    fault: str
    operation: str
    lasting: bool  # which of the two kernels is hit
    moment: float  # as a share of the time that the operation last took
    ends_early: bool  # the cell may end before the fault is mended


def _dealt(cards, chance):
    """Each card comes once before any comes again, so that a short run has them all."""
    while True:
        yield from chance.sample(cards, len(cards))


def plan(seed, count, operations, faults=FAULTS):
    chance = random.Random(seed)
    pairs = zip(_dealt(faults, chance), _dealt(operations, chance), strict=True)
    return [
        Round(*pair, chance.random() < 0.5, chance.random(), chance.random() < 0.5)
        for pair in itertools.islice(pairs, count)
    ]
