"""Snapshots of a kernel that holds 500 MB."""

import contextlib
import time

from tests.bench import latency
from tests.bench.files import peak_mib
from tests.bench.measure import FEW_ROUNDS, compare
from tests.support.notebook import Notebook

# Random bytes are our worst case: they do not compress, and nothing unpickles faster.
MAKE = "import os, pickle; data = [bytearray(os.urandom(10**6)) for _ in range(500)]"
CHANGE = "for block in data[:10]: block[:] = os.urandom(10**6)"


def rows(host, rounds):
    if host.lane == "process":  # which has no snapshots
        return
    rounds = FEW_ROUNDS
    with latency.started(latency.LOCAL) as local:
        latency.timed_cell(local, f"{MAKE}\nwith open('data', 'wb') as f: pickle.dump(data, f)")
    with contextlib.closing(Notebook("by-hand")) as notebook:
        host.do("checkpoint", notebook)
        before = peak_mib(host.daemon.pid)
        notebook.run(MAKE)
        host.do("checkpoint", notebook)
        stored = []

        def rolling():
            notebook.run(CHANGE)
            snapshot = host.do("checkpoint", notebook)
            stored.append(round(snapshot["stored"] / 1e6, 1))
            return snapshot["frozen_seconds"]

        def full():
            host.do("full_next", notebook)
            return host.do("checkpoint", notebook)["frozen_seconds"]

        def resume():
            host.do("suspend", notebook)
            started = time.perf_counter()
            notebook.run("assert len(data) == 500")
            return time.perf_counter() - started

        def unpickle():
            code = "import pickle; data = pickle.load(open('data', 'rb'))"
            return latency.first_reply(host, latency.LOCAL, code)

        work = "Stall of a rolling snapshot, 10 MB changed"
        yield compare(work, rolling, full, rounds, against="a full snapshot")
        yield {"work": "Stored by each rolling snapshot", "mb": stored}
        yield compare(
            "Resume to first reply", resume, unpickle, rounds, against="start and unpickle"
        )
        after = peak_mib(host.daemon.pid)
        yield {
            "work": "The daemon's peak memory, with 500 MB more",
            "before_mib": before,
            "after_mib": after,
        }
