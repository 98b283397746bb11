"""Facts about this host's processor and memory."""

import functools
import os
import platform
import re
from pathlib import Path

from space_kernels.base.units import format_size
from space_kernels.errors import SpaceKernelsError

# The other flags are Linux's own labels, which come and go with its patches.
_INSTRUCTIONS = re.compile("aes|amx|avx|bmi|f16c|fma|gfni|pku|rdseed|sha|ss+e|vaes|xsave")


@functools.cache
def cpu() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return {k.strip(): v.strip() for k, _, v in (n.partition(":") for n in first.splitlines())}


def hardware_fingerprint() -> dict[str, str]:
    return {
        "CPU model": cpu().get("model name", ""),
        "CPU features": " ".join(
            sorted(filter(_INSTRUCTIONS.match, cpu().get("flags", "").split()))
        ),
        "host kernel": ".".join(platform.release().split(".")[:2]),
    }


def flags() -> set[str]:
    return set(cpu().get("flags", "").split())


def linux() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def gives_guests_cet() -> bool:
    return linux() >= (6, 18) and bool({"ibt", "shstk", "user_shstk"} & flags())


def slow_starts(release: tuple[int, ...], mounts: str, huge_pages: str) -> SpaceKernelsError | None:
    """`huge_pages` is KVM's parameter nx_huge_pages."""
    if release != (6, 1) or "favordynmods" in mounts or huge_pages.strip() == "never":
        return None
    return SpaceKernelsError(
        "On Linux 6.1, each start of a VM waits for a lock on cgroups.",
        "Run `sudo mount -o remount,favordynmods /sys/fs/cgroup`, or use a later Linux.",
    )


def kvm_obstacle() -> SpaceKernelsError | None:
    """Why KVM cannot work here. None is no proof that it does: only a boot shows that."""
    if not {"vmx", "svm"} & flags():
        return SpaceKernelsError(
            "This CPU offers no hardware virtualisation (vmx or svm).",
            "Enable it in the firmware, or choose a cloud machine with nested virtualisation.",
        )
    if not os.path.exists("/dev/kvm"):
        return SpaceKernelsError(
            "/dev/kvm is missing.",
            "Load kvm_intel or kvm_amd, or pass the device to the container.",
        )
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return SpaceKernelsError(
            "You may not open /dev/kvm.", "Run `space-kernels admin`, and log in again."
        )
    return None


def available_memory() -> int:
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024


def idle_seconds() -> float:
    """How long the CPUs have idled since boot, in sum."""
    return float(Path("/proc/uptime").read_text().split()[1])


def require_memory(wanted: int, available: int, profile: str) -> None:
    if wanted > available:
        raise SpaceKernelsError(
            f"The kernel needs {format_size(wanted)} of memory, and this host has "
            f"{format_size(available)} available.",
            f"Stop an idle kernel, or lower profiles.{profile}.memory in config.toml.",
        )
