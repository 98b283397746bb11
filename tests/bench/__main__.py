"""Usage: python -m tests.bench --lane LANE [--rounds N] [SUITE...]"""

import argparse
import contextlib
import importlib
import json
import os
import tempfile

from space_kernels.vmm.host import cpu
from tests.bench.measure import as_line
from tests.support.cache import RESULTS
from tests.support.host import VCPUS, running_host

SUITES = ["latency", "snapshots", "files", "proxy"]
PROFILES = f"""
[profiles.python]
{VCPUS}

[profiles.unpooled]
{VCPUS}
pool = 0

[profiles.by-hand]  # so that no snapshot begins in the middle of a measurement
{VCPUS}
pool = 0
checkpoint_every = "off"
"""

parser = argparse.ArgumentParser()
parser.add_argument("--lane", choices=["process", "qemu", "firecracker"], required=True)
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("suites", nargs="*", default=SUITES)
options = parser.parse_args()

machine = "the emulated KVM test host" if os.environ.get("SPACE_TEST_HOST") else cpu()["model name"]
print(f"Lane {options.lane}, on {machine}, {os.cpu_count()} cores")
rows = []
with (
    running_host(options.lane, PROFILES) as host,
    tempfile.TemporaryDirectory() as folder,
    contextlib.chdir(folder),
):
    for suite in options.suites:
        for row in importlib.import_module(f"tests.bench.{suite}").rows(host, options.rounds):
            print(" ", as_line(row), flush=True)
            rows.append(row)
RESULTS.mkdir(parents=True, exist_ok=True)
report = {"lane": options.lane, "machine": machine, "rows": rows}
(RESULTS / f"bench-{options.lane}.json").write_text(json.dumps(report, indent=1))
