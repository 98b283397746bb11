"""binder/, followed as repo2docker follows it, with none of the rights that Binder withholds."""

import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from space_kernels.images import host_settings
from tests.support.cache import REPOSITORY
from tests.support.cli import refusal, write_notebook
from tests.support.machine import Machine

pytestmark = pytest.mark.native


class Binder:
    def __init__(self, machine):
        self.machine, self.home = machine, machine.home("jovyan")
        machine.add_user("jovyan", 1000)
        machine.run("mount", "-t", "tmpfs", "none", "/dev/net")
        machine.run("sh", "-c", "[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm")
        self._root = machine.folder / "root"
        machine.run("mount", "--mkdir", "--rbind", "/", self._root)

    def run(self, *command, **options):
        # Linux refuses user namespaces inside a chroot, as a container's seccomp filter does.
        confined = ["chroot", "--userspec=jovyan", self._root, "setpriv", "--no-new-privs"]
        shell = ["env", "-C", self.home, f"HOME={self.home}"]
        return self.machine.run(*confined, *shell, *command, **options)


@pytest.fixture
def binder():
    with Machine(offline=False) as machine:
        binder = Binder(machine)
        assert binder.run("unshare", "--user", "true", check=False).returncode
        yield binder


def test_a_build_that_needs_a_chroot_says_what_is_missing(binder):
    done = binder.run("space-kernels", "image", "build", "more", "--apt", "jq", check=False)

    assert "a user namespace and a range in /etc/subuid" in refusal(done)


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_the_build_steps_and_the_tour_run_as_an_ordinary_user(binder):
    machine, home = binder.machine, binder.home
    packages = (REPOSITORY / "binder/apt.txt").read_text().split()
    subprocess.run([REPOSITORY / "scripts/install-packages", *packages], check=True)
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).splitlines():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, home / name)
    variables, ca_bundle = host_settings.pip_settings()
    if ca_bundle:
        variables["PIP_CERT"] = shutil.copyfile(ca_bundle, machine.folder / "ca.pem")
    machine.env |= variables | {"PATH": f"{home}/.env/bin:/usr/bin:/bin:/usr/sbin"}
    machine.run("chown", "-R", "jovyan:", home)
    binder.run(sys.executable, "-m", "venv", ".env")

    binder.run("binder/postBuild")
    binder.run("jupyter", "execute", "--inplace", "examples/tour.ipynb")

    cells = nbformat.read(home / "examples/tour.ipynb", 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert any("Hello from space" in output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "space-python-pip" not in binder.run("jupyter", "kernelspec", "list").stdout
    tools = "!echo $(whoami) $(pip -V) $(git --version) $(echo a b | awk '{print $2}')"
    write_notebook(home / "examples/tools.ipynb", tools)
    printed = binder.run("space-kernels", "run", "examples/tools.ipynb").stdout
    assert re.fullmatch(r"root pip \S+ from /opt/space/python/.* git version \S+ b\s+", printed)
