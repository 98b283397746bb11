"""Start-up and round trips, with the same stock client on both sides and no wait_for_ready."""

import contextlib
import time

from jupyter_client import KernelManager

from tests.bench.measure import compare
from tests.support.notebook import PATIENCE

LOCAL = "python3"


def timed_cell(client, code):
    started = time.perf_counter()
    reply = client.execute(code, reply=True, timeout=PATIENCE)
    assert reply["content"]["status"] == "ok", reply
    return time.perf_counter() - started


@contextlib.contextmanager
def started(name):
    manager = KernelManager(kernel_name=name, transport="ipc")
    manager.start_kernel()
    client = manager.client()
    client.start_channels(hb=False)
    try:
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def first_reply(host, name, code="1 + 1"):
    host.client.call("prepare", profile="python")  # so that no refill runs beside either side
    before = time.perf_counter()
    with started(name) as client:
        timed_cell(client, code)
        return time.perf_counter() - before


def rows(host, rounds):
    def from_start(work, profile, code, rounds):
        return compare(
            work,
            lambda: first_reply(host, f"space-{profile}", code),
            lambda: first_reply(host, LOCAL, code),
            rounds,
            warm_up=1,
        )

    yield from_start("Start to first reply, pool hit", "python", "1 + 1", rounds)
    if host.lane != "process":  # which has no snapshot to restore
        yield from_start("Start to first reply, pool miss", "unpooled", "1 + 1", rounds)
    with started("space-python") as ours, started(LOCAL) as local:
        host.client.call("prepare", profile="python")
        yield compare(
            "Round trip of `pass`",
            lambda: timed_cell(ours, "pass"),
            lambda: timed_cell(local, "pass"),
            2 * rounds,
            warm_up=1,
        )
