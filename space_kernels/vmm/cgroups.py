"""A cgroup for each jailed VM, below the daemon's own, which is all that is delegated to it."""

import contextlib
import errno
import functools
import time
from dataclasses import dataclass
from pathlib import Path

from space_kernels.base.units import MIB
from space_kernels.errors import SpaceKernelsError

_CONTROLLERS = ("cpu", "memory", "pids")
_LEAF, _VMS = "daemon", "space-kernels-vms"
_LINK = "cgroup"  # in the VM's folder, so that a later daemon finds it
_PERIOD = 100_000
_TRIES = 1000


@dataclass(frozen=True)
class Tree:
    mount: Path
    base: Path  # the cgroup that the daemon was started in


def limits(vcpus: int, memory: int, copies: int) -> dict[str, str]:
    """`copies` is how many times the VMM may come to hold the guest's memory."""
    return {
        "memory.max": str(copies * memory + memory // 64 + 128 * MIB),
        "cpu.max": f"{vcpus * _PERIOD + _PERIOD // 2} {_PERIOD}",  # devices have a thread too
        "pids.max": str(vcpus + 16),
    }


def locate(mounts: str, memberships: str) -> Tree | None:
    """From the text of /proc/self/mounts and /proc/self/cgroup."""
    points = [words[1] for words in map(str.split, mounts.splitlines()) if words[2] == "cgroup2"]
    own = [line[4:] for line in memberships.splitlines() if line.startswith("0::/")]
    if not (points and own):
        return None
    base = Path(points[0], own[0])
    return Tree(Path(points[0]), base.parent if Path(own[0]).name == _LEAF else base)


def _unusable(why: str) -> SpaceKernelsError:
    return SpaceKernelsError(
        f"A system daemon limits each VM with cgroup v2, and {why}.",
        "Use a host with only cgroup v2 (systemd.unified_cgroup_hierarchy=1), and run the daemon "
        "in a unit with Delegate=yes or in a privileged container.",
    )


def find_tree() -> Tree:
    """Changes nothing."""
    tree = locate(*(Path("/proc/self", name).read_text() for name in ("mounts", "cgroup")))
    if not tree:
        raise _unusable("this host has not mounted it")
    return tree


def check_host() -> None:
    """Unlike a shell's cgroup, the top one has all that the daemon's can be given."""
    _require_controllers(find_tree().mount)


def _require_controllers(group: Path) -> None:
    offered = (group / "cgroup.controllers").read_text().split()
    if missing := [name for name in _CONTROLLERS if name not in offered]:
        raise _unusable(f"{group} lacks the controllers {', '.join(missing)}")


def _share_controllers(group: Path) -> None:
    """Only the root may both hold processes and pass controllers on, so they move to a leaf."""
    for tries_left in reversed(range(10)):
        try:
            (group / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in _CONTROLLERS))
            return
        except OSError as error:
            if error.errno != errno.EBUSY or not tries_left:
                raise
        (group / _LEAF).mkdir(exist_ok=True)
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (group / _LEAF / "cgroup.procs").write_text(pid)


@functools.cache
def _prepared() -> Tree:
    tree = find_tree()
    _require_controllers(tree.base)
    _share_controllers(tree.base)
    (tree.base / _VMS).mkdir(exist_ok=True)
    _share_controllers(tree.base / _VMS)
    return tree


def create(folder: Path, settings: dict[str, str]) -> Path:
    """Returns its path below the top of the tree."""
    try:
        tree = _prepared()
        group = tree.base / _VMS / folder.name
        (folder / _LINK).symlink_to(group)
        group.mkdir()
        for name, value in settings.items():
            (group / name).write_text(value)
        if (group / "memory.swap.max").exists():  # swap would put the guest's memory on a disk
            (group / "memory.swap.max").write_text("0")
    except OSError as error:
        raise _unusable(f"cannot make one ({error})") from error
    return group.relative_to(tree.mount)


def set_weight(folder: Path, weight: int) -> None:
    """The VM's share of a busy CPU, if it has a cgroup. The usual one is 100."""
    with contextlib.suppress(FileNotFoundError):
        (folder / _LINK / "cpu.weight").write_text(str(weight))


def remove(folder: Path) -> None:
    """End all that is in the cgroup of the VM in `folder`, if it has one, and remove that."""
    with contextlib.suppress(OSError):
        group = (folder / _LINK).readlink()
        for _ in range(_TRIES):
            try:
                group.rmdir()
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            if (group / "cgroup.kill").exists():
                (group / "cgroup.kill").write_text("1")
            time.sleep(0.001)
