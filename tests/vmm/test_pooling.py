"""What keeps a pooled VM quick, and its making out of other kernels' way."""

import asyncio
import mmap
import os
from pathlib import Path

import pytest

from space_kernels.base.units import MIB
from space_kernels.vmm.process import Process
from space_kernels.vmm.working_set import WorkingSet
from tests.support.host import SMALL


def locked(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmLck:")[1].split()[0]) * 1024


def test_only_the_pages_that_a_process_touched_are_locked_and_only_until_closing(tmp_path):
    with (tmp_path / "memory").open("w+b") as file:
        file.truncate(64 * MIB)
        with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_RANDOM)
            memory[0] = memory[2 * mmap.PAGESIZE] = memory[40 * MIB] = 1
            pages = WorkingSet(os.getpid(), tmp_path / "memory")

    assert locked("self") == 4 * mmap.PAGESIZE
    pages.close()
    assert locked("self") == 0


def test_a_process_is_in_the_background_only_for_the_block(tmp_path):
    async def policies():
        process = Process(["/bin/sleep", "600"], tmp_path)
        try:
            with process.in_background():
                during = os.sched_getscheduler(process.pid)
            return during, os.sched_getscheduler(process.pid)
        finally:
            await process.kill()

    assert asyncio.run(policies()) == (os.SCHED_BATCH, os.SCHED_OTHER)


@pytest.mark.lanes("qemu", "firecracker")
@pytest.mark.slow("firecracker")
def test_a_full_pool_has_its_pages_locked_and_its_clones_at_full_priority(host):
    with host.also(f"[profiles.pooled]\n{SMALL}pool = 1\n"):
        host.client.call("prepare", profile="pooled")
        status = host.client.call("status")

        assert locked(status["pid"]) > 0
        (pid,) = status["pools"]["pooled"]["pids"]
        assert os.sched_getscheduler(pid) == os.SCHED_OTHER
