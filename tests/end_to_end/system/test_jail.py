"""What holds a system daemon's VMs, as the host's Linux reports it."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from space_kernels.base.units import MIB
from space_kernels.config.settings import load_config
from space_kernels.vmm import base, cgroups, jail
from tests.support.host import SMALL

FORK_BOMB = """if True:
    import os, subprocess, sys
    with open(sys.argv[1], "w") as procs:
        procs.write("0")
    children = []
    try:
        while len(children) < 100:
            children.append(subprocess.Popen("cat", stdin=subprocess.PIPE))
    except BlockingIOError:
        print("refused")
    for child in children:
        child.communicate()
"""


class Seen:
    def __init__(self, system, kernel):
        self.pid = kernel.do("describe")["pid"]
        self.proc = Path(f"/proc/{self.pid}")
        self.status = dict(
            line.partition(":\t")[::2] for line in (self.proc / "status").read_text().splitlines()
        )
        (self.uid,) = {int(n) for kind in ("Uid", "Gid") for n in self.status[kind].split()}
        first = load_config(system.paths.config_file).system.first_uid
        assert first <= self.uid < first + jail.UIDS
        assert int(self.status["CapPrm"], 16) == 0
        assert set(self.status["Groups"].split()) <= {str(self.uid)}

    @property
    def cgroup(self):
        return cgroups.find_tree().mount / (self.proc / "cgroup").read_text().strip()[4:]

    def namespace(self, kind):
        return (self.proc / "ns" / kind).stat().st_ino

    def file_system_of(self, name):
        lines = map(str.split, (self.proc / "mounts").read_text().splitlines())
        return next(words[2] for words in lines if words[1] == name)


@pytest.mark.lanes("firecracker")
def test_each_vm_has_its_own_uid_root_network_and_limits_and_leaves_nothing(system, ada):
    kernel = ada.start()
    kernel.run("x = 41")
    fork_id, _ = kernel.do("fork", count=2)  # which share one decrypted memory
    fork = ada.attach(fork_id)
    assert fork.value("x + 1") == 42

    vms = clone, restored = Seen(system, kernel), Seen(system, fork)
    daemon = Path(f"/proc/{system.daemon.pid}")
    assert clone.uid != restored.uid
    for kind in ("net", "mnt"):
        assert len({(daemon / "ns" / kind).stat().st_ino, *(vm.namespace(kind) for vm in vms)}) == 3
    shared = {*base.READ_ONLY_DISKS, base.MEMORY, base.STATE}
    own = {base.DISK, base.API_SOCKET, base.LINK_SOCKET, *base.CAPTURES, "dev", "run"}
    groups = [vm.cgroup for vm in vms]
    folders = [(system.paths.vms / group.name).resolve(strict=True) for group in groups]
    for vm, group, copies in zip(vms, groups, (2, 3), strict=True):
        root = vm.proc / "root"
        assert {name for name in os.listdir(root) if "firecracker" not in name} == shared | own
        for name in shared:
            assert (root / name).stat().st_uid == 0
            assert os.statvfs(root / name).f_flag & os.ST_RDONLY
        assert vm.file_system_of("/") == "tmpfs"
        assert (group / "cgroup.procs").read_text().split() == [str(vm.pid)]
        memory = load_config(system.paths.config_file).profile("small").memory
        for name, value in cgroups.limits(1, memory, copies).items():
            assert (group / name).read_text().strip() == value
        assert int((group / "memory.current").read_text()) > MIB
        assert "nr_periods 0\n" not in (group / "cpu.stat").read_text()
    assert restored.file_system_of(f"/{base.MEMORY}") == "tmpfs"
    assert str(system.paths.state) not in (daemon / "mounts").read_text()

    system.stop_kernels()
    assert not any(group.exists() for group in groups)
    assert not any(psutil.pid_exists(vm.pid) for vm in vms)
    assert not any(folder.exists() for folder in folders)


@pytest.mark.lanes("firecracker")
def test_a_jailed_kernel_suspends_twice_and_its_cgroup_refuses_a_fork_bomb(system, ada):
    kernel = ada.start()
    for count in (1, 2):
        kernel.run(f"x = {count}; open('/var/x', 'w').write('{count}')")
        group = Seen(system, kernel).cgroup
        kernel.do("suspend")
        assert not group.exists()
        assert kernel.value("x, open('/var/x').read()") == (count, str(count))

    bomb = [sys.executable, "-c", FORK_BOMB, Seen(system, kernel).cgroup / "cgroup.procs"]
    assert subprocess.check_output(bomb) == b"refused\n"
    assert kernel.value("x") == 2


@pytest.mark.lanes("firecracker")
def test_a_jailed_vm_makes_a_template_that_is_the_daemons_alone_and_can_be_pooled(system, ada):
    before = set(system.paths.templates.iterdir())
    shape = SMALL.replace("dev", str(os.getpid()))
    with system.also(f'[profiles.other]\n{shape}pool = 1\nworkspace = "none"\n'):
        system.client.call("prepare", profile="other")
        pooled = system.client.call("status")["pools"]["other"]["pids"]
        kernel = ada.start("other")
        assert kernel.value("1 + 1") == 2
        vm = Seen(system, kernel)
        assert [vm.pid] == pooled
        assert (vm.cgroup / "cpu.weight").read_text() == "100\n"
        assert "VmLck:\t       0 kB" not in Path(f"/proc/{system.daemon.pid}/status").read_text()

    (template,) = set(system.paths.templates.iterdir()) - before
    for path in template.iterdir():
        assert (path.stat().st_uid, path.stat().st_mode & 0o022) == (0, 0)


@pytest.mark.lanes("qemu")
def test_each_qemu_has_its_own_uid(system, ada):
    kernels = [ada.start(), ada.start()]

    assert len({Seen(system, kernel).uid for kernel in kernels}) == 2
