"""From a call that starts a kernel to its first result."""

import asyncio
import contextlib
import functools
import os
import time
from dataclasses import dataclass

import nbformat
import psutil
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from space_kernels.client.fast_ready import FastReadyAsyncClient
from tests.bench.kernels import (
    ARGUMENTS,
    LOCAL,
    Stopwatch,
    connected,
    outputs_of,
    settle,
    started,
    timed_reply,
)
from tests.bench.measure import compared, in_turns, summary
from tests.support.notebook import PATIENCE

PLOT = """
import pandas, matplotlib.pyplot
pandas.Series(range(100)).plot()
matplotlib.pyplot.show()
"""
_AT_REST_SECONDS = 0.5


@dataclass
class Start:
    watch: Stopwatch
    private_bytes: int | None


def private_bytes(host, manager):
    """The pages that no other process maps: a local kernel's, or the VMM's, with its guest's."""
    time.sleep(_AT_REST_SECONDS)
    local = manager.kernel_name == LOCAL
    process = psutil.Process(
        manager.provisioner.pid if local else host.describe(manager.kernel_id)["pid"]
    )
    return sum(each.memory_full_info().uss for each in (process, *process.children(True)))


def one_start(host, name, *, weigh=False):
    settle(host)
    watch = Stopwatch()
    with started(name, watch) as client:
        timed_reply(client, "1 + 1")
        watch.lap("first cell")
        return Start(watch, private_bytes(host, client.parent) if weigh else None)


def phases(work, samples):
    names = samples[0].watch.phases
    medians = {name: summary(s.watch.phases[name] for s in samples)["median"] for name in names}
    return {"work": f"Phases of {work}", "median_ms": medians}


def seconds(samples):
    return [sample.watch.total for sample in samples]


def starts(host, plan):
    wanted = plan.rounds.keys() & {"hit", "miss", "memory"}
    start = functools.partial(one_start, host, weigh="memory" in wanted)
    sides = {"local": functools.partial(start, LOCAL)}
    if wanted - {"miss"}:
        sides["hit"] = functools.partial(start, "space-python")
    if "miss" in wanted:
        sides["miss"] = functools.partial(one_start, host, "space-unpooled")
    with contextlib.ExitStack() as stack:
        if "memory" in wanted:  # a twin to share libraries with, as ours has in the pool
            timed_reply(stack.enter_context(started(LOCAL)), "1 + 1")
        rounds = max(plan.rounds[row] for row in wanted)
        samples = dict(zip(sides, in_turns(rounds, *sides.values()), strict=True))
    for row in sorted(wanted - {"memory"}):
        work = f"Start to first reply, pool {row}"
        yield plan.row(row, work, seconds(samples[row]), seconds(samples["local"]))
        yield phases(f"a pool {row}", samples[row])
    yield phases("a local start", samples["local"])
    if "memory" in wanted:
        sizes = ([each.private_bytes for each in samples[side]] for side in ("hit", "local"))
        yield plan.row(
            "memory", "Private memory of an idle kernel, with its VMM", *sizes, unit="MiB"
        )


def ten_starts(host, plan):
    """As a server makes them. The pool has its usual size, so most of ours miss it."""

    async def first_reply(manager):
        await manager.start_kernel(extra_arguments=ARGUMENTS)
        with connected(manager.client()) as client:
            reply = await client.execute("1 + 1", reply=True, timeout=PATIENCE)
            assert reply["content"]["status"] == "ok", reply
            return time.perf_counter()

    async def last_reply(name):
        managers = [
            AsyncKernelManager(kernel_name=name, transport="ipc", ip=f"kernel{n}")
            for n in range(10)
        ]
        began = time.perf_counter()
        try:
            return max(await asyncio.gather(*map(first_reply, managers))) - began
        finally:
            await asyncio.gather(*(each.shutdown_kernel(now=True) for each in managers))

    def at_once(name):
        settle(host)
        return asyncio.run(last_reply(name))

    samples = in_turns(plan.rounds["ten"], lambda: at_once("space-python"), lambda: at_once(LOCAL))
    yield plan.row("ten", "Ten starts at once, to the last reply", *samples)


def idle_starts(host, plan):
    """A pool with a VM for each sample idles once, and is then used up oldest first."""

    def idle_start():
        sample = one_start(host, "space-idle")
        assert idled.pop(0) not in pooled(), "the start did not take the VM that had idled longest"
        return sample

    def pooled():
        return host.client.call("status")["pools"]["idle"]["pids"]

    host.client.call("prepare", profile="idle")
    settle(host)
    idled = pooled()
    time.sleep(plan.idle_seconds)
    one_start(host, LOCAL)
    local_start = functools.partial(one_start, host, LOCAL)
    ours, local = in_turns(plan.rounds["idle"], idle_start, local_start, warm_up=0)
    after = f"after {plan.idle_seconds:g} idle seconds"
    yield plan.row("idle", f"Start to first reply, pool hit {after}", seconds(ours), seconds(local))
    yield phases(f"a pool hit {after}", ours)


def plots(host, plan):
    def plot(name, **options):
        settle(host)
        watch = Stopwatch()
        with started(name, watch, **options) as client:
            contents = outputs_of(client, PLOT)
            watch.lap("plot")
        assert any("image/png" in content.get("data", ()) for content in contents)
        return watch.total

    # The KVM test host has no pandas of its own, and is given the image's.
    packages = os.environ.get("SPACE_IMAGE_PACKAGES")
    env = os.environ | ({"PYTHONPATH": packages} if packages else {})
    sides = lambda: plot("space-python"), lambda: plot(LOCAL, env=env)
    work = "Start, import pandas and matplotlib, show a plot"
    yield plan.row("plot", work, *in_turns(plan.rounds["plot"], *sides))


class _PromptManager(AsyncKernelManager):
    client_factory = FastReadyAsyncClient


def notebooks(host, plan):
    def execute(name, **options):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("print(1)")])
        settle(host)
        began = time.perf_counter()
        NotebookClient(notebook, kernel_name=name, **options).execute()
        assert notebook.cells[0].outputs[0].text == "1\n"
        return time.perf_counter() - began

    ours, stock, prompt = in_turns(
        plan.rounds["nbclient"],
        lambda: execute("space-python"),
        lambda: execute(LOCAL),
        lambda: execute(LOCAL, kernel_manager_class=_PromptManager),
    )
    work = "A one-cell notebook through nbclient, start to exit"
    yield plan.row("nbclient", work, ours, stock)
    yield compared(work, ours, prompt, against="local ipykernel without the 200 ms wait")
