"""Chooses the VMM. Only a user's own daemon falls back to emulation, and only without KVM."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from space_kernels.base import files, programs
from space_kernels.base.paths import Paths
from space_kernels.config.settings import Config
from space_kernels.errors import SpaceKernelsError
from space_kernels.vmm import base, cgroups, firecracker, host, release
from space_kernels.vmm import firecracker_versions as versions
from space_kernels.vmm.jail import Jails
from space_kernels.vmm.qemu import Qemu
from space_kernels.vmm.trial import trial_boot, trial_restore

EMULATED = "Kernels run under QEMU emulation, which is slower and is not a security boundary."


@dataclass(frozen=True)
class Choice:
    vmm: base.Vmm
    warning: str | None


def _version_output(program: Path) -> str:
    try:
        return subprocess.run(
            [program, "--version"], capture_output=True, timeout=30, errors="replace", check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SpaceKernelsError(
            f"Cannot run {program}: {getattr(error, 'strerror', 'it hangs')}.",
            "Install it again, or correct its path in config.toml.",
        ) from error


def _version_of(program: Path, name: str = "Firecracker") -> versions.Version | None:
    words = _version_output(program).partition(f"{name} v")[2].split()
    return versions.parse_number(words[0]) if words else None


def find_firecracker(config: Config, paths: Paths) -> Path | None:
    fetched = release.location(paths.programs)
    return config.firecracker or (fetched if fetched.exists() else programs.find("firecracker"))


def find_jailer(config: Config, paths: Paths) -> Path:
    """The one beside Firecracker, or else on PATH."""
    if program := find_firecracker(config, paths):
        beside = program.with_name(program.name.replace("firecracker", "jailer"))
        if beside != program and beside.exists():
            return beside
    if found := programs.find("jailer"):
        return found
    raise SpaceKernelsError(
        "A system daemon runs every VM under Firecracker's jailer, which is not installed.",
        "Put the `jailer` of the same release beside Firecracker, or run: "
        "space-kernels --system setup",
    )


def check_jail(config: Config, paths: Paths, program: Path) -> Path:
    """Raises unless this host can jail the Firecracker `program`. Returns the jailer."""
    jailer = find_jailer(config, paths)
    version = _version_of(jailer, "Jailer")
    if not version or version != _version_of(program):
        raise SpaceKernelsError(
            f"{jailer} is not the jailer of {program}.", "Install both from one release."
        )
    cgroups.check_host()
    return jailer


def jails_for(config: Config, paths: Paths, vmm: base.Vmm) -> Jails | None:
    if not paths.system:
        return None
    if vmm.name == "qemu" and config.vmm != "qemu":
        raise SpaceKernelsError(
            "A system daemon does not run QEMU unless it is told to. It is no security boundary.",
            'If all users trust each other, set vmm = "qemu" in config.toml.',
        )
    jailer = None if vmm.name == "qemu" else find_jailer(config, paths)
    return Jails(paths, config.system.first_uid, jailer)


def open_firecracker(program: Path) -> tuple[firecracker.Firecracker, str | None]:
    version = _version_of(program)
    if not version:
        raise SpaceKernelsError(
            f"{program} is not Firecracker.", "Correct its path in config.toml."
        )
    warning = versions.check_version(version, with_cet=host.gives_guests_cet())
    return firecracker.Firecracker(program, version), warning


def is_pinned(program: Path) -> bool:
    return _version_of(program) == versions.parse_number(release.VERSION)


def open_qemu() -> Qemu:
    program = programs.require("qemu-system-x86_64")
    version = re.search(r"version (\d+\.\d+)", _version_output(program))
    return Qemu(program, version[1] if version else "unknown")


def open_vmm(name: str, firecracker: Path) -> base.Vmm:
    return open_qemu() if name == "qemu" else open_firecracker(firecracker)[0]


def _boot_obstacle(
    vmm: firecracker.Firecracker, image: Path, paths: Paths, *, retry: bool
) -> SpaceKernelsError | None:
    memo = paths.data / "kvm-trial.json"
    try:
        known = json.loads(memo.read_bytes())
    except (OSError, ValueError):
        known = {}
    if known.get("host") != vmm.fingerprint or (retry and known["failure"]):
        failure = trial_boot(vmm.program, image) or trial_restore(vmm, image)
        known = {"host": vmm.fingerprint, "failure": failure}
        files.write_atomically(memo, json.dumps(known).encode())
    return _failed_trial(known["failure"]) if known["failure"] else None


def _failed_trial(failure: str) -> SpaceKernelsError:
    return SpaceKernelsError(
        "/dev/kvm opens, but a trial boot on it failed.",
        "Use a host with working KVM. `space-kernels setup` tries again.",
        failure,
    )


def choose_vmm(
    config: Config, paths: Paths, image: Path, *, retry: bool = False, in_daemon: bool = False
) -> Choice:
    """`image` supplies the Linux for a trial boot, and `retry` repeats one that failed.

    On a system's folders only the daemon makes that boot, since only it has cgroups for a jail.
    """
    if config.vmm == "qemu":
        return Choice(open_qemu(), f'{EMULATED} config.toml says vmm = "qemu".')
    if not (obstacle := host.kvm_obstacle()):
        if not (program := find_firecracker(config, paths)):
            setup = "--system setup" if paths.system else "setup"
            raise SpaceKernelsError("Firecracker is not installed.", f"Run: space-kernels {setup}")
        vmm, warning = open_firecracker(program)
        if paths.system:
            check_jail(config, paths, program)
            failure = in_daemon and trial_boot(program, image, jails_for(config, paths, vmm))
            obstacle = _failed_trial(failure) if failure else None
        else:
            obstacle = _boot_obstacle(vmm, image, paths, retry=retry)
        if not obstacle:
            return Choice(vmm, warning)
    require_fallback(config, paths, obstacle)
    return Choice(open_qemu(), f"{EMULATED} {obstacle.cause} {obstacle.fix}")


def require_fallback(config: Config, paths: Paths, obstacle: SpaceKernelsError) -> None:
    """Raises unless QEMU may stand in for the Firecracker that `obstacle` keeps from working."""
    if config.vmm == "firecracker":
        raise obstacle
    if paths.system and config.vmm != "qemu":
        raise SpaceKernelsError(
            obstacle.cause,
            f"{obstacle.fix} A system daemon uses QEMU, which is no security boundary, only if "
            'config.toml says vmm = "qemu".',
            obstacle.detail,
        )
