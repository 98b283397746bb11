"""Cells in kernels that are already running."""

import contextlib
import functools
import time

from tests.bench.kernels import LOCAL, outputs_of, round_trip, settle, started
from tests.bench.measure import in_turns

# The work, and the number and length of its messages.
OUTPUTS = {
    "large-output": ("100 MB of output", 100, 10**6),
    "many-messages": ("10,000 small messages", 10_000, 20),
}
_ROUND_TRIPS_A_ROUND = 10


@contextlib.contextmanager
def both_kernels(host):
    with started("space-python") as ours, started(LOCAL) as local:
        for client in (ours, local):
            client.wait_for_ready()
        settle(host)
        yield ours, local


def round_trips(host, plan):
    with both_kernels(host) as clients:
        sides = (functools.partial(round_trip, client) for client in clients)
        samples = in_turns(_ROUND_TRIPS_A_ROUND * plan.rounds["round-trip"], *sides)
    yield plan.row("round-trip", "Round trip of `pass`", *samples)


def timed_output(client, count, length):
    began = time.perf_counter()
    contents = outputs_of(client, f"for _ in range({count}): print(end='x' * {length}, flush=True)")
    seconds = time.perf_counter() - began
    assert [len(each["text"]) for each in contents if "text" in each] == [length] * count
    return seconds


def outputs(host, plan):
    for row, (work, count, length) in OUTPUTS.items():
        if row in plan.rounds:
            with both_kernels(host) as clients:
                sides = (functools.partial(timed_output, each, count, length) for each in clients)
                yield plan.row(row, work, *in_turns(plan.rounds[row], *sides))
