"""One kernel's cells, while the daemon works for others."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from tests.bench.kernels import round_trip, settle, started
from tests.bench.measure import compared
from tests.bench.snapshots import MAKE
from tests.support.notebook import Notebook

_CELLS_AT_REST = 20


def cells_during(client, work):
    with ThreadPoolExecutor(1) as thread:
        job, samples = thread.submit(work), []
        while not job.done():
            samples.append(round_trip(client))
        job.result()
    return samples


def rows(host, plan):
    if host.lane == "process":  # which has no restores and no snapshots
        return

    def refill():
        with started("space-python"):
            pass
        return cells_during(client, lambda: settle(host))

    def snapshot():
        other.run(MAKE)
        return cells_during(client, lambda: host.do("checkpoint", other))

    with started("space-by-hand") as client, contextlib.closing(Notebook("by-hand")) as other:
        client.wait_for_ready()
        for name, work in (("a refill", refill), ("a snapshot of 500 MB", snapshot)):
            beside, at_rest = [], []
            for _ in range(plan.rounds["neighbours"]):
                settle(host)
                at_rest += (round_trip(client) for _ in range(_CELLS_AT_REST))
                beside += work()
            row = compared(f"Round trip of `pass` beside {name}", beside, at_rest, "at rest")
            yield row
            yield {"work": "The slowest of those", "ms": max(row["ours"]["samples"])}
