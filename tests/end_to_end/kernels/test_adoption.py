"""A daemon that is killed costs its kernels nothing."""

import subprocess
import sys

import pytest

from tests.support.events import wait_for_exit
from tests.support.notebook import attach

WAITING_CELL = """
import os, time
print('a', flush=True)
while not os.path.exists('go'): time.sleep(0.05)
print('b')
"""
CLIENT = """
import sys, jupyter_client
manager = jupyter_client.KernelManager(kernel_name="space-small")
manager.start_kernel()
print(manager.kernel_id, flush=True)
sys.stdin.read()
"""


def replace_daemon(host):
    host.daemon.kill()
    host.daemon.wait()
    host.start_daemon()


def test_a_cell_in_flight_finishes_in_the_same_vm(host, start, tmp_path):
    notebook = start("small")
    notebook.run("x = 41")
    vm = host.describe(notebook.id)["pid"]
    request = notebook.submit(WAITING_CELL)
    notebook.wait_for_output("a")

    replace_daemon(host)
    notebook.wait_for("iopub_welcome")
    (tmp_path / "go").touch()

    result = notebook.finish(request)
    assert (result.stdout, result.error) == ("b\n", None)
    assert notebook.manager.is_alive()
    assert host.describe(notebook.id)["pid"] == vm
    if host.lane != "process":
        host.do("suspend", notebook)
    assert notebook.value("x + 1") == 42


@pytest.mark.slow("firecracker")
def test_an_adopted_kernel_still_ends_with_its_client(host, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLIENT], cwd=tmp_path, **pipes) as client:
        kernel = client.stdout.readline().strip()
        vm = host.describe(kernel)["pid"]
        replace_daemon(host)
        assert host.describe(kernel)["pid"] == vm
        client.kill()

    wait_for_exit(vm)


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_an_adopted_kernel_keeps_its_pause_its_rules_and_its_labels(host, start):
    notebook = start("small")
    notebook.run("x = 41")
    host.do("mark", notebook, lasting=True, labels={"path": "a.ipynb"})
    host.do("egress_rule", notebook, rule="blocked.test", allow=False)
    host.do("pause", notebook)

    replace_daemon(host)

    described = host.describe(notebook.id)
    assert (described["state"], described["labels"]) == ("paused", {"path": "a.ipynb"})
    with attach(host, notebook.id) as frontend:
        assert frontend.value("x + 1") == 42
        denied = frontend.attempt("import socket; socket.gethostbyname('blocked.test')")
        assert "denied by blocked.test" in denied.stderr


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_the_clients_next_call_starts_the_daemon_that_adopts_its_kernel(host, start):
    notebook = start("small")
    notebook.run("x = 41")
    vm = host.describe(notebook.id)["pid"]
    host.daemon.kill()
    host.daemon.wait()

    try:
        assert notebook.manager.is_alive()
        assert "It was not listening" not in host.paths.log.read_text()
        notebook.wait_for("iopub_welcome")
        assert (notebook.value("x + 1"), host.describe(notebook.id)["pid"]) == (42, vm)
        notebook.manager.shutdown_kernel(now=True)
    finally:  # the other tests need the daemon that has calls for faults
        host.stop_daemon()
        host.start_daemon()
