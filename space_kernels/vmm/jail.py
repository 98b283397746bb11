"""Runs Firecracker under its jailer, with its own uid, root, network namespace and cgroup.

The jailer gives the root to the VM's uid, so nothing in it can be trusted. It is therefore a tmpfs
that shows single files of the VM's folder, and that folder stays the daemon's alone.
"""

import contextlib
import dataclasses
import os
import re
import secrets
import stat
import tempfile
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from space_kernels.base import libc
from space_kernels.base.paths import Paths
from space_kernels.base.units import MIB
from space_kernels.errors import SpaceKernelsError
from space_kernels.vmm import base, cgroups, mounts, process

UIDS = 2**16
_ROOM = 64 * MIB  # for the jailer's copy of Firecracker, and the state of the devices
_choosing_uid = threading.Lock()


@dataclass(frozen=True)
class Jails:
    """How a system daemon confines its VMs. Under QEMU they get a uid, and no jailer."""

    paths: Paths
    first_uid: int
    jailer: Path | None

    def new_folder(self, parent: Path, prefix: str = "") -> tuple[Path, base.Jail]:
        """The folder's name holds the uid, so that is free again just when the folder is gone."""
        with _choosing_uid:
            homes = (self.paths.vms, self.paths.templates)
            names = [name for home in homes if home.exists() for name in os.listdir(home)]
            uid = free_uid(self.first_uid, names)
            folder = Path(tempfile.mkdtemp(dir=parent, prefix=f"{prefix}{uid}-"))
        return folder, base.Jail(uid, self.jailer)


def free_uid(first: int, folders: Collection[str]) -> int:
    """At random, so that a uid is not soon used again."""
    taken = {int(found[1]) for name in folders if (found := re.match(r"(?:draft-)?(\d+)-", name))}
    start = secrets.randbelow(UIDS)
    for step in range(UIDS):
        if (uid := first + (start + step) % UIDS) not in taken:
            return uid
    raise SpaceKernelsError(f"All {UIDS} uids for VMs are in use.", "Stop some kernels.")


def spawn(
    command: Sequence[str], setting: base.Setting, shared: Sequence[str], own: Sequence[str]
) -> process.Running:
    """Call this in a thread of its own. `shared` and `own` name files in the setting's folder."""
    jail, folder, shape = setting.jail, setting.folder, setting.shape
    assert jail
    assert jail.jailer
    program, uid, top = Path(command[0]).resolve(), str(jail.uid), folder / process.JAIL
    with contextlib.ExitStack() as undo:
        undo.callback(cgroups.remove, folder)
        # The guest's memory, a capture of it, and the holes that it fills in an unpacked snapshot.
        copies = 3 if setting.ram else 2
        cgroup = cgroups.create(folder, cgroups.limits(shape.vcpus, shape.memory, copies))
        try:
            mounts.detach_thread(setting.ram.namespace if setting.ram else None)
            mounts.mount_ram(top, shape.memory + _ROOM)
            (root := top / program.name / uid / "root").mkdir(parents=True)
            _furnish(root, folder, jail.uid, shared, own)
            _enter_network(setting, jail.uid)
        except OSError as error:
            raise SpaceKernelsError(
                f"The VM's jail cannot be made: {error}.",
                "Run the system daemon as root, and in a container only if that is privileged.",
            ) from error
        handle = os.open(root, os.O_PATH)
        undo.callback(os.close, handle)
        largest = max([shape.memory, *((folder / name).stat().st_size for name in own)])
        jailed = [
            *(str(jail.jailer), "--id", uid, "--uid", uid, "--gid", uid),
            *("--exec-file", str(program), "--chroot-base-dir", str(top)),
            # With limits to set, the jailer would also write to cgroups that are not ours.
            *("--cgroup-version", "2", "--parent-cgroup", str(cgroup)),
            *("--resource-limit", f"fsize={largest}", "--", *command[1:]),
        ]
        running = dataclasses.replace(process.spawn(jailed, folder), root=handle)
        undo.pop_all()
    return running


def _furnish(root: Path, folder: Path, uid: int, shared: Sequence[str], own: Sequence[str]) -> None:
    for name in shared:
        if not (mode := (folder / name).stat().st_mode) & stat.S_IROTH:
            (folder / name).chmod(mode | 0o444)  # the folders above it keep other users out
        mounts.show_file(folder / name, root / name, writable=False)
    for path in (*(folder / name for name in own), *(root / name for name in base.CAPTURES)):
        if not path.exists():  # touching a disk would mark it as changed
            path.touch(0o600)
        os.chown(path, uid, uid)
    for name in own:
        mounts.show_file(folder / name, root / name, writable=True)


def _enter_network(setting: base.Setting, uid: int) -> None:
    if not setting.namespace:
        libc.call("unshare", libc.CLONE_NEWNET)
        return
    from space_kernels.netns import tap  # pyroute2 is slow to load, and only a jail needs it here

    libc.call("setns", setting.namespace.pass_fds[0], libc.CLONE_NEWNET)
    tap.give_to(uid)


def take_back(folder: Path, names: Sequence[str]) -> None:
    """Make the files of a VM that has ended the daemon's again, before other VMs share them."""
    for name in names:
        os.chown(folder / name, os.getuid(), os.getgid())
        (folder / name).chmod(0o644)
