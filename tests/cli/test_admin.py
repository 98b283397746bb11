"""`admin`, on a machine of the test's own where AppArmor's refusal is injected."""

import os
import subprocess
import sys

import pytest

from space_kernels.base import programs
from space_kernels.cli import admin
from space_kernels.images import bootstrap
from space_kernels.netns import apparmor
from tests.support.cache import CACHE
from tests.support.machine import Machine

# As under the profile unprivileged_userns: the namespace is made, and it gives no capability.
REFUSAL = """
import pathlib, space_kernels.base.libc as libc, space_kernels.netns.apparmor as apparmor
apparmor.SETTING, call = pathlib.Path("/etc/restricted"), libc.call
def refusing(name, *arguments):
    if (name, *arguments) == ("unshare", libc.CLONE_NEWUSER):
        raise PermissionError(1, "Operation not permitted")
    return call(name, *arguments)
libc.call = refusing
"""
PROBE = "from space_kernels.netns.namespaces import host_obstacle; print(host_obstacle())"
STATE = "cat /etc/group; ls /etc/apparmor.d /usr/local/libexec /etc/udev/rules.d /var/lib"
STATE += "; ls -l /dev/userfaultfd"


@pytest.fixture
def machine():
    with Machine() as machine:
        machine.add_user("ada", 1001)
        machine.append("/etc/group", "kvm:x:104:")
        machine.run("sh", "-c", "rm -f /etc/gshadow; mkdir -p /etc/apparmor.d /etc/udev/rules.d")
        machine.run("mkdir", "-p", "/usr/local/libexec")
        machine.write("/etc/restricted", "1\n")
        machine.write("/opt/injected/sitecustomize.py", REFUSAL)
        machine.env["PYTHONPATH"] = "/opt/injected"
        # Stand-ins for two devices, and for the parser.
        script = """
            mkdir /run/dev; cd /run/dev; touch kvm userfaultfd null urandom
            chown :kvm kvm; chmod 660 kvm; chmod 600 userfaultfd
            for name in null urandom; do mount --bind /dev/$name $name; done
            mount --rbind /run/dev /dev
            mount -t overlay -o lowerdir=/run/sbin:/usr/sbin overlay /usr/sbin
        """
        machine.write("/run/sbin/apparmor_parser", '#!/bin/sh\necho "$@" >> /run/parsed', 0o755)
        machine.run("sh", "-ec", script)
        yield machine


def test_one_step_shows_asks_lifts_the_refusal_for_one_group_and_is_undone(machine):
    def obstacle():
        login = ["setpriv", "--reuid=1001", "--regid=1001", "--init-groups"]
        return machine.run(*login, sys.executable, "-c", PROBE).stdout

    command, before = (
        ["space-kernels", "admin", "--user=ada"],
        machine.run("sh", "-c", STATE).stdout,
    )
    assert "Run `space-kernels admin`" in obstacle()

    unanswered = machine.run(*command, check=False)
    assert (unanswered.returncode, "gpasswd --add ada kvm" in unanswered.stdout) == (1, True)
    assert machine.run("sh", "-c", STATE).stdout == before
    assert "sysctl" not in machine.run(*command, "--yes").stdout

    assert "tap device" in obstacle()  # the next step, which this machine's /dev does not allow
    assert machine.run("id", "-Gn", "ada").stdout.split() == ["ada", "kvm", admin.GROUP]
    modes = machine.run("stat", "-c", "%U:%G:%a", apparmor.UNSHARE, "/dev/userfaultfd").stdout
    assert modes.split() == [f"root:{admin.GROUP}:750", f"root:{admin.GROUP}:660"]
    assert "nothing to change" in machine.run(*command).stdout

    machine.run(*command, "--undo", "--yes")

    assert machine.run("sh", "-c", STATE).stdout == before
    assert [line.split()[0] for line in machine.read("/run/parsed").splitlines()] == [
        "--replace",
        "--remove",
    ]
    assert "nothing to undo" in machine.run(*command, "--undo").stdout


def test_a_host_that_lacks_nothing_is_left_alone():
    assert admin.plan(admin.Host("ada", frozenset({"kvm"}), False, "kvm", False, False)) == []


@pytest.mark.native
def test_the_profile_is_one_that_apparmor_4_reads(tmp_path):
    if not (root := CACHE / "apparmor").exists():
        options = [*bootstrap.AS_FILES, "--include=apparmor"]
        bootstrap.mmdebstrap("Unpacking AppArmor", tmp_path / "root", options, {}, lambda _: None)
        programs.run("Keeping it", ["mv", tmp_path / "root", root])
    libraries = root / "usr/lib/x86_64-linux-gnu"
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    command += [root / "usr/sbin/apparmor_parser", "--skip-kernel-load", "--skip-cache", "--stdout"]
    command += [f"--config-file={os.devnull}", "--base", root / "etc/apparmor.d"]
    command += ["--kernel-features", root / "etc/apparmor.d/abi/4.0"]

    def compiled(profile):
        return subprocess.run(command, input=profile.encode(), capture_output=True, check=False)

    done = compiled(apparmor.PROFILE)

    assert (done.returncode, b"space-kernels-unshare" in done.stdout) == (0, True), done.stderr
    assert compiled(apparmor.PROFILE.replace("userns", "userms")).returncode
