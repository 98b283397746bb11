"""What a resume, a rollback and a checkpoint cost, beside how much a kernel holds."""

import contextlib
import functools
import statistics
import time

from tests.bench.kernels import settle
from tests.bench.measure import in_turns
from tests.bench.snapshots import CHECK, MAKE, unpickling
from tests.support.notebook import Notebook
from tests.support.proc import anonymous_memory

READ_ALL = "for block in data: block[::4096]"
FILL_DISK = """
import os
block = os.urandom(10**6)
with open('/var/large', 'wb') as file:
    for _ in range(1000):
        file.write(block)
"""


@contextlib.contextmanager
def holding(host, code):
    with contextlib.closing(Notebook("by-hand")) as notebook:
        notebook.run(f"x = 0\n{code}")
        host.do("checkpoint", notebook)
        yield notebook


def resume(host, notebook, code):
    host.do("suspend", notebook)
    settle(host)
    began = time.perf_counter()
    notebook.run(code)
    seconds = time.perf_counter() - began
    host.do("suspend", notebook)  # or the rest of its memory would load beside the other side
    return seconds


def resumes(host, plan):
    if host.lane == "process":  # which has no snapshots
        return
    unpickle = unpickling(host)
    with holding(host, MAKE) as full:
        ours = functools.partial(resume, host, full)
        if rounds := plan.rounds.get("resume"):
            samples = in_turns(rounds, lambda: ours(CHECK), unpickle)
            work = "Resume of 500 MB, to first reply"
            yield plan.row("resume", work, *samples, against="start and unpickle")
        if rounds := plan.rounds.get("resume-all"):
            samples = in_turns(rounds, lambda: ours(READ_ALL), unpickle, warm_up=0)
            work = "Resume of 500 MB, to the reply of a cell that reads all of it"
            yield plan.row("resume-all", work, *samples, against="start and unpickle")
        if rounds := plan.rounds.get("resume-size"):
            full.run("more = [bytearray(os.urandom(10**6)) for _ in range(500)]")
            with holding(host, "") as empty:
                sides = (functools.partial(resume, host, each, "x += 1") for each in (full, empty))
                samples = in_turns(rounds, *sides)
            work = "Resume of 1 GB, to first reply"
            yield plan.row("resume-size", work, *samples, against="an empty kernel")


def rollbacks(host, plan):
    def roll_back(notebook):
        point = host.do("checkpoint", notebook)["id"]
        notebook.run("x += 1")
        began = time.perf_counter()
        host.do("rollback", notebook, snapshot=point)
        notebook.run("assert x == 0")
        return time.perf_counter() - began

    def alone(notebook):
        """A paused kernel does nothing beside the other's turn."""
        host.do("resume", notebook)
        seconds = roll_back(notebook)
        host.do("pause", notebook)
        return seconds

    with holding(host, MAKE) as full, holding(host, "") as empty:
        sides = (functools.partial(alone, each) for each in (full, empty))
        samples = in_turns(plan.rounds["rollback"], *sides)
    work = "Rollback of a small change in a kernel holding 500 MB, to the next reply"
    yield plan.row("rollback", work, *samples, against="an empty kernel")


def freed(host, plan):
    def sample():
        with contextlib.closing(Notebook("by-hand")) as notebook:
            held = functools.partial(anonymous_memory, host.describe(notebook.id)["pid"])
            notebook.run("pass")
            empty = held()
            notebook.run("data = [bytearray(b'x') * 10**6 for _ in range(500)]")
            full = held()
            notebook.run("del data")
            time.sleep(60)
            return held() - empty, full - empty

    (both,) = in_turns(plan.rounds["freed"], sample, warm_up=0)
    work = "Held a minute after 500 MB are freed"
    yield plan.row("freed", work, *zip(*both, strict=True), against="before", unit="MiB")


def disk_stalls(host, plan):
    def stall(notebook):
        host.do("resume", notebook)
        notebook.run("with open('/var/small', 'wb') as file: file.write(os.urandom(10**6))")
        seconds = host.do("checkpoint", notebook)["frozen_seconds"]
        host.do("pause", notebook)
        return seconds

    with holding(host, FILL_DISK) as full, holding(host, "import os") as empty:
        sides = (functools.partial(stall, each) for each in (full, empty))
        samples = in_turns(plan.rounds["disk"], *sides)
    work = "Stall of a rolling snapshot, with 1 GB on the disk and 1 MB changed"
    yield plan.row("disk", work, *samples, against="an empty disk")


def stored(host, plan):
    if host.lane == "process":
        return

    def sizes():
        with contextlib.closing(Notebook("by-hand")) as notebook:
            notebook.run("x = 0")
            first = host.do("checkpoint", notebook)["stored"]
            notebook.run("x += 1")
            return first, host.do("checkpoint", notebook)["stored"]

    (both,) = in_turns(plan.rounds["stored"], sizes)  # the warm-up is the user's first kernel
    works = {"the first checkpoint of a later kernel": 15, "a checkpoint after x += 1": 4}
    for (work, target), samples in zip(works.items(), zip(*both, strict=True), strict=True):
        mb = [round(sample / 1e6, 2) for sample in samples]
        median = statistics.median(mb)
        yield {"work": f"Stored by {work}", "median_mb": median, "target_mb": target, "mb": mb}
