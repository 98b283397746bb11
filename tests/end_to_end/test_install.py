"""The package as users get it: outside the checkout, with stock clients and no server."""

import contextlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pexpect
import pytest

from tests.support.cache import REPOSITORY
from tests.support.cli import write_notebook
from tests.support.host import SMALL, Host
from tests.support.notebook import PATIENCE

pytestmark = pytest.mark.native
WHERE = "import platform; print('host is', platform.node())"


def build_wheel(source, folder):
    command = [sys.executable, "-m", "pip", "wheel", "-qq", "--no-deps", "-w", folder, source]
    subprocess.run(command, check=True)
    return next(folder.glob("*.whl"))


def install(folder, *arguments):
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-compile", "--target", folder]
    subprocess.run([*pip, *arguments], check=True)


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {member.filename: member.CRC for member in archive.infolist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(REPOSITORY, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def installed(wheel):
    """A new environment with the wheel, after `setup`. Its daemon starts by itself."""
    with contextlib.closing(Host("qemu")) as host:
        venv = host.home / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-qq"]
        subprocess.run([*pip, "--no-compile", wheel, "papermill", "jupyter-console"], check=True)
        host.variables["PATH"] = f"{venv}/bin:{os.defpath}"
        # Data of its own, since a daemon deletes the templates that its config does not need.
        shared = host.paths.data.resolve()
        host.paths.data.unlink()
        shutil.copytree(shared, host.paths.data, symlinks=True, copy_function=os.link)
        profiles = (f"[profiles.{name}]\n{SMALL}pool = 1\n" for name in ("python", "python-pip"))
        host.paths.config_file.write_text('vmm = "qemu"\n' + "".join(profiles))
        done = host.run("space-kernels", "setup")
        assert done.returncode == 0, done.stderr
        yield host


@pytest.fixture
def path(tmp_path):
    return write_notebook(tmp_path / "in.ipynb", WHERE, kernel="space-python")


def test_a_git_url_gives_the_same_files_as_the_wheel(wheel, tmp_path):
    clone = tmp_path / "clone"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", f"--git-dir={clone}"]
    subprocess.run(["git", "init", "-q", "--bare", clone], check=True)
    for command in (["add", "-A"], ["commit", "-qm", "The work tree"]):
        subprocess.run([*git, "--work-tree=.", *command], cwd=REPOSITORY, check=True)

    from_git = build_wheel(f"git+file://{clone}", tmp_path / "wheel")

    assert contents(from_git) == contents(wheel)


def test_an_sdist_gives_the_same_files_as_the_wheel(wheel, tmp_path):
    install(tmp_path / "tools", "hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "--target=sdist", "-d", tmp_path]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "tools")}
    subprocess.run(build, cwd=REPOSITORY, env=env, check=True)

    from_sdist = build_wheel(next(tmp_path.glob("*.tar.gz")), tmp_path / "wheel")

    assert contents(from_sdist) == contents(wheel)


@pytest.mark.parametrize("name", ["guest", "images"])
def test_an_installed_package_finds_all_that_it_ships(wheel, tmp_path, name):
    def files(folder):
        found = (p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
        return {path.relative_to(folder): path.read_bytes() for path in found}

    install(tmp_path, "--no-deps", wheel)
    script = f"from space_kernels.base.paths import shipped; print(shipped({name!r}), end='')"

    found = Path(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True))

    assert found == tmp_path / "space_kernels/shipped" / name
    assert files(found) == files(REPOSITORY / name) != {}


def test_run(installed, path):
    assert installed.run("space-kernels", "run", path).stdout == "host is space\n"


@pytest.mark.parametrize(
    "command", ["jupyter execute in.ipynb --output=out.ipynb", "papermill in.ipynb out.ipynb"]
)
def test_nbclient_and_papermill(installed, path, command):
    done = installed.run(*command.split(), cwd=path.parent)

    assert done.returncode == 0, done.stderr
    assert (
        nbformat.read(path.with_name("out.ipynb"), 4).cells[0].outputs[0].text == "host is space\n"
    )


def test_jupyter_console(installed, tmp_path):
    command = "jupyter console --kernel space-python --simple-prompt"
    with pexpect.spawn(command, env=installed.env, cwd=tmp_path, timeout=PATIENCE) as console:
        console.expect_exact("In [1]:")
        console.sendline(WHERE)
        console.expect_exact("host is space")
        console.expect_exact("In [2]:")
        console.sendline("exit")

        assert console.expect(pexpect.EOF) == 0
