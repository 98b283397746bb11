"""What an undo costs, and what cells pay for its points, in a kernel that holds 500 MB."""

import contextlib
import functools
import time

from tests.bench.kernels import settle
from tests.bench.measure import in_turns
from tests.bench.snapshots import MAKE, unpickling
from tests.support.notebook import Notebook

CELLS = 50
CELL = "x += 1\nwith open('small', 'w') as file: file.write(str(x))"


@contextlib.contextmanager
def holding(host, *, undo):
    with contextlib.closing(Notebook("by-hand", space={"undo": undo})) as notebook:
        notebook.run(f"x = 0\n{MAKE}")
        host.do("checkpoint", notebook)
        yield notebook


def pause(host, notebook):
    """As long as a point takes. That the user is slower than that is the row's premise."""
    host.do("point", notebook)
    settle(host)


def batched(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rows(host, plan):
    def undo():
        host.do("resume", ours)
        pause(host, ours)
        ours.run(CELL)
        pause(host, ours)
        seconds = timed(lambda: (host.do("undo", ours), ours.run("assert x == 0")))
        host.do("suspend", ours)  # or the rest of its memory would load beside the other side
        return seconds

    def one_cell(notebook):
        seconds = timed(lambda: notebook.run(CELL))
        pause(host, notebook)
        return seconds

    def run_all(notebook):
        seconds = timed(lambda: [*map(notebook.finish, [*map(notebook.submit, [CELL] * CELLS)])])
        pause(host, notebook)
        return seconds

    if host.lane == "process":  # which has no snapshots
        return
    with holding(host, undo=True) as ours:
        if plan.rounds.keys() & {"undo-cells", "undo-run-all"}:
            with holding(host, undo=False) as plain:
                if "undo-cells" in plan.rounds:
                    sides = (functools.partial(one_cell, each) for each in (ours, plain))
                    samples = [
                        [*map(sum, batched(each, CELLS // 5))] for each in in_turns(CELLS, *sides)
                    ]
                    work = f"Each fifth of {CELLS} small cells with pauses between them, with undo"
                    yield plan.row("undo-cells", work, *samples, against="without")
                if rounds := plan.rounds.get("undo-run-all"):
                    sides = (functools.partial(run_all, each) for each in (ours, plain))
                    work = f"Run All of {CELLS} small cells, with undo"
                    yield plan.row(
                        "undo-run-all", work, *in_turns(rounds, *sides), against="without"
                    )
        if rounds := plan.rounds.get("undo"):
            ours.run("x = 0")
            unpickle = unpickling(host)
            samples = in_turns(rounds, undo, unpickle)
            work = "Undo of a small cell, to the next reply"
            yield plan.row("undo", work, *samples, against="start and unpickle")
