"""A restart, and then the imports that most notebooks begin with."""

import time

from tests.bench.kernels import outputs_of, settle, started, timed_reply
from tests.bench.measure import in_turns

IMPORTS = "import pandas, matplotlib.pyplot"
# It has no kernel to start, and its time is taken in the guest.
NEW_PYTHON = f"""
import subprocess, sys, time
began = time.perf_counter()
subprocess.run([sys.executable, "-c", {IMPORTS!r}], check=True)
print(time.perf_counter() - began)
"""


def rows(host, plan):
    if host.lane == "process":  # which has no guest
        return

    def restart():
        began = time.perf_counter()
        client.parent.restart_kernel()  # as a notebook does: the old kernel is asked to end
        timed_reply(client, IMPORTS)
        return time.perf_counter() - began

    def new_python():
        return float("".join(each.get("text", "") for each in outputs_of(client, NEW_PYTHON)))

    with started("space-by-hand") as client:
        settle(host)
        samples = in_turns(plan.rounds["restart"], restart, new_python)
    work = "Restart, and import pandas and matplotlib"
    yield plan.row("restart", work, *samples, against="a new Python in the same guest")
