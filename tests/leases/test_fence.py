import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from space_kernels.leases.fence import Fence
from space_kernels.leases.lease import now

DAEMON = """
import sys
from space_kernels.leases.fence import Fence
from space_kernels.leases.lease import now
fence = Fence()
fence.allow(int(sys.argv[1]), now() + 3600)
print(flush=True)
input()
fence.allow(int(sys.argv[1]), now() + 0.2)
print(flush=True)
input()
"""


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def vmm():
    with running("sleep", "3600") as process:
        yield process.pid


@pytest.fixture
def daemon(vmm):
    with running(sys.executable, "-c", DAEMON, str(vmm)) as process:
        process.stdout.readline()
        yield process


@pytest.fixture
def fence():
    with contextlib.closing(Fence()) as fence:
        yield fence


def next_change(pid):
    status = os.waitpid(pid, os.WUNTRACED | os.WCONTINUED)[1]
    return "stopped" if os.WIFSTOPPED(status) else os.WIFCONTINUED(status) and "continued"


def test_a_process_is_stopped_when_its_time_is_up_and_continued_when_it_gets_more(fence, vmm):
    deadline = now() + 0.2
    fence.allow(vmm, deadline)
    assert (next_change(vmm), now() >= deadline) == ("stopped", True)

    fence.allow(vmm, now() + 3600)
    assert next_change(vmm) == "continued"

    fence.allow(vmm, now() - 1)
    assert next_change(vmm) == "stopped"
    fence.lift(vmm)
    assert next_change(vmm) == "continued"


def test_a_fence_that_died_is_replaced(fence, vmm):
    before = set(psutil.Process().children())
    fence.allow(vmm, now() + 3600)
    [child] = set(psutil.Process().children()) - before
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)

    fence.allow(vmm, now())

    assert next_change(vmm) == "stopped"


def test_a_hung_daemon_cannot_keep_it_running(daemon, vmm):
    daemon.stdin.write(b"\n")
    daemon.stdin.flush()
    daemon.stdout.readline()
    daemon.send_signal(signal.SIGSTOP)

    assert next_change(vmm) == "stopped"


def test_it_is_stopped_at_once_even_if_the_daemon_and_the_fence_are_killed_together(daemon, vmm):
    [fence] = psutil.Process(daemon.pid).children()
    fence.kill()
    daemon.kill()

    assert next_change(vmm) == "stopped"
