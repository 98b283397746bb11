"""Who ends a kernel, what it may do, and its snapshots, through the Python interface."""

import asyncio
import contextlib
import subprocess
import sys

import pytest

import space_kernels
from space_kernels import BadInput, NotFound, NotPermitted, SpaceKernelsError
from tests.support.cache import REPOSITORY
from tests.support.events import wait_for_exit
from tests.support.host import SMALL

not_on_firecracker = pytest.mark.slow("firecracker")
not_in_vms = pytest.mark.slow("qemu", "firecracker")


def ids(host):
    return {each["id"] for each in host.client.call("list")}


@pytest.mark.vm
@not_on_firecracker
def test_a_kernel_is_rolled_back_and_forked(host, begin):
    kernel = begin("small")
    kernel.run("x = 41")
    before = kernel.checkpoint("before")
    kernel.run("x = 0")
    kernel.rollback(before)

    with kernel.fork()[0] as fork:
        assert fork.run("x += 1; x").text == "42"
    assert kernel.run("x").text == "41"
    assert kernel.snapshots()[0] == before
    assert fork.id not in ids(host)


@pytest.mark.vm
@not_on_firecracker
def test_a_detached_kernel_is_woken_from_another_process(host, begin):
    kernel = begin("small")
    kernel.run("x = 41")
    kernel.pause()
    assert kernel.state() == "paused"
    kernel.suspend()
    code = f"import space_kernels as s; print(s.attach({kernel.detach()!r}).run('x + 1').text)"

    with space_kernels.attach(kernel.id) as attached:
        assert attached.state() == "suspended"
    assert host.run(sys.executable, "-c", code).stdout == "42\n"
    assert kernel.id in ids(host)


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_rollback_can_be_undone_and_ends_a_running_cell(begin):
    kernel = begin("small")
    kernel.run("x = 1")
    kernel.checkpoint("one")
    kernel.run("x = 2")
    kernel.rollback(kernel.rollback("one"))
    assert kernel.run("x").text == "2"

    spin = "print(flush=True)\nwhile True: pass"
    result = kernel.run(spin, on_output=lambda out: "text" in out and kernel.rollback("one"))

    assert result.error.name == "KernelRewound"
    assert kernel.run("x").text == "1"
    space_kernels.attach(kernel.id).rollback("one")
    assert "A rollback was asked for" in kernel.run("x").text


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_forks_end_with_their_client_unless_asked_to_last(host, begin):
    parent = begin("small")
    code = f"""
import space_kernels, sys
parent = space_kernels.attach({parent.id!r})
forks = parent.fork() + parent.fork(lasting=True)
print(*(fork.id for fork in forks), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as client:
        brief, lasting = client.stdout.readline().split()
        vm = host.describe(brief)["pid"]
        client.kill()
    wait_for_exit(vm)

    fork = space_kernels.attach(lasting)
    assert fork.run("6 * 7").text == "42"
    fork.stop()
    assert ids(host) & {brief, lasting} == set()


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_handle_carries_on_with_the_next_daemon(host, begin):
    kernel = begin("small")
    kernel.run("x = 41")
    host.stop_daemon()
    host.start_daemon()

    assert kernel.run("x + 1").text == "42"
    assert host.describe(kernel.id)["attached"]


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_fork_that_is_cancelled_leaves_no_kernel(host, begin):
    async def main():
        kernel = await space_kernels.async_attach(parent.id)
        forking = asyncio.create_task(kernel.fork(2))
        await asyncio.sleep(0)
        forking.cancel()
        await asyncio.wait([forking])

    parent = begin("small")
    before = ids(host)
    asyncio.run(main())

    assert ids(host) == before and parent.snapshots()


@pytest.mark.vm
@not_on_firecracker
def test_a_fork_whose_caller_has_gone_is_ended(host, begin):
    parent = begin("small")
    before = ids(host)
    with contextlib.closing(host.client.open("watch")) as news:
        news.result()
        with contextlib.closing(host.client.open("fork", kernel=parent.id)):
            while news.line()["action"] != "checkpointed":
                pass
        while news.line()["action"] != "stopped":
            pass

    assert ids(host) == before


@pytest.mark.vm
@not_on_firecracker
def test_the_example_keeps_the_fork_that_passes(host, tmp_path):
    before = ids(host)
    done = host.run(sys.executable, REPOSITORY / "examples/three_forks.py", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [
        "average the middle two: passed",
        "kept: ([7, 1, 4, 2], 3.0)",
        "sort in place: AssertionError",
        "take the mean: AssertionError",
    ]
    assert ids(host) == before


@pytest.mark.native
def test_the_example_applies_the_draft_that_passes(host, tmp_path):
    done = host.run(sys.executable, REPOSITORY / "examples/three_drafts.py", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    *verdicts, applied, _, line = done.stdout.splitlines()
    assert sorted(verdicts) == [
        "sort first: failed",
        "take the mean: failed",
        "use statistics: passed",
    ]
    assert (applied, "statistics" in line) == ("applied: ['stats.py']", True)


@not_in_vms
def test_closing_ends_only_a_kernel_that_the_handle_started(host, kernel):
    kernel.run("x = 41")
    with space_kernels.attach(kernel.id) as attached:
        attached.run("x += 1")
    assert kernel.run("x").text == "42"

    kernel.close()
    kernel.close()

    assert kernel.id not in ids(host)
    with pytest.raises(SpaceKernelsError, match="is closed"):
        kernel.run("x")
    with pytest.raises(NotFound):
        space_kernels.attach(kernel.id)


@not_in_vms
def test_a_lasting_kernel_outlives_its_handle(begin):
    with begin(lasting=True) as kernel:
        kernel.run("x = 41")

    assert space_kernels.attach(kernel.id).run("x").text == "41"


@not_in_vms
@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"allow": ["a.test"]}, NotPermitted),
        ({"allow": "a.test"}, BadInput),
        ({"deny": ["a..test"]}, SpaceKernelsError),
        ({"workspace": "read-only"}, BadInput),
        ({"profile": "pyton"}, SpaceKernelsError),
        ({"profile": "reader", "workspace": "rw"}, NotPermitted),
    ],
)
def test_a_start_that_is_wider_than_its_profile_or_malformed_is_refused(
    host, begin, options, refusal
):
    before = ids(host)
    with host.also('[profiles.reader]\nworkspace = "ro"\npool = 0\n'), pytest.raises(refusal):
        begin(**options)

    assert ids(host) == before


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_limits_narrow_the_workspace_and_the_network_for_good(host, begin):
    fetch = "import urllib.request as u; u.urlopen('http://{}.test').status"
    with host.also(f'[profiles.wide]\n{SMALL}pool = 0\nallow = ["allowed.test", "twin.test"]\n'):
        kernel = begin("wide", allow=["allowed.test"], workspace="ro")

        assert kernel.run("open('a', 'w')").error.name == "OSError"
        assert kernel.run(fetch.format("allowed")).text == "200"
        assert "no rule allows it" in kernel.run(fetch.format("twin")).text
        with pytest.raises(NotPermitted):
            host.client.call("egress_rule", kernel=kernel.id, rule="twin.test", allow=True)
