"""Starts either kind of kernel with the same stock manager, and never calls wait_for_ready."""

import contextlib
import time

from jupyter_client import KernelManager

from tests.support.notebook import PATIENCE

LOCAL = "python3"
# Ours keeps its history in memory, so the baseline is not made to wait for a disk either.
ARGUMENTS = ["--HistoryManager.hist_file=:memory:"]


class Stopwatch:
    def __init__(self):
        self.phases, self._last = {}, time.perf_counter()

    def lap(self, phase):
        now = time.perf_counter()
        self.phases[phase], self._last = now - self._last, now

    @property
    def total(self):
        return sum(self.phases.values())


class _TimedManager(KernelManager):
    async def _async_launch_kernel(self, *arguments, **options):
        self.watch.lap("find the kernelspec and provisioner")
        await super()._async_launch_kernel(*arguments, **options)
        self.watch.lap("launch")


@contextlib.contextmanager
def connected(client):
    client.context.rcvhwm = 0  # or a local kernel would drop output that we are slow to read
    client.start_channels(hb=False)
    try:
        yield client
    finally:
        client.stop_channels()


@contextlib.contextmanager
def started(name, watch=None, **options):
    watch = watch or Stopwatch()
    manager = _TimedManager(kernel_name=name, transport="ipc")
    manager.watch = watch
    manager.start_kernel(extra_arguments=ARGUMENTS, **options)
    watch.lap("the rest of start_kernel, which sleeps 10 ms")
    try:
        with connected(manager.client()) as client:
            watch.lap("make a client")
            yield client
    finally:
        manager.shutdown_kernel(now=True)


def timed_reply(client, code):
    began = time.perf_counter()
    reply = client.execute(code, reply=True, timeout=PATIENCE)
    assert reply["content"]["status"] == "ok", reply
    return time.perf_counter() - began


def round_trip(client):
    seconds = timed_reply(client, "pass")
    while client.get_iopub_msg()["content"].get("execution_state") != "idle":
        pass  # so that the end of this cell does not run beside the next sample
    return seconds


def outputs_of(client, code):
    """The content of each message that the cell publishes. It returns once the cell is idle."""
    contents = []
    reply = client.execute_interactive(
        code, timeout=PATIENCE, output_hook=lambda message: contents.append(message["content"])
    )
    assert reply["content"]["status"] == "ok", reply
    return contents


def settle(host):
    """Waits until the pools are full, so that no refill runs beside either side."""
    for profile in {"python", *host.client.call("status")["pools"]}:
        host.client.call("prepare", profile=profile)


def first_reply(host, name, code):
    settle(host)
    watch = Stopwatch()
    with started(name, watch) as client:
        timed_reply(client, code)
        watch.lap("first cell")
    return watch.total
