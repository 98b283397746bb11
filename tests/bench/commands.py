"""A command beside a cell, and an upload beside a write through the workspace, in one VM."""

import os
import tempfile

import space_kernels
from tests.bench.measure import in_turns
from tests.bench.undo import timed

SIZE = 100
WRITE = f"""
with open("written", "wb") as file:
    for _ in range({SIZE}):
        file.write(block)
"""


def rows(host, plan):
    if host.lane == "process":  # which uses the real folder
        return
    with space_kernels.start("by-hand") as kernel, tempfile.NamedTemporaryFile() as source:
        if rounds := plan.rounds.get("exec"):
            sides = lambda: kernel.exec(["true"]), lambda: kernel.run("pass")
            samples = in_turns(rounds, *(lambda side=side: timed(side) for side in sides))
            yield plan.row("exec", 'exec(["true"])', *samples, against="a `pass` cell")
        if rounds := plan.rounds.get("upload"):
            source.write(os.urandom(10**6) * SIZE)
            source.flush()
            kernel.run("import os; block = os.urandom(10**6)")
            sides = lambda: kernel.files.upload(source.name, "/tmp/up"), lambda: kernel.run(WRITE)
            samples = in_turns(rounds, *(lambda side=side: timed(side) for side in sides))
            work = f"Upload {SIZE} MB to the guest's disk"
            yield plan.row("upload", work, *samples, against="a cell's write to the workspace")
