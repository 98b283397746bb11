"""Measures one lane, and writes each suite's rows to .cache/results/ as soon as it has them."""

import argparse
import contextlib
import datetime
import json
import os
import tempfile

from space_kernels.base.revision import revision
from space_kernels.vmm.host import cpu
from tests.bench import (
    commands,
    credentials,
    files,
    latency,
    neighbours,
    proxy,
    restarts,
    resumes,
    snapshots,
    throughput,
    tracking,
    undo,
)
from tests.bench.measure import FEW_ROUNDS, SHORT, TARGETS, Plan, as_line
from tests.support.cache import RESULTS
from tests.support.host import VCPUS, running_host
from tests.support.notebook import Notebook

# The rows of one suite share their samples of the baseline.
SUITES = {
    ("hit", "miss", "memory"): latency.starts,
    ("nbclient",): latency.notebooks,
    ("plot",): latency.plots,
    ("restart",): restarts.rows,
    ("ten",): latency.ten_starts,
    ("round-trip",): throughput.round_trips,
    ("large-output", "many-messages"): throughput.outputs,
    ("fork",): snapshots.forks,
    ("resume", "resume-all", "resume-size"): resumes.resumes,
    ("rollback",): resumes.rollbacks,
    ("undo", "undo-cells", "undo-run-all"): undo.rows,
    ("disk",): resumes.disk_stalls,
    ("freed",): resumes.freed,
    ("stored",): resumes.stored,
    ("tracking",): tracking.rows,
    ("snapshots",): snapshots.rows,
    ("neighbours",): neighbours.rows,
    ("files", "read-first", "read-again", "small-files"): files.rows,
    ("exec", "upload"): commands.rows,
    ("proxy",): proxy.rows,
    ("credentials",): credentials.rows,
    ("idle",): latency.idle_starts,  # last, since its large pool stays
}
ROWS = [row for rows in SUITES for row in rows]


def read_options():
    parser = argparse.ArgumentParser("python -m tests.bench", description=__doc__)
    parser.add_argument("--lane", choices=["process", "qemu", "firecracker"], required=True)
    parser.add_argument("--rounds", type=int, default=20, help="samples of a row with a target")
    parser.add_argument("--idle", type=float, default=300, help="seconds that the idle row waits")
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW[=ROUNDS]",
        help=f"any of {', '.join(ROWS)}, `targets` for all that have one in this lane, "
        f"or `short` for {FEW_ROUNDS} samples of this lane's headlines. "
        "The default is `targets` and the rows that have no target in any lane.",
    )
    options = parser.parse_args()
    options.wanted, groups = {}, {"targets": TARGETS, "short": SHORT}
    for word in options.rows or ["targets", *(row for row in ROWS if row not in TARGETS)]:
        name, _, count = word.partition("=")
        if name not in (*ROWS, *groups) or not (count or "1").isdigit():
            parser.error(f"{word!r} is not ROW or ROW=ROUNDS. The rows are {', '.join(ROWS)}.")
        rounds = options.rounds if name in (*TARGETS, "targets") else FEW_ROUNDS
        for row, lanes in groups.get(name, {name: [options.lane]}).items():
            if options.lane in lanes:
                options.wanted[row] = int(count or rounds)
    return options


def profiles(plan):
    """The defaults, with a network policy. The process lane has no network and no snapshots."""
    common = 'checkpoint_every = "off"' if plan.lane == "process" else 'allow = ["allowed.test"]'
    by_hand = "" if plan.lane == "process" else 'checkpoint_every = "off"'
    return f"""
[profiles]
python = {{ {VCPUS}, {common} }}
unpooled = {{ {VCPUS}, {common}, pool = 0 }}
idle = {{ {VCPUS}, {common}, pool = {plan.rounds.get("idle", 0)} }}

[profiles.by-hand]  # so that no snapshot begins in the middle of a measurement
{VCPUS}
pool = 0
{by_hand}
"""


def check_that_all_is_switched_on(host):
    with contextlib.closing(Notebook("python")) as notebook:
        notebook.run("open('written', 'w').close()")
        assert os.path.exists("written")
        if host.lane != "process":
            notebook.run("import urllib.request as u; u.urlopen('http://allowed.test').close()")


def main():
    options = read_options()
    plan = Plan(options.lane, {row: n for row, n in options.wanted.items() if n}, options.idle)
    emulated = os.environ.get("SPACE_TEST_HOST")
    about = {
        "format": 1,
        "lane": plan.lane,
        "machine": "the emulated KVM test host" if emulated else cpu()["model name"],
        "cores": os.cpu_count(),
        "revision": revision(),
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
    print("Lane {lane}, on {machine}, {cores} cores".format(**about), flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    with (
        running_host(plan.lane, profiles(plan)) as host,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        check_that_all_is_switched_on(host)
        for names, suite in SUITES.items():
            if chosen := [name for name in names if name in plan.rounds]:
                rows = []
                for row in suite(host, plan):
                    print(" ", as_line(row), flush=True)
                    rows.append(row)
                report = RESULTS / f"bench-{plan.lane}-{'+'.join(chosen)}.json"
                report.write_text(json.dumps({**about, "rows": rows}, indent=1))


main()
