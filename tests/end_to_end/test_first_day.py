"""A new user's commands, as typed, in a fresh Debian. Packages come from this host's mirrors."""

import shutil
import subprocess

import pytest

from space_kernels.images import host_settings
from tests.end_to_end.test_manual import blocks
from tests.support.cache import REPOSITORY

pytestmark = [pytest.mark.native, pytest.mark.slow, pytest.mark.timeout(3600)]
# A chroot could make no user namespace, so this becomes the root of a mount namespace.
ENTER = """
mount --bind "$0" "$0"; cd "$0"
mount -t proc proc proc; mount -t sysfs -o ro sys sys; mount -t tmpfs -o mode=755 dev dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/fd /dev/std* dev
mkdir -m 1777 dev/shm dev/pts dev/net; mknod -m 666 dev/net/tun c 10 200
mount -t devpts -o ptmxmode=666 pts dev/pts; ln -s pts/ptmx dev
pivot_root . mnt; cd /; umount -l /mnt
exec setpriv --reuid "$1" --regid "$1" --init-groups --reset-env bash -lec "cd ~/clone; $2"
"""


@pytest.fixture(params=["bookworm", "trixie"])
def debian(request, tmp_path_factory):
    """Runs a script as root or as ada, each of whom has a clone."""
    root, suite = tmp_path_factory.mktemp("debian") / "root", request.param
    sources = (each.replace(host_settings.SUITE, suite) for each in host_settings.apt_sources())
    proxies = host_settings.apt_environment()
    options = [f'--aptopt=Acquire::{k[:-6]}::Proxy "{v}"' for k, v in proxies.items()]
    options += ["--variant=minbase", "--include=ca-certificates,make,sudo", "--mode=root"]
    subprocess.run(["mmdebstrap", "--quiet", *options, suite, root, *sources], check=True)
    subprocess.run(["chroot", root, "useradd", "--create-home", "ada"], check=True)
    (root / "etc/sudoers.d/ada").write_text("ada ALL=(ALL) NOPASSWD: ALL\n")
    shutil.copy("/etc/hosts", root / "etc")
    variables, ca_bundle = host_settings.pip_settings()
    if ca_bundle:
        shutil.copyfile(ca_bundle, root / "etc/pip-ca.pem")
        variables["PIP_CERT"] = "/etc/pip-ca.pem"
    (root / "etc/profile.d/pip.sh").write_text(
        "".join(f"export {k}='{v}'\n" for k, v in variables.items())
    )
    for home in ("root", "home/ada"):
        subprocess.run(["git", "clone", "-q", REPOSITORY, root / home / "clone"], check=True)
    subprocess.run(["chroot", root, "chown", "-R", "ada:", "/home/ada"], check=True)

    def run(user, script):
        command = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", ENTER, root]
        done = subprocess.run(
            [*command, user, script], input="", text=True, stdout=subprocess.PIPE, check=False
        )
        assert done.returncode == 0, done.stdout[-4000:]
        return done.stdout

    yield run
    shutil.rmtree(root)


def test_an_ordinary_user_installs_as_getting_started_says(debian):
    install, check, *_ = blocks("docs/getting-started.md", "sh")

    printed = debian("ada", install + check)

    assert "Ready on" in printed and "try undo" in printed


@pytest.mark.parametrize("user", ["root", "ada"])
def test_make_run_and_make_lab_need_nothing_installed_by_hand(debian, user):
    lab = "make lab 2>&1 | { grep -m 1 'is running at'; kill -TERM 0; }"

    printed = debian(user, f"make run; setsid -w sh -c {lab!r} || true")

    assert "Hello from space" in printed and "is running at" in printed
