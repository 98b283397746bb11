"""Kernels that outlive their client, and kernels that are given less than their profile."""

import contextlib

import psutil
import pytest

from space_kernels.errors import NotFound, NotPermitted
from tests.support.host import SMALL
from tests.support.notebook import attach

pytestmark = [pytest.mark.vm, pytest.mark.slow("firecracker")]


@contextlib.contextmanager
def watching(host):
    with contextlib.closing(host.client.open("watch")) as news:
        news.result()

        def wait_for(kernel, action):
            while (line := news.line())["kernel"] != kernel or line["action"] != action:
                pass

        yield wait_for


def test_a_lasting_kernel_finishes_its_cell_and_then_suspends(host, start, tmp_path):
    notebook = start("small", space={"lasting": True})
    notebook.submit(
        "import os\nprint('a', flush=True)\nwhile not os.path.exists('go'): pass\nx = 42"
    )
    notebook.wait_for_output("a")

    with watching(host) as wait_for:
        notebook.manager.provisioner.detach()
        assert host.state(notebook) == "running"
        (tmp_path / "go").touch()
        wait_for(notebook.id, "suspended")

    assert not host.describe(notebook.id)["busy"]
    with attach(host, notebook.id) as later:
        assert later.value("x") == 42


def test_a_cell_that_comes_as_a_left_kernel_is_being_suspended_finishes_first(host, start):
    notebook = start("small", space={"lasting": True})
    notebook.run("pass")
    vmm = psutil.Process(host.describe(notebook.id)["pid"])

    with watching(host) as wait_for:
        vmm.suspend()  # which holds the daemon at the flush before the snapshot
        notebook.manager.provisioner.detach()
        while host.describe(notebook.id)["attached"]:
            pass
        cell = notebook.submit("print(sum(range(10**7)))")
        while not host.describe(notebook.id)["busy"]:
            pass
        vmm.resume()
        wait_for(notebook.id, "suspended")

    assert not host.describe(notebook.id)["busy"]
    assert notebook.finish(cell).stdout == "49999995000000\n"
    host.do("stop", notebook)


def test_a_left_kernel_that_waits_for_input_is_suspended(host, start):
    notebook = start("small", space={"lasting": True})
    notebook.submit("input()", allow_stdin=True)
    notebook.client.get_stdin_msg(timeout=600)

    with watching(host) as wait_for:
        notebook.manager.provisioner.detach()
        wait_for(notebook.id, "suspended")
    host.do("stop", notebook)


def test_a_kernel_with_no_client_keeps_no_vm_after_a_crash_and_is_gone_after_an_exit(host, start):
    notebook = start("small")
    notebook.run("x = 41")
    crashing, exiting = host.do("fork", notebook, count=2)

    with watching(host) as wait_for:
        with attach(host, crashing) as fork:
            assert fork.attempt("import os; os._exit(3)").error == "KernelDied"
            wait_for(crashing, "suspended")
            assert fork.value("x") == 41
        with contextlib.suppress(NotFound), attach(host, exiting) as fork:
            fork.control("shutdown_request", {"restart": False})
            wait_for(exiting, "stopped")


def test_limits_bind_a_kernel_and_its_forks_for_good(host, start):
    wide = f'[profiles.wide]\n{SMALL}pool = 0\nallow = ["*.wide.test"]\n'
    with host.also(wide):
        with pytest.raises(NotPermitted, match="can only narrow it"):
            start("wide", space={"limits": {"allow": ["other.test"]}})
        notebook = start("wide", space={"limits": {"allow": ["a.wide.test"], "workspace": "ro"}})
        (fork,) = host.do("fork", notebook)

        for kernel in (notebook.id, fork):
            with pytest.raises(NotPermitted, match="started with limits"):
                host.client.call("egress_rule", kernel=kernel, rule="b.wide.test", allow=True)
        host.client.call("stop", kernel=fork)
        assert notebook.attempt("open('new', 'w')").error == "OSError"
        told = notebook.attempt("import socket; socket.gethostbyname('b.wide.test')").stderr
        assert "refused b.wide.test" in told and "egress allow" not in told
        (blocked, *_) = host.do("egress_decisions", notebook)
        assert (blocked["rule"], blocked["allowable"]) == ("b.wide.test", False)
