"""Kernels outlive their daemon, their template and their host's uptime."""

import contextlib
import os
import signal

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.base import programs
from tests.support.notebook import Notebook, attach

pytestmark = pytest.mark.vm


@pytest.mark.slow("firecracker")
def test_a_stopped_daemon_suspends_a_running_cell_which_the_next_one_finishes(
    host, start, tmp_path
):
    notebook = start("small")
    request = notebook.submit(
        "import os\nprint('a', flush=True)\nwhile not os.path.exists('go'): pass\nprint('b')"
    )
    notebook.wait_for_output("a")

    host.stop_daemon()
    host.start_daemon()

    assert notebook.manager.is_alive()
    assert host.state(notebook) == "suspended"
    notebook.wait_for("iopub_welcome")
    (tmp_path / "go").touch()
    host.do("resume", notebook)
    result = notebook.finish(request)
    assert (result.stdout, result.error) == ("b\n", None)


@pytest.mark.slow("firecracker")
def test_after_a_power_cut_a_kernel_comes_back_without_its_template_or_image(host, start, tmp_path):
    notebook = start("small")
    notebook.run("x = 'saved'")
    host.do("checkpoint", notebook)
    request = notebook.submit(
        "x = 'lost'; print('started', flush=True); import time; time.sleep(999)"
    )
    notebook.wait_for_output("started")

    vm = host.describe(notebook.id)["pid"]
    host.daemon.kill()
    host.daemon.wait()
    os.kill(vm, signal.SIGKILL)
    with contextlib.ExitStack() as stack:
        for folder in (host.paths.templates, host.paths.images):
            stack.callback(folder.rename(folder.with_suffix(".away")).rename, folder)
        host.start_daemon()

        assert notebook.finish(request).error == "KernelRewound"
        with contextlib.closing(Notebook("small", kernel_id=notebook.id)) as reopened:
            after = reopened.run("print(x)")
    assert after.stdout == "saved\n"
    assert "Its daemon or its host stopped" in after.stderr


@pytest.mark.slow("firecracker")
def test_an_incompatible_host_keeps_the_snapshot_and_exports_the_guests_files(
    host, start, tmp_path
):
    notebook = start("small")
    notebook.run("open('/root/result', 'w').write('precious')")
    host.do("suspend", notebook)

    with host.pretending(cpu="Another Maker's CPU"):
        with pytest.raises(SpaceKernelsError, match='this host has "Another Maker\'s CPU"'):
            host.do("resume", notebook)
        with pytest.raises(SpaceKernelsError, match="CPU model"):
            notebook.manager.restart_kernel(now=True)
        (snapshot,) = host.do("snapshots", notebook)
        assert host.cli("export-disk", snapshot["id"], tmp_path / "disk").returncode == 0

    read = host.run(programs.require("debugfs"), "-R", "cat /root/root/result", tmp_path / "disk")
    assert read.stdout == "precious"
    host.do("stop", notebook)


@pytest.mark.slow("qemu", "firecracker")
def test_a_daemon_killed_at_each_step_of_a_snapshot_or_clean_up_loses_no_listed_snapshot(
    host, start
):
    kernel = start("small")
    kernel.run("x = 41")
    host.do("checkpoint", kernel, name="first")
    restored = set()

    for step in range(100):
        (fork,) = host.do("fork", kernel, snapshot="first")
        host.client.call("snapshots")  # waits for any clean-up
        host.client.call("die_at", step=step)
        try:
            host.client.call("checkpoint", kernel=fork)
            host.client.call("stop", kernel=fork)
            host.client.call("snapshots")
            host.client.call("die_at", step=-1)
            break
        except SpaceKernelsError:
            host.daemon.wait()
        host.start_daemon()
        for each in host.client.call("snapshots"):
            if each["kernel"] in (kernel.id, fork) and each["id"] not in restored:
                (proof,) = host.client.call("fork", kernel=each["kernel"], snapshot=each["id"])
                with attach(host, proof) as guest:
                    assert guest.value("x + 1") == 42
                restored.add(each["id"])
        with contextlib.suppress(SpaceKernelsError):
            host.client.call("stop", kernel=fork)

    assert 4 < step < 99
    assert kernel.manager.is_alive()
    assert kernel.value("x + 1") == 42


@pytest.mark.slow("firecracker")
def test_a_restart_that_fails_keeps_the_kernels_snapshot(host, start):
    notebook = start("small")
    notebook.run("x = 41")
    host.do("checkpoint", notebook)
    notebook.run("import ipykernel; open(ipykernel.__file__, 'w').write('raise SystemExit(3)')")

    with pytest.raises(SpaceKernelsError, match="exited with status 3"):
        notebook.manager.restart_kernel(now=True)

    assert host.state(notebook) == "suspended"
    with attach(host, notebook.id) as rescued:
        assert rescued.value("x + 1") == 42
