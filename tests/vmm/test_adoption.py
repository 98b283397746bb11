"""A VM outlives a killed daemon, and the next one takes it over."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from space_kernels.daemon.vm.adoption import adopt_vm
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.netns import layout
from space_kernels.vmm.process import Process, end_recorded_process
from tests.support.cache import REPOSITORY
from tests.vmm.bare import evaluate, paths_beside, small_template

CONNECT = f"__import__('socket').create_connection(('{layout.GATEWAY_ADDRESS}', 1))"
DAEMON = """if True:
    import os, pathlib, sys
    from space_kernels.vmm.process import spawn
    print(spawn([sys.executable, "-c", sys.argv[1]], pathlib.Path(sys.argv[2])).pid, flush=True)
    os.kill(os.getpid(), 9)
"""
FLOODS_WHEN_ORPHANED = """if True:
    import os, signal
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    open("orphaned").close()
    written = 0
    for _ in range(10_000):
        try:
            written += os.write(1, b"a flood\\n" * 128)
        except BlockingIOError:
            pass
    with open("written", "w") as file:
        file.write(str(written))
    signal.pause()
"""


@pytest.fixture
def orphan(tmp_path):
    for name in ("orphaned", "written"):
        os.mkfifo(tmp_path / name)
    command = [sys.executable, "-c", DAEMON, FLOODS_WHEN_ORPHANED, tmp_path]
    pid = int(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    handle = os.pidfd_open(pid)
    yield pid
    if is_alive(pid):
        signal.pidfd_send_signal(handle, signal.SIGKILL)
    os.close(handle)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_orphan_survives_its_own_console_flood_and_is_adopted(orphan, tmp_path):
    (tmp_path / "orphaned").write_text("")
    assert 0 < int((tmp_path / "written").read_text()) <= 2**16

    async def adopt_and_end():
        process = Process.adopt(tmp_path)
        assert process.pid == orphan
        assert "a flood" in process.console_tail()
        await process.kill()
        assert Process.adopt(tmp_path) is None

    asyncio.run(adopt_and_end())
    assert not is_alive(orphan)


def test_a_process_that_only_has_the_recorded_pid_is_left_alone(orphan, tmp_path):
    pid, started, boot = (tmp_path / "pid").read_text().split(" ")
    (tmp_path / "pid").write_text(f"{pid} {int(started) - 1} {boot}")

    assert Process.adopt(tmp_path) is None
    end_recorded_process(tmp_path)
    assert is_alive(orphan)


def test_a_process_whose_daemon_died_before_recording_it_is_still_ended(orphan, tmp_path):
    (tmp_path / "pid").unlink()

    end_recorded_process(tmp_path)

    assert not is_alive(orphan)


@pytest.mark.vm
@pytest.mark.parametrize(
    ("kind", "moment"),
    [
        pytest.param("own", "running", marks=pytest.mark.slow),
        pytest.param("own", "capturing", marks=pytest.mark.slow("firecracker")),
        pytest.param("system", "capturing", marks=pytest.mark.slow),
    ],
)
def test_a_vm_is_adopted_as_it_was_left_and_its_next_capture_is_whole(host, tmp_path, kind, moment):
    paths = paths_beside(host.home, tmp_path, system=kind == "system")
    command = [sys.executable, "-m", "tests.vmm.bare", host.home, tmp_path, kind, moment]
    assert subprocess.call(command, cwd=REPOSITORY) == -signal.SIGKILL
    (folder,) = paths.vms.iterdir()

    async def adopt():
        async with small_template(paths) as template:
            vm, namespace = await adopt_vm(folder, template.vmm, template.shape, template.networks)
            assert await vm.is_paused() == (moment == "capturing")
            if moment == "capturing":
                await vm.resume()
            sandbox = Sandbox(vm, namespace)
            try:
                assert await evaluate(sandbox, "x + 1") == "42"
                await evaluate(sandbox, CONNECT)
                (await asyncio.get_running_loop().sock_accept(namespace.listener))[0].close()
                sandbox.connection.close()
                await vm.pause()
                await vm.capture()
                assert not vm.complete_capture()
                assert os.fstat(vm.captured.memory.fd).st_size == template.shape.memory
                assert os.fstat(vm.captured.state.fd).st_size
            finally:
                await sandbox.destroy()

    try:
        asyncio.run(adopt())
    finally:
        end_recorded_process(folder)
