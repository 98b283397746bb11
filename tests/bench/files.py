"""The workspace beside the guest's own disk, both timed in one guest."""

import contextlib
import functools
import os
from pathlib import Path

from tests.bench.measure import in_turns
from tests.support.notebook import Notebook

GUEST = """
import os, shutil, time

def timed(work, folder, cold):
    if cold:
        os.sync()
        with open("/proc/sys/vm/drop_caches", "w") as caches:
            caches.write("1")
    started = time.perf_counter()
    work(folder)
    return time.perf_counter() - started

def write_large(folder):
    with open(f"{folder}/large", "wb") as file:
        for _ in range(200):
            file.write(block)
        os.fsync(file)

def read_large(folder):
    with open(f"{folder}/large", "rb") as file:
        while file.read(10**6):
            pass

def small_files(folder):
    folder = f"{folder}/{time.time()}"
    os.mkdir(folder)
    for number in range(2000):
        with open(f"{folder}/{number}", "wb") as file:
            file.write(block[:1000])
    for number in range(2000):
        with open(f"{folder}/{number}", "rb") as file:
            file.read()

block = os.urandom(10**6)
"""
WORK = {
    "files": ("write_large", "Write 200 MB"),
    "read-first": ("read_large", "Read 200 MB for the first time"),
    "read-again": ("read_large", "Read 200 MB again"),
    "small-files": ("small_files", "Write, then read, 2,000 files of 1 kB"),
}


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def rows(host, plan):
    if host.lane == "process":  # which uses the real folder
        return
    with contextlib.closing(Notebook("by-hand")) as notebook:
        notebook.run(GUEST)
        before = peak_mib(host.daemon.pid)
        folders = os.getcwd(), "/var/tmp"
        if "files" not in plan.rounds and plan.rounds.keys() & {"read-first", "read-again"}:
            notebook.run(f"for folder in {folders}: write_large(folder)")
        for name, (function, work) in WORK.items():
            if name in plan.rounds:
                cold = name != "read-again"
                sides = (
                    functools.partial(notebook.value, f"timed({function}, {folder!r}, {cold})")
                    for folder in folders
                )
                samples = in_turns(plan.rounds[name], *sides, warm_up=0 if cold else 1)
                yield plan.row(name, work, *samples, against="the guest's disk")
        after = peak_mib(host.daemon.pid)
        yield {"work": "The daemon's peak memory", "before_mib": before, "after_mib": after}
