"""A kernel's memory through snapshots that store what changed, and resumes that load on demand."""

import contextlib
import os
import random

import pytest

from space_kernels.base.units import MIB
from tests.end_to_end.kernels.test_adoption import replace_daemon
from tests.support.events import poll_until
from tests.support.notebook import attach
from tests.support.pager import kill_servers
from tests.support.proc import anonymous_memory

pytestmark = pytest.mark.vm

# Runs in the guest and here. Blocks are made, freed, zeroed, and changed in a few places.
MODEL = """
import hashlib, random
blocks = {}
def change(seed):
    chance = random.Random(seed)
    blocks[chance.randrange(12)] = bytearray(chance.randbytes(chance.choice([100, 2**16, 2**21])))
    for block in chance.sample([blocks[n] for n in sorted(blocks)], min(3, len(blocks))):
        start, size = chance.randrange(len(block)), chance.choice([1, 9000])
        block[start : start + size] = bytes([chance.choice([0, seed % 256])]) * size
    blocks.pop(chance.randrange(40), None)
def checksum():
    return hashlib.md5(b"".join(blocks[n] for n in sorted(blocks))).hexdigest()
"""


def expected(changes):
    model = {}
    exec(MODEL, model)
    for seed in changes:
        model["change"](seed)
    return model["checksum"]()


@pytest.mark.slow("firecracker")
def test_all_data_is_whole_through_fifty_snapshots_resumes_rollbacks_and_forks(host, start):
    chance, kernel = random.Random(1), start("small")
    kernel.run(MODEL)
    operations = ["checkpoint", "suspend", "rollback", "checkpoint", "fork"] * 10
    chance.shuffle(operations)
    changes, snapshots = [], {host.do("checkpoint", kernel)["id"]: []}

    for step, operation in enumerate(operations):
        kernel.run(f"change({step})")
        changes = [*changes, step]
        if operation == "checkpoint":
            snapshots[host.do("checkpoint", kernel, name=str(step))["id"]] = changes
        elif operation == "suspend":
            host.do("suspend", kernel)
        elif operation == "rollback":
            host.do("rollback", kernel, snapshot=(target := chance.choice([*snapshots])))
            changes = snapshots[target]
        else:
            (id,) = host.do("fork", kernel)
            with attach(host, id) as fork:
                fork.run("change(999)")
                host.client.call("checkpoint", kernel=id)
                assert fork.value("checksum()") == expected([*changes, 999]), step
        if chance.random() < 0.7:  # or else the next snapshot finds most pages untouched
            assert kernel.value("checksum()") == expected(changes), step

    assert kernel.value("checksum()") == expected(changes)


def test_a_checkpoint_after_a_small_change_stores_little(host, start):
    notebook = start("small")
    notebook.run("import os; x, data = 0, os.urandom(2**24)")
    host.do("checkpoint", notebook)

    notebook.run("x += 1")

    assert host.do("checkpoint", notebook)["stored"] < 4e6


def test_freed_memory_goes_back_to_the_host_and_out_of_snapshots(host, start):
    notebook, size = start("small"), 96 * MIB
    notebook.run(f"import os; kept, data = os.urandom(2**20), b'x' * {size}; copy = kept.hex()")
    pid, full = host.describe(notebook.id)["pid"], host.do("checkpoint", notebook)["id"]
    held = anonymous_memory(pid)
    templates = {file: file.stat().st_mtime_ns for file in host.paths.templates.glob("*/memory")}

    notebook.run("del data")

    poll_until(lambda: anonymous_memory(pid) < held - 0.7 * size)
    later = host.do("checkpoint", notebook)["id"]
    before, after = (host.do("memory_in", notebook, snapshot=each) for each in (full, later))
    assert after < before - 0.7 * size
    assert templates and templates == {file: file.stat().st_mtime_ns for file in templates}
    host.do("rollback", notebook, snapshot=later)  # whose balloon was most likely still full
    assert notebook.value(f"len(b'y' * {size}), kept.hex() == copy") == (size, True)


@pytest.mark.slow
def test_what_is_freed_in_two_steps_goes_back_whichever_cpu_freed_it(host, start):
    notebook, size = start("python"), 250 * MIB
    notebook.run("import time")
    pid = host.describe(notebook.id)["pid"]
    empty = anonymous_memory(pid)

    # The agent looks every ten seconds, so it learns of each half at another look.
    notebook.run(f"a, b = b'a' * {size}, b'b' * {size}; del a; time.sleep(10); del b")

    poll_until(lambda: anonymous_memory(pid) < empty + size / 4)


@contextlib.contextmanager
def damaged(file):
    good = file.read_bytes()
    file.write_bytes(good[:-1])
    try:
        yield
    finally:
        file.write_bytes(good)


@pytest.mark.lanes("firecracker")
def test_memory_comes_on_demand_through_kills_and_late_damage_costs_no_snapshot(host, start):
    notebook, chunks = start("small"), host.home / "store/chunks"
    host.do("checkpoint", notebook)
    # With no freed copy of it, so that a chunk which does not compress is part of `data`.
    notebook.run("import hashlib, os; x, data = 0, os.urandom(2**24)")
    digest = notebook.value("hashlib.md5(data).hexdigest()")
    earlier = set(chunks.iterdir())
    host.do("suspend", notebook)
    of_data = max(set(chunks.iterdir()) - earlier, key=os.path.getsize)
    assert of_data.stat().st_size > MIB

    with damaged(of_data):  # which also keeps the server from finishing
        notebook.run("x += 1")
        vm = host.describe(notebook.id)["pid"]
        for replace in (lambda: None, lambda: replace_daemon(host)):
            replace()
            assert kill_servers(host) == 1
            notebook.run("x += 1")
        assert (notebook.value("x"), host.describe(notebook.id)["pid"]) == (3, vm)

        refused = notebook.attempt("hashlib.md5(data)").reply["content"]

        assert f"{of_data} is damaged" in refused["evalue"]
    assert notebook.value("x, hashlib.md5(data).hexdigest()") == (0, digest)
