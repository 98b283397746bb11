"""The parts of a jail. tests/end_to_end/system/test_jail.py sees them around real kernels."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.base import programs
from space_kernels.base.units import MIB
from space_kernels.vmm import base, cgroups, jail
from space_kernels.vmm.process import Process, end_recorded_process
from space_kernels.vmm.qemu import confinement
from tests.support.cache import REPOSITORY
from tests.support.events import wait_for_exit

MOUNTS = "proc /proc proc rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n"


@pytest.mark.parametrize(
    ("own", "base"),
    [
        ("/", ""),
        ("/daemon", ""),
        ("/system.slice/a.service", "system.slice/a.service"),
        ("/system.slice/a.service/daemon", "system.slice/a.service"),
    ],
)
def test_vms_go_below_the_cgroup_that_the_first_daemon_was_started_in(own, base):
    assert cgroups.locate(MOUNTS, f"0::{own}\n").base == Path("/sys/fs/cgroup", base)


def test_cgroup_v1_will_not_do():
    assert not cgroups.locate("cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n", "1:cpu:/\n0::/\n")


def test_a_uid_is_free_only_if_no_vm_and_no_draft_has_it(monkeypatch):
    monkeypatch.setattr(jail, "UIDS", 3)
    folders = ["7000-ab_c", "draft-7002-x", "7001abcdef012345"]

    assert {jail.free_uid(7000, folders) for _ in range(20)} == {7001}
    with pytest.raises(SpaceKernelsError, match="in use"):
        jail.free_uid(7000, [*folders, "7001-z"])


def test_qemu_is_told_its_uid_in_the_words_of_its_release():
    assert confinement("7.2", 7)[-2:] == ["-runas", "7:7"]
    assert confinement("10.0", 7)[-2:] == ["-run-with", "user=7:7"]
    assert "elevateprivileges=deny" in confinement("7.2", None)[1]


@pytest.mark.lanes("firecracker")
def test_a_jail_with_no_network_has_none_and_the_daemon_follows_no_link_in_it(tmp_path):
    (folder := tmp_path / f"vm-{os.getpid()}").mkdir()
    cell = base.Jail(1_999_999_999, programs.require("jailer"))
    setting = base.Setting(folder, base.Shape(1, 64 * MIB, network=False), jail=cell)
    command = [str(programs.require("firecracker")), "--api-sock", base.API_SOCKET]

    async def examine():
        process = await Process.start(folder, lambda: jail.spawn(command, setting, (), ()))
        try:
            (await process.connect_when_listening(base.API_SOCKET)).close()
            devices = Path(f"/proc/{process.pid}/net/dev").read_text().splitlines()[2:]
            assert [line.split()[0] for line in devices] == ["lo:"]
            assert not os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net")

            root = Path(f"/proc/{process.pid}/root")
            (tmp_path / "file").touch()
            (root / "to-file").symlink_to(tmp_path / "file")
            with pytest.raises(OSError, match="replaced"):
                process.open("to-file", os.O_RDWR)
            (root / "to-socket").symlink_to(tmp_path / "s")
            with socket.socket(socket.AF_UNIX) as outside:
                outside.bind(str(tmp_path / "s"))
                outside.listen()
                with pytest.raises(ConnectionRefusedError):
                    await process.connect("to-socket")
        finally:
            await process.kill()

    asyncio.run(examine())


@pytest.mark.lanes("firecracker")
def test_a_daemon_stays_within_a_delegated_cgroup_and_the_next_clears_up_after_it(host, tmp_path):
    (unit := tmp_path / f"unit-{os.getpid()}").mkdir()
    delegated = cgroups.find_tree().mount / cgroups.create(unit, {})
    script = 'echo 0 > "$0"/cgroup.procs; "$@"; "$@"'  # a supervisor, which restarts the daemon
    daemon = [sys.executable, "-m", "tests.vmm.bare", host.home, tmp_path, "system", "running"]
    try:
        status = subprocess.call(["sh", "-c", script, delegated, *daemon], cwd=REPOSITORY)
        assert status == 128 + signal.SIGKILL
        folders = list((tmp_path / "vms").iterdir())
        assert len(folders) == 2
        for folder in folders:
            group = delegated / "space-kernels-vms" / folder.name
            (pid,) = (group / "cgroup.procs").read_text().split()

            end_recorded_process(folder)
            shutil.rmtree(folder)

            wait_for_exit(int(pid))
            assert not group.exists()
    finally:
        (delegated / "cgroup.kill").write_text("1")
        for group in sorted(delegated.glob("**/"), reverse=True):
            (unit / "cgroup").unlink()
            (unit / "cgroup").symlink_to(group)
            cgroups.remove(unit)
