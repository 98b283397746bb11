"""Which VMM is used, and which Firecracker."""

import functools
import hashlib
import http.server
import io
import os
import tarfile
import threading

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.base import programs
from space_kernels.base.paths import Paths
from space_kernels.base.units import GIB
from space_kernels.config.settings import Config
from space_kernels.vmm import cgroups, choice, firecracker, host, release, trial
from space_kernels.vmm import firecracker_versions as versions
from space_kernels.vmm.qemu import boot_arguments, emulation_threads


@pytest.mark.parametrize("version", [(1, 11, 9), (1, 16, 0), (1, 16, 1)])
def test_releases_that_cannot_work_are_refused(version):
    with pytest.raises(SpaceKernelsError, match=r"1\.16\.2 or later"):
        versions.check_version(version)


@pytest.mark.parametrize(
    ("version", "warns"),
    [
        ((1, 12, 1), True),
        ((1, 15, 1), True),
        ((1, 16, 2), False),
        ((1, 18, 0), False),
        ((1, 19, 0), True),
    ],
)
def test_releases_outside_support_get_a_warning(version, warns):
    assert bool(versions.check_version(version)) == warns


def test_api_fields_follow_the_version():
    assert "enable_diff_snapshots" in versions.load_request((1, 12, 1))
    assert "track_dirty_pages" not in versions.load_request((1, 12, 1))
    assert "enable_diff_snapshots" not in versions.load_request((1, 13, 0))
    assert "sync_snapshot_files" not in versions.create_request((1, 16, 2), "s", "m", diff=True)
    assert "sync_snapshot_files" in versions.create_request((1, 17, 0), "s", "m", diff=True)
    assert not versions.writes_sound_diffs((1, 14, 1), 4 * GIB)
    assert versions.writes_sound_diffs((1, 14, 2), 4 * GIB)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Chooses on a host with KVM, whose Firecracker is a script that counts its boots."""
    monkeypatch.setattr(host, "kvm_obstacle", lambda: None)
    monkeypatch.setattr(choice, "trial_restore", lambda vmm, image: None)
    paths, program = Paths.under(tmp_path), tmp_path / "firecracker"
    paths.data.mkdir()

    def choose(console, vmm="auto", version="1.18.0", paths=paths, **options):
        boot = f"echo >> {tmp_path}/boots; echo {console}"
        program.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo Firecracker v{version} || {{ {boot}; }}'
        )
        program.chmod(0o755)
        return choice.choose_vmm(Config(vmm, program), paths, tmp_path, **options)

    return choose


def test_one_trial_boot_confirms_kvm_and_is_remembered(choose, tmp_path):
    assert [choose("6789").vmm.name for _ in range(2)] == ["firecracker"] * 2
    assert (tmp_path / "boots").read_text() == "\n"


def test_kvm_that_cannot_boot_means_labelled_emulation_until_a_retry_works(choose):
    fallback = choose("emulation failure")

    assert fallback.vmm.name == "qemu"
    assert "not a security boundary" in fallback.warning
    assert choose("6789").vmm.name == "qemu"
    assert choose("6789", retry=True).vmm.name == "firecracker"


def test_a_trial_whose_last_line_is_lost_counts_if_its_program_ended_well(choose):
    assert choose("kill init! exitcode=0x00000100").vmm.name == "qemu"
    assert choose("kill init! exitcode=0x00000000", retry=True).vmm.name == "firecracker"


def test_kvm_that_boots_and_cannot_restore_does_not_count(choose, monkeypatch):
    monkeypatch.setattr(choice, "trial_restore", trial.trial_restore)

    with pytest.raises(SpaceKernelsError, match="did not run on from a snapshot"):
        choose("6789", vmm="firecracker")


def test_a_release_that_loses_cet_is_refused_only_where_guests_get_that(choose, monkeypatch):
    monkeypatch.setattr(host, "flags", lambda: {"svm", "user_shstk"})
    monkeypatch.setattr(host, "linux", lambda: (6, 17))
    assert choose("6789", version="1.15.1").vmm.name == "firecracker"

    monkeypatch.setattr(host, "linux", lambda: (6, 18))
    assert choose("6789").vmm.name == "firecracker"
    with pytest.raises(SpaceKernelsError, match="restores faults"):
        choose("6789", version="1.15.1")


def test_a_guest_is_kept_from_what_a_restore_would_spoil():
    def added(vcpus, *flags):
        return firecracker.boot_arguments(vcpus, flags).removeprefix(firecracker.BOOT_ARGUMENTS)

    assert added(1, "avx2") == ""
    assert added(2, "amx_tile").split() == ["clocksource=kvm-clock", "clearcpuid=amx_tile"]


def test_slow_starts_are_named_only_on_a_linux_6_1_with_neither_remedy():
    assert "favordynmods" in host.slow_starts((6, 1), "cgroup2 rw", "Y\n").fix
    assert not host.slow_starts((6, 1), "cgroup2 rw,favordynmods", "Y\n")
    assert not host.slow_starts((6, 1), "cgroup2 rw", "never\n")
    assert not host.slow_starts((6, 8), "cgroup2 rw", "Y\n")


def test_there_is_no_fallback_when_the_config_names_firecracker(choose):
    with pytest.raises(SpaceKernelsError, match="emulation failure"):
        choose("emulation failure", vmm="firecracker")


def test_a_refused_release_is_an_error_and_not_a_reason_to_emulate(choose):
    with pytest.raises(SpaceKernelsError, match="loses vsock"):
        choose("6789", version="1.16.1")


def test_a_system_daemon_does_not_fall_back_to_qemu(choose, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "kvm_obstacle", lambda: SpaceKernelsError("No KVM.", "Get it."))
    system = Paths.for_system(tmp_path)

    with pytest.raises(SpaceKernelsError, match=r'No KVM.*vmm = "qemu"'):
        choose("6789", paths=system)
    qemu = choose("6789", vmm="qemu", paths=system).vmm
    assert qemu.name == "qemu"
    with pytest.raises(SpaceKernelsError, match="does not run QEMU"):  # nor for an old snapshot
        choice.jails_for(Config("auto"), system, qemu)


@pytest.mark.parametrize(
    ("jailer", "controllers", "complaint"),
    [
        (None, "cpu memory pids", "jailer, which is not installed"),
        ("1.17.0", "cpu memory pids", "is not the jailer of"),
        ("1.18.0", "cpu", "lacks the controllers memory, pids"),
    ],
)
def test_a_system_daemon_that_cannot_jail_a_vm_boots_none(
    choose, tmp_path, monkeypatch, jailer, controllers, complaint
):
    monkeypatch.setattr(programs, "find", lambda name: None)
    monkeypatch.setattr(cgroups, "find_tree", lambda: cgroups.Tree(tmp_path, tmp_path))
    (tmp_path / "cgroup.controllers").write_text(controllers)
    if jailer:
        (tmp_path / "jailer").write_text(f"#!/bin/sh\necho Jailer v{jailer}")
        (tmp_path / "jailer").chmod(0o755)

    with pytest.raises(SpaceKernelsError, match=complaint):
        choose("6789", paths=Paths.for_system(tmp_path), in_daemon=True)
    assert not (tmp_path / "boots").exists()


@pytest.fixture
def published(tmp_path):
    archive = tmp_path / "release.tgz"
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("firecracker", "jailer"):
            member = tarfile.TarInfo(release.MEMBER.format(name))
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield (
            f"http://127.0.0.1:{server.server_port}/release.tgz",
            hashlib.sha256(archive.read_bytes()).hexdigest(),
        )
        server.shutdown()


def test_a_release_with_the_pinned_digest_is_installed(published, tmp_path):
    program = release.fetch(tmp_path / "programs", *published)

    jailer = choice.find_jailer(Config("auto", program), Paths.under(tmp_path))
    assert (program.read_bytes(), jailer.read_bytes()) == (b"firecracker", b"jailer")
    assert os.access(program, os.X_OK)
    assert os.access(jailer, os.X_OK)


def test_a_release_with_another_digest_or_none_at_all_installs_nothing(published, tmp_path):
    with pytest.raises(SpaceKernelsError, match="has SHA-256"):
        release.fetch(tmp_path / "programs", published[0])
    with pytest.raises(SpaceKernelsError, match="Cannot download"):
        release.fetch(tmp_path / "programs", published[0] + ".gone")

    assert not (tmp_path / "programs").exists()


def test_linux_avoids_cmpxchg16b_only_on_a_qemu_that_gets_it_wrong():
    assert ["cx16" in boot_arguments(v) for v in ("7.2", "8.0")] == [True, False]


def test_only_a_qemu_that_can_do_so_safely_runs_vcpus_in_parallel():
    releases = ("7.2", "8.0", "8.1", "10.0", "unknown")

    assert [emulation_threads(v) for v in releases] == [
        "single",
        "single",
        "multi",
        "multi",
        "single",
    ]
