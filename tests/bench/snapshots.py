"""Snapshots and forks of a kernel that holds 500 MB."""

import contextlib
import functools
import time

from jupyter_client import BlockingKernelClient

from tests.bench.files import peak_mib
from tests.bench.kernels import LOCAL, connected, first_reply, settle, started, timed_reply
from tests.bench.measure import compare, in_turns
from tests.support.notebook import Notebook

# Random bytes are our worst case: they do not compress, and nothing unpickles faster.
MAKE = "import os, pickle; data = [bytearray(os.urandom(10**6)) for _ in range(500)]"
CHECK = "assert len(data) == 500"
CHANGE = "for block in data[:10]: block[:] = os.urandom(10**6)"


def unpickling(host):
    """The baseline. Its file is already written, as the kernel's first snapshot is for ours."""
    with started(LOCAL) as local:
        timed_reply(local, f"{MAKE}\nwith open('data', 'wb') as f: pickle.dump(data, f)")
    code = f"import pickle; data = pickle.load(open('data', 'rb')); {CHECK}"
    return functools.partial(first_reply, host, LOCAL, code)


def forks(host, plan):
    def fork():
        settle(host)
        began = time.perf_counter()
        [child] = host.do("fork", notebook)
        client = BlockingKernelClient()
        client.load_connection_info(host.client.call("connection", kernel=child))
        with connected(client):
            timed_reply(client, CHECK)
            seconds = time.perf_counter() - began
        host.client.call("stop", kernel=child)
        return seconds

    unpickle = unpickling(host)
    with contextlib.closing(Notebook("by-hand")) as notebook:
        notebook.run(MAKE)
        host.do("checkpoint", notebook)
        unpickle()  # a warm-up. Ours has none, so that its first fork counts too.
        samples = in_turns(plan.rounds["fork"], fork, unpickle, warm_up=0)
    work = "Fork of a kernel holding 500 MB, to first reply"
    yield plan.row("fork", work, *samples, against="start and unpickle")


def rows(host, plan):
    if host.lane == "process":  # which has no snapshots
        return
    rounds = plan.rounds["snapshots"]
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

        work = "Stall of a rolling snapshot, 10 MB changed"
        yield compare(work, rolling, full, rounds, against="a full snapshot")
        yield {"work": "Stored by each rolling snapshot", "mb": stored}
        after = peak_mib(host.daemon.pid)
        yield {
            "work": "The daemon's peak memory, with 500 MB more",
            "before_mib": before,
            "after_mib": after,
        }
