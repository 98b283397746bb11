"""The daemon's own life."""

import asyncio
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from space_kernels import SpaceKernelsError
from space_kernels.base.paths import Paths, private_folder
from space_kernels.daemon.api.idle_exit import IdleExit
from space_kernels.daemon.users.kernels import resolve_id
from tests.support.events import wait_for_exit
from tests.support.host import Host, running_host
from tests.support.notebook import Notebook


@pytest.fixture
def idle_host():
    with contextlib.closing(Host("process")) as host, host.activated():
        yield host


def test_clients_that_race_start_one_daemon_between_them(idle_host):
    with ThreadPoolExecutor(4) as threads:
        pids = set(threads.map(lambda _: idle_host.client.call("status")["pid"], range(4)))

    assert pids == {idle_host.cli_json("daemon", "status")["pid"]}
    assert "already running" in idle_host.cli("daemon", "run").stderr
    assert idle_host.cli("daemon", "stop").returncode == 0
    assert idle_host.cli("daemon", "status").returncode == 3
    wait_for_exit(pids.pop())


def test_a_home_too_long_for_a_socket_address_works(idle_host):
    env = idle_host.env | {"SPACE_KERNELS_HOME": "long" * 30}

    listed = idle_host.cli("ps", "--json", env=env)
    idle_host.cli("daemon", "stop", env=env)

    assert listed.stdout == "[]\n"
    assert not Paths.under(idle_host.home / ("long" * 30)).sockets.exists()


def test_a_new_daemon_clears_a_vm_that_it_has_no_note_of():
    with running_host("process") as host, contextlib.closing(Notebook("small")) as notebook:
        vm = host.describe(notebook.id)["pid"]
        os.kill(host.daemon.pid, signal.SIGKILL)
        host.daemon.wait()
        (note,) = host.paths.running.iterdir()
        note.write_bytes(b"damaged")
        assert psutil.pid_exists(vm)

        host.start_daemon()

        wait_for_exit(vm)
        assert host.leftovers() == []
        assert not notebook.manager.is_alive()
        notebook.manager.restart_kernel(now=True)
        assert notebook.manager.is_alive()


def test_an_idle_daemon_finishes_but_not_during_a_call():
    async def scene():
        idle_exit = IdleExit(idle_seconds=1e-9)
        with idle_exit.during_call():
            await IdleExit(idle_seconds=1e-3).finished.wait()
            assert not idle_exit.finished.is_set()
        await idle_exit.finished.wait()

    asyncio.run(scene())


def test_a_kernel_is_found_by_its_id_or_a_unique_prefix():
    ids = ["ab", "abc", "xyz"]

    assert (resolve_id("x", ids), resolve_id("ab", ids)) == ("xyz", "ab")
    with pytest.raises(SpaceKernelsError, match="matches 2 kernels"):
        resolve_id("a", ids)
    with pytest.raises(SpaceKernelsError, match="No kernel"):
        resolve_id("", ["only"])


def test_a_folder_that_belongs_to_another_user_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)

    with pytest.raises(SpaceKernelsError, match="belongs to another user"):
        private_folder(tmp_path)
