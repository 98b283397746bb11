"""What a daemon holds, counted from outside, and what it has used."""

import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.host import is_helper
from tests.support.proc import links_in

MIB = 2**20
# SQLite's pages and the allocator's arenas are reused, not given back.
DISK_SLACK, MEMORY_SLACK = MIB // 4, 24 * MIB
OBJECT_SLACK = 200  # one kernel is several hundred


@dataclass(frozen=True)
class Census:
    descriptors: Counter
    processes: int
    namespaces: int
    files: set
    disk: int
    objects: int
    memory: int

    def growth_since(self, before):
        """Empty when all is back where it began."""
        grown = {
            "descriptors": self.descriptors - before.descriptors,
            "processes": max(0, self.processes - before.processes),
            "namespaces": max(0, self.namespaces - before.namespaces),
            "files": self.files - before.files,
            "disk": max(0, self.disk - before.disk - DISK_SLACK),
            "objects": max(0, self.objects - before.objects - OBJECT_SLACK),
            "memory": max(0, self.memory - before.memory - MEMORY_SLACK),
        }
        return {name: amount for name, amount in grown.items() if amount}


def daemon_of(host):
    return psutil.Process(host.daemon.pid)


def _kind(target):
    return re.sub(r"\[\d+\]|/vms/\w+", "", target)


def processes_in(home):
    """By folder and not by parent: a VM that outlived its daemon has no parent of ours."""
    every = psutil.process_iter(["cwd"])
    return [each for each in every if Path(each.info["cwd"] or "/").is_relative_to(home / "state")]


def take_census(host):
    assert host.leftovers() == []  # which also waits for the pools
    host.client.call("snapshots")  # and this, for any clean-up
    objects, daemon = host.client.call("count_objects"), daemon_of(host)
    helpers = [each for each in daemon.children() if is_helper(each)]
    processes = [daemon, *helpers, *processes_in(host.home)]
    targets = [target for each in (daemon, *helpers) for target in links_in(f"/proc/{each.pid}/fd")]
    namespaces = {target for target in targets if re.match(r"(net|user|mnt):", target)}
    namespaces.update(*(links_in(f"/proc/{each.pid}/ns") for each in processes))
    pooled = set(host.paths.vms.iterdir())
    stored = [
        path
        for folder in (host.paths.state, host.home / "store")
        for path in folder.rglob("*")
        if path != host.paths.log and not pooled & {path, *path.parents} and not path.is_dir()
    ]
    return Census(
        Counter(map(_kind, targets)),
        len(processes),
        len(namespaces),
        {path for path in stored if not path.name.startswith("records.sqlite")},
        sum(path.lstat().st_blocks * 512 for path in stored),
        objects,
        daemon.memory_info().rss,
    )


def cpu_seconds(process):
    """Of all its threads, to the nanosecond: the clock that `clock_getcpuclockid` would give."""
    return time.clock_gettime(~process.pid << 3 | 2)


def wake_ups(process):
    statuses = (task / "status" for task in Path(f"/proc/{process.pid}/task").iterdir())
    counts = (re.findall(r"ctxt_switches:\s+(\d+)", each.read_text()) for each in statuses)
    return sum(int(count) for found in counts for count in found)
