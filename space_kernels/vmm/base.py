"""What the daemon asks of a virtual machine monitor.

A VM finds its files by fixed names in its own folder, which is its working directory. That is how
clones of one snapshot get their own disk and sockets.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from space_kernels.netns.namespaces import Namespace
from space_kernels.vmm.memory_file import MemoryFile, RamFiles
from space_kernels.vmm.process import Process, Running, spawn

LINUX, INITRAMFS = "vmlinux", "initramfs"
READ_ONLY_DISKS = ("agent.disk", "root.disk")
DISK, MEMORY, STATE = "disk", "memory", "state"
CAPTURES = ("memory.capture", "state.capture")
API_SOCKET, LINK_SOCKET, FAULTS_SOCKET = "api.sock", "link.sock", "faults.sock"
CALL_SECONDS = 600

# The guest has one tenant, who is root in it, so hardening it against itself would only cost time.
# Huge pages would make each clone copy 2 MiB where it touched 4 KiB.
# Proactive compaction would wake an idle guest twice a second.
BOOT_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd i8042.nopnp "
    "mitigations=off init_on_alloc=0 audit=0 apparmor=0 nowatchdog cryptomgr.notests "
    "transparent_hugepage=madvise swiotlb=noforce sysctl.vm.compaction_proactiveness=0"
)


@dataclass(frozen=True)
class Shape:
    vcpus: int
    memory: int
    network: bool
    balloon: bool = True  # if the VMM has one that is safe


@dataclass(frozen=True)
class Jail:
    uid: int  # also its gid
    jailer: Path | None


@dataclass(frozen=True)
class Setting:
    """Where a VM runs."""

    folder: Path
    shape: Shape
    ram: RamFiles | None = None  # what links in the folder lead to
    namespace: Namespace | None = None  # holds the tap, if the shape has a network
    jail: Jail | None = None  # on a system daemon

    @property
    def on_demand(self) -> bool:
        """Whether the memory comes from whoever listens at FAULTS_SOCKET."""
        return bool(self.ram and MEMORY not in self.ram.files)

    async def start(
        self, command: list[str], confine: Callable[[], None] = lambda: None
    ) -> tuple[Process, "Captured"]:
        """`confine` runs in the thread that starts it."""
        prefix, fds = (
            (self.namespace.command_prefix, self.namespace.pass_fds) if self.namespace else ([], ())
        )

        def launch() -> Running:
            confine()
            return spawn([*prefix, *command], self.folder, fds)

        with contextlib.ExitStack() as undo:
            files = [undo.enter_context(contextlib.closing(MemoryFile())) for _ in CAPTURES]
            for name, file in zip(CAPTURES, files, strict=True):
                (self.folder / name).symlink_to(file.path)
            inherited = (*files, *(self.ram.files.values() if self.ram else ()))
            fds = (*fds, *(file.fd for file in inherited))
            process = await Process.start(self.folder, launch)
            undo.pop_all()
        return process, Captured(files, [str(file.path) for file in files])


class Captured:
    """Where a VMM leaves a snapshot for the daemon."""

    def __init__(self, files: Sequence[MemoryFile], names: Sequence[str]) -> None:
        self.memory, self.state = files
        self.memory_name, self.state_name = names  # as the VMM opens them

    @classmethod
    def of(cls, process: Process) -> "Captured":
        """Those that a process has already."""
        with contextlib.ExitStack() as undo:
            opened = (MemoryFile(process.open(name, os.O_RDWR)) for name in CAPTURES)
            files = [undo.enter_context(contextlib.closing(file)) for file in opened]
            links = (os.readlink(process.folder / name) for name in CAPTURES)
            captured = cls(files, CAPTURES if process.is_jailed else list(links))
            undo.pop_all()
        return captured

    def close(self) -> None:
        self.memory.close()
        self.state.close()


class Vm(Protocol):
    process: Process
    captured: Captured
    writes_diffs: bool
    syncs_disk: bool  # during a capture, which is short only if little is left to sync

    async def dial(self) -> socket.socket:
        """A new byte pipe to the agent. Raises OSError, or hangs, while the guest is not ready."""

    async def is_paused(self) -> bool: ...

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def set_balloon(self, size: int) -> None:
        """Raises OSError if it has none, or if that is not a size for it."""

    async def save_template(self) -> None:
        """Stop a booted VM for good, leaving MEMORY and STATE in its folder."""

    async def capture(self) -> None:
        """The part of a snapshot that needs a paused VM."""

    def complete_capture(self) -> bool:
        """The rest, which blocks. True if the memory is a diff over the last stored capture."""

    def capture_was_stored(self) -> None: ...

    def start_new_chain(self) -> None:
        """Make the next capture whole."""

    def close(self) -> None:
        """Free what is left once the process has ended."""


class Vmm(Protocol):
    name: str
    program: Path
    loads_on_demand: bool
    # Snapshots load only where all of these are the same.
    fingerprint: dict[str, str]

    def machine(self, shape: Shape) -> str:
        """All that it tells a guest about its hardware, which a template depends on."""

    async def boot(self, setting: Setting) -> Vm: ...

    async def restore(self, setting: Setting) -> Vm: ...

    async def adopt(self, process: Process, shape: Shape) -> Vm:
        """Take over an earlier daemon's VM, running or paused. Its next capture is whole.

        Raises OSError or EOFError if it is not a VM that had started.
        """
