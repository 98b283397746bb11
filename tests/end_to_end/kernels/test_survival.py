"""Kernels outlive their daemon, their template and their host's uptime."""

import contextlib
import os
import signal

import pytest

import space_kernels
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

    assert host.state(notebook) == "suspended"
    assert notebook.manager.is_alive()  # which attaches again, and so wakes it
    notebook.wait_for("iopub_welcome")
    (tmp_path / "go").touch()
    result = notebook.finish(request)
    assert (result.stdout, result.error) == ("b\n", None)


@pytest.mark.slow("firecracker")
def test_a_cell_that_run_waits_for_finishes_after_a_daemon_stop(host, tmp_path):
    def restart_daemon(output):
        if not (tmp_path / "go").exists():
            host.stop_daemon()
            host.start_daemon()
            (tmp_path / "go").touch()

    code = "import os\nprint('a', flush=True)\nwhile not os.path.exists('go'): pass\nprint('b')"
    with space_kernels.start("small", cwd=tmp_path) as kernel:
        result = kernel.run(code, on_output=restart_daemon)

    assert (result.text, result.error) == ("a\nb\n", None)


@pytest.mark.slow("firecracker")
def test_a_vm_that_was_stored_as_it_crashed_comes_back_from_the_snapshot_before(host, start):
    notebook = start("small")
    notebook.run("x = 1")
    host.do("checkpoint", notebook)
    request = notebook.submit("x = 2; print('a', flush=True); import time; time.sleep(999)")
    notebook.wait_for_output("a")
    for call in ("pause", "crash_when_resumed", "suspend", "resume"):
        host.do(call, notebook)

    assert notebook.finish(request).error == "KernelRewound"
    result = notebook.run("print(x)")
    assert (result.stdout, "was crashing" in result.stderr) == ("1\n", True)


def test_a_typo_in_the_config_or_a_full_store_costs_nothing_when_the_host_shuts_down(host, start):
    def shut_down():
        host.daemon.terminate()
        status = host.daemon.wait()
        host.start_daemon()
        assert notebook.manager.is_alive()
        notebook.wait_for("iopub_welcome")
        return status

    notebook = start("small")
    notebook.run("x = 41")
    vm, good = host.describe(notebook.id)["pid"], host.paths.config_file.read_text()
    host.client.call("fill_disk", full=True)
    assert shut_down() != 0
    assert f"Kernel {notebook.id} could not be suspended" in host.paths.log.read_text()
    assert "Traceback" not in host.paths.log.read_text()
    assert host.describe(notebook.id)["pid"] == vm

    host.paths.config_file.write_text('memroy = "2g"\n' + good)
    try:
        assert shut_down() == 0
        assert "memroy" in host.cli("ps").stderr
        result = notebook.run("print(x + 1)")
    finally:
        host.paths.config_file.write_text(good)
    assert (result.stdout, result.stderr) == ("42\n", "")


@pytest.mark.slow("firecracker")
def test_a_kernel_in_a_folder_whose_name_is_not_utf8_is_saved_and_woken(host, start, tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    notebook = start("small", cwd=str(folder))
    notebook.run("x = 41")
    host.stop_daemon()
    host.start_daemon()
    assert notebook.manager.is_alive()
    notebook.wait_for("iopub_welcome")

    assert notebook.value("open('result', 'w').write(str(x + 1))") == 2
    assert (folder / "result").read_text() == "42"


@pytest.mark.parametrize("end", ["import ctypes; ctypes.string_at(0)", "exit()"])
@pytest.mark.slow("firecracker")
def test_a_kernel_whose_process_has_ended_says_so_and_is_rolled_back(host, tmp_path, end):
    with space_kernels.start("small", cwd=tmp_path) as kernel:
        kernel.run("x = 41")
        before = kernel.checkpoint()
        with contextlib.closing(host.client.open("watch")) as watch:
            watch.result()
            kernel.run(end)
            assert watch.line() == {"kernel": kernel.id, "action": "exited", "state": "exited"}
        assert kernel.state() == "exited"

        kernel.rollback(before)

        assert (kernel.state(), kernel.run("x + 1").text) == ("running", "42")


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
