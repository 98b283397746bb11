"""`setup` says what the daemon really runs. The host, the daemon and the download are stand-ins."""

import os
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from space_kernels import SpaceKernelsError
from space_kernels.base.revision import revision
from space_kernels.cli import setup
from space_kernels.config import kernelspecs
from space_kernels.images import bootstrap
from space_kernels.protocol import calls


class Daemon:
    """It was started before its user joined the group of KVM, which is 7."""

    shared, groups, kernels = False, (), 0

    def is_running(self):
        return True

    def stop_daemon(self):
        self.groups = os.getgroups()

    def ask(self, call, progress=None):
        pool = calls.Pool(1, [], "Firecracker 1.18.0" if 7 in self.groups else "QEMU 7.2")
        return calls.DaemonStatus(1, revision(), self.kernels, {"python": pool}, self.groups)


def firecracker(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n[ $1 = --version ] && echo Firecracker v{version} || echo 6789")
    path.chmod(0o755)
    return path


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    kernel = SimpleNamespace(language="python")
    image = SimpleNamespace(folder=tmp_path, manifest=SimpleNamespace(recipe="", kernel=kernel))
    library = SimpleNamespace(find=lambda name: image, get=lambda name: image)
    (tmp_path / "data").mkdir()
    firecracker(tmp_path / "bin/firecracker", "1.18.0")
    for name in ("SPACE_KERNELS_HOME", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(os, "getgroups", lambda: [7])
    monkeypatch.setattr(setup.host, "kvm_obstacle", lambda: None)
    monkeypatch.setattr("space_kernels.vmm.choice.trial_restore", lambda vmm, image: None)
    monkeypatch.setattr(setup, "host_obstacle", lambda: SpaceKernelsError("No network.", ""))
    monkeypatch.setattr(setup.release, "fetch", lambda folder: pytest.fail("It has that release."))
    monkeypatch.setattr(setup, "Library", lambda folder: library)
    daemon = Daemon()
    monkeypatch.setattr(setup, "Client", lambda paths: daemon)
    return daemon


def run():
    return CliRunner().invoke(setup.setup, catch_exceptions=False)


def test_an_idle_daemon_that_lacks_a_group_is_replaced_and_only_what_starts_is_ready(daemon):
    assert run().stdout == "Ready on Firecracker 1.18.0: space-python\n"
    assert "emulated" not in kernelspecs.installed()["python"]["display_name"]


def test_a_daemon_with_kernels_stays_and_is_labelled_as_what_it_is(daemon):
    daemon.kernels = 1

    done = run()

    assert done.stdout == "Ready on QEMU 7.2 (emulated): space-python\n"
    assert "a new one would run Firecracker 1.18.0" in done.stderr
    assert "[emulated]" in kernelspecs.installed()["python"]["display_name"]


def test_another_release_on_the_path_serves_only_if_the_pinned_one_cannot_be_had(
    daemon, tmp_path, monkeypatch
):
    def offline(folder):
        raise SpaceKernelsError("Cannot download it.", "")

    firecracker(tmp_path / "bin/firecracker", "1.15.1")
    monkeypatch.setattr(setup.host, "gives_guests_cet", lambda: False)
    monkeypatch.setattr(setup.release, "fetch", offline)
    assert "bin/firecracker will do instead" in run().stderr

    place = setup.release.location
    monkeypatch.setattr(setup.release, "fetch", lambda folder: firecracker(place(folder), "1.18.0"))
    assert "1.15.1" not in run().output


def test_signing_keys_that_are_too_old_are_refused_before_a_build(tmp_path, monkeypatch):
    bootstrap.check_host()
    (old := tmp_path / "keys").write_bytes(b"Debian Archive Automatic Signing Key (11/bullseye)")
    monkeypatch.setattr(bootstrap, "_KEYRING", old)

    with pytest.raises(SpaceKernelsError, match=r"too old.*Ubuntu 24\.04"):
        bootstrap.check_host()
