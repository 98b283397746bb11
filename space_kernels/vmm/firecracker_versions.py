"""What differs between releases of Firecracker, whose API refuses any unknown field."""

from typing import Any

from space_kernels.base.units import GIB
from space_kernels.errors import SpaceKernelsError
from space_kernels.vmm.base import FAULTS_SOCKET, MEMORY, STATE

Version = tuple[int, int, int]
_UPGRADE = "Use 1.16.2 or later: `space-kernels setup` fetches one, unless config.toml names one."


def spell(version: Version) -> str:
    return ".".join(map(str, version))


def parse_number(text: str) -> Version | None:
    """From the likes of 1.18.0 and 1.19.0-dev."""
    try:
        major, minor, patch = map(int, text.partition("-")[0].split("."))
    except ValueError:
        return None
    return major, minor, patch


def check_version(version: Version, *, with_cet: bool = False) -> str | None:
    """Refuse a release that cannot work, and return a warning for one that should not be used."""
    name = f"Firecracker {spell(version)}"
    if version < (1, 12, 0):
        raise SpaceKernelsError(f"{name} is too old.", _UPGRADE)
    if version in ((1, 16, 0), (1, 16, 1)):
        raise SpaceKernelsError(f"{name} loses vsock whenever a VM is resumed.", _UPGRADE)
    if version < (1, 16, 2) and with_cet:  # it does not save IA32_XSS
        raise SpaceKernelsError(
            f"On this Linux and CPU, a VM that {name} restores faults.", _UPGRADE
        )
    if version < (1, 16, 2):
        return (
            f"{name} no longer gets security fixes, and its kernels keep the memory that they "
            f"free. {_UPGRADE}"
        )
    if version >= (1, 19, 0):
        return f"{name} is newer than the releases that space-kernels knows (1.12 to 1.18)."
    return None


def load_request(version: Version, *, on_demand: bool = False) -> dict[str, Any]:
    kind, path = ("Uffd", FAULTS_SOCKET) if on_demand else ("File", MEMORY)
    tracking = "track_dirty_pages" if version >= (1, 13, 0) else "enable_diff_snapshots"
    return {
        "snapshot_path": STATE,
        "mem_backend": {"backend_type": kind, "backend_path": path},
        "resume_vm": True,
        tracking: True,
    }


def has_safe_balloon(version: Version) -> bool:
    """Through an earlier one, a restored guest can reach Firecracker's own memory."""
    return version >= (1, 16, 2)


def writes_sound_diffs(version: Version, memory: int) -> bool:
    return not (version in ((1, 14, 0), (1, 14, 1)) and memory > 3 * GIB)


def create_request(version: Version, state: str, memory: str, *, diff: bool) -> dict[str, Any]:
    request: dict[str, Any] = {
        "snapshot_type": "Diff" if diff else "Full",
        "snapshot_path": state,
        "mem_file_path": memory,
    }
    if version >= (1, 17, 0):
        request["sync_snapshot_files"] = False  # we sync what we keep, after the VM has resumed
    return request
