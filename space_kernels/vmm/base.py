"""What the daemon asks of a virtual machine monitor.

A VM finds its files by fixed names in its own folder, which is its working directory. That is how
clones of one snapshot get their own disk and sockets.
"""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from space_kernels.vmm.process import Process

LINUX, INITRAMFS = "vmlinux", "initramfs"
READ_ONLY_DISKS = ("agent.disk", "root.disk")
DISK, MEMORY, STATE = "disk", "memory", "state"
API_SOCKET, LINK_SOCKET = "api.sock", "link.sock"

# The guest has one tenant, who is root in it, so hardening it against itself would only cost time.
# Huge pages would make each clone copy 2 MiB where it touched 4 KiB.
BOOT_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd i8042.nopnp "
    "mitigations=off init_on_alloc=0 audit=0 apparmor=0 nowatchdog cryptomgr.notests "
    "transparent_hugepage=madvise swiotlb=noforce"
)


@dataclass(frozen=True)
class Shape:
    vcpus: int
    memory: int


class Vm(Protocol):
    process: Process

    async def dial(self) -> socket.socket:
        """A new byte pipe to the agent. Raises OSError, or hangs, while the guest is not ready."""

    async def save_template(self) -> None:
        """Stop a booted VM for good, leaving MEMORY and STATE in its folder."""


class Vmm(Protocol):
    name: str
    # Snapshots load only where all of these are the same.
    fingerprint: dict[str, str]

    async def boot(self, folder: Path, shape: Shape) -> Vm: ...

    async def restore(self, folder: Path, shape: Shape) -> Vm: ...
