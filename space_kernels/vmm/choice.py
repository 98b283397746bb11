"""Chooses the VMM. Only a host without working KVM falls back to emulation."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from space_kernels import files, programs
from space_kernels.config import Config
from space_kernels.errors import SpaceKernelsError
from space_kernels.paths import Paths
from space_kernels.text import last_lines
from space_kernels.vmm import base, firecracker, host, release
from space_kernels.vmm import firecracker_versions as versions
from space_kernels.vmm.qemu import Qemu

EMULATED = "Kernels run under QEMU emulation, which is slower and is not a security boundary."
_PROBE_SECONDS = 45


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


def find_firecracker(config: Config, paths: Paths) -> Path | None:
    fetched = release.location(paths.programs)
    return config.firecracker or (fetched if fetched.exists() else programs.find("firecracker"))


def open_firecracker(program: Path) -> tuple[firecracker.Firecracker, str | None]:
    version = versions.parse_version(_version_output(program))
    if not version:
        raise SpaceKernelsError(
            f"{program} is not Firecracker.", "Correct its path in config.toml."
        )
    return firecracker.Firecracker(program, version), versions.check_version(version)


def open_qemu() -> Qemu:
    program = programs.require("qemu-system-x86_64")
    version = re.search(r"version (\d+\.\d+)", _version_output(program))
    return Qemu(program, version[1] if version else "unknown")


def _trial_boot(program: Path, image: Path) -> str | None:
    """What went wrong, if Linux did not reach its first program."""
    config = {
        "boot-source": {
            "kernel_image_path": str(image / base.LINUX),
            "initrd_path": str(image / base.INITRAMFS),
            "boot_args": f"rdinit=/bin/busybox {firecracker.BOOT_ARGUMENTS} -- expr 6000 + 789",
        },
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 192},
        "drives": [],
    }
    with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryFile() as console:
        json.dump(config, file)
        file.flush()
        command = [str(program), "--no-api", "--config-file", file.name]
        try:
            subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                timeout=_PROBE_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return f"It had not booted after {_PROBE_SECONDS} s."
        console.seek(0)
        output = console.read()
    return None if b"6789" in output.split() else last_lines(output, 8) or "It printed nothing."


def _boot_obstacle(
    vmm: firecracker.Firecracker, image: Path, paths: Paths, *, retry: bool
) -> SpaceKernelsError | None:
    memo = paths.data / "kvm-trial.json"
    try:
        known = json.loads(memo.read_bytes())
    except (OSError, ValueError):
        known = {}
    if known.get("host") != vmm.fingerprint or (retry and known["failure"]):
        known = {"host": vmm.fingerprint, "failure": _trial_boot(vmm.program, image)}
        files.write_atomically(memo, json.dumps(known).encode())
    if not known["failure"]:
        return None
    return SpaceKernelsError(
        "/dev/kvm opens, but a trial boot on it failed.",
        "Use a host with working KVM. `space-kernels setup` tries again.",
        known["failure"],
    )


def choose_vmm(config: Config, paths: Paths, image: Path, *, retry: bool = False) -> Choice:
    """`image` supplies the Linux for a trial boot, and `retry` repeats one that failed."""
    if config.vmm == "qemu":
        return Choice(open_qemu(), f'{EMULATED} config.toml says vmm = "qemu".')
    if not (obstacle := host.kvm_obstacle()):
        if not (program := find_firecracker(config, paths)):
            raise SpaceKernelsError("Firecracker is not installed.", "Run: space-kernels setup")
        vmm, warning = open_firecracker(program)
        if not (obstacle := _boot_obstacle(vmm, image, paths, retry=retry)):
            return Choice(vmm, warning)
    if config.vmm == "firecracker":
        raise obstacle
    return Choice(open_qemu(), f"{EMULATED} {obstacle.cause} {obstacle.fix}")
