"""What is taken from conda, and micromamba against a channel that the test makes."""

import hashlib
import http.server
import io
import json
import os
import shutil
import tarfile
import threading
from functools import partial
from pathlib import Path

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.images import conda, micromamba
from space_kernels.images.build import default_recipe, user_recipe
from space_kernels.images.environment_file import Environment


def specs(listed, python=None, pip="", warn=pytest.fail):
    return conda.plan(Environment(listed), python, pip, warn).specs


def test_the_kernels_packages_are_added_only_where_they_are_missing():
    assert specs(("ipykernel-helper",)) == ("ipykernel-helper", "pip", "ipykernel", "psutil")
    assert specs(named := ("pip>=24", "conda-forge::ipykernel 6.*", "psutil=7")) == named
    assert specs((), pip="a\nIPyKernel==6.29.5") == ("pip", "psutil")


def test_the_flag_takes_the_place_of_the_files_python_and_says_so():
    warnings = []

    chosen = specs(("python-dateutil", "python=3.9"), "3.12", warn=warnings.append)

    assert chosen[:3] == ("python=3.12", "python-dateutil", "pip")
    assert warnings == ["--python 3.12 takes the place of python=3.9."]


def test_only_a_python_that_debian_lacks_needs_conda_and_it_gets_no_pins():
    assert conda.plan(None, None, "", pytest.fail) is None
    assert conda.plan(None, "3.13", "", pytest.fail) is None
    other = conda.plan(None, "3.10", "", pytest.fail)
    recipe = user_recipe("", {}, [], [], None, minimal=False, environment=other)

    assert other.specs == ("python=3.10", "pip")
    assert "pandas\n" in recipe.requirements[0]
    assert recipe.digest != default_recipe().digest


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        *((text, "not a version") for text in ("", "3", "py312", "3,12", "3.12 --offline")),
        *((text, "3.8 or later") for text in ("2.7", "3.7.16", "3.1")),
    ],
)
def test_a_python_that_cannot_work_is_refused_before_the_build(version, cause):
    with pytest.raises(SpaceKernelsError, match=cause):
        conda.plan(None, version, "", pytest.fail)


def test_the_kernel_gets_the_active_variables_without_the_builds_own():
    activated = (
        b"PATH=/env/bin:/build/x:/env/bin:/bin\0CONDA_PREFIX=/env\0A=b=\nc\0B=1\0PWD=/build\0"
    )

    assert conda.active_variables(Environment(variables={"B": "2"}), activated) == {
        "PATH": "/env/bin:/bin",
        "CONDA_PREFIX": "/env",
        "A": "b=\nc",
        "B": "2",
    }
    with pytest.raises(SpaceKernelsError, match="could not be activated"):
        conda.active_variables(Environment(), b"")


@pytest.fixture
def served(tmp_path):
    """A folder, and its address."""
    (folder := tmp_path / "served").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_channel(folder, packages):
    (folder / "linux-64").mkdir(parents=True)
    (folder / "noarch").mkdir()
    records = {}
    for name, version, depends in packages:
        record = {"name": name, "version": version, "depends": depends}
        record |= {"build": "0", "build_number": 0, "subdir": "linux-64"}
        path = folder / f"linux-64/{name}-{version}-0.tar.bz2"
        with tarfile.open(path, "w:bz2") as tar:
            member, content = tarfile.TarInfo("info/index.json"), json.dumps(record).encode()
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        records[path.name] = record | {"sha256": digest, "size": path.stat().st_size}
    (folder / "linux-64/repodata.json").write_text(json.dumps({"packages": records}))
    (folder / "noarch/repodata.json").write_text("{}")


@pytest.fixture
def stage(served, tmp_path, monkeypatch):
    """Stages packages on a host whose settings name only our mirror, with a login."""
    program = shutil.which("micromamba")
    assert program, "The tests need micromamba on PATH."
    folder, address = served
    pythons = [("python", version, []) for version in ("3.6.0", "3.12.0")]
    tools = [("tool", "1", ["python", "__glibc >=2.41"]), ("tool", "2", ["__cuda"])]
    write_channel(folder / "usual", [*pythons, *tools, ("pip", "1", [])])
    write_channel(folder / "extra", [("rare", "1", [])])
    for name in [name for name in os.environ if name.startswith(("CONDA", "MAMBA", "XDG_"))]:
        monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    mirror = address.replace("//", "//me:made-up-password@")
    (home / ".condarc").write_text(f"channel_alias: {mirror}\nchannels: [usual]\n")

    def stage(*specs, channels=()):
        (staged := tmp_path / "stage").mkdir()
        conda.stage(staged, Environment(specs, channels), Path(program))
        return staged

    return stage


def test_packages_that_suit_the_guest_come_from_the_hosts_mirror_without_its_login(stage, tmp_path):
    staged = stage("tool", "rare", channels=("extra",))

    names = [Path(line).name for line in (staged / "conda-packages.txt").read_text().split()[1:]]
    assert sorted(names) == sorted(os.listdir(staged / "conda"))
    assert names.index("python-3.12.0-0.tar.bz2") < names.index("tool-1-0.tar.bz2")
    assert "rare-1-0.tar.bz2" in names
    files = [path for path in staged.rglob("*") if path.is_file()]
    assert not [path for path in files if b"made-up-password" in path.read_bytes()]
    assert not (tmp_path / "home/.conda/environments.txt").exists()


@pytest.mark.parametrize(
    ("spec", "channels", "cause"),
    [
        ("python=3.99", (), "(?s)could not get the conda packages.*3.99.*does not exist"),
        ("python=3.6", (), "cannot run on Python 3.6.0"),
        ("tool", ("extra", "nodefaults"), "tool.*does not exist"),
        ("tool", ("absent",), "absent"),
        ("--help", (), "could not get"),
    ],
)
def test_packages_that_cannot_be_had_are_named(stage, spec, channels, cause):
    with pytest.raises(SpaceKernelsError, match=cause) as refused:
        stage(spec, channels=channels)

    assert "made-up-password" not in str(refused.value)


def test_a_user_with_no_micromamba_gets_the_pinned_one_once(served, tmp_path, monkeypatch):
    (folder, address), content = served, b"\x7fELF of ours"
    (folder / "program").write_bytes(content)
    (shim := tmp_path / "micromamba").write_text("#!/bin/sh\n")
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("MAMBA_EXE", raising=False)
    provide = partial(micromamba.provide, tmp_path / "programs", f"{address}/program")
    digest = hashlib.sha256(content).hexdigest()

    with pytest.raises(SpaceKernelsError, match="Nothing was installed"):
        provide("0" * 64)
    assert not (tmp_path / "programs").exists()
    fetched = provide(digest)
    assert fetched.read_bytes() == content
    assert os.access(fetched, os.X_OK)

    (folder / "program").unlink()
    assert provide(digest) == fetched
    fetched.unlink()
    with pytest.raises(SpaceKernelsError, match=r"404.*conda install -c conda-forge micromamba"):
        provide(digest)

    shim.write_bytes(b"\x7fELF of theirs")
    assert provide(digest) == shim
