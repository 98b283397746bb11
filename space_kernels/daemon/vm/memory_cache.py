"""Keeps the memory that a kernel's last fork or rollback decrypted, since more tend to follow."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from space_kernels.base import files
from space_kernels.base.threads import in_own_thread
from space_kernels.snapshots.layout import Layout
from space_kernels.snapshots.store import Store
from space_kernels.vmm.base import MEMORY, STATE
from space_kernels.vmm.memory_file import RamFiles
from space_kernels.vmm.process import Process

_KEPT_SECONDS = 120


@dataclass
class Decrypted:
    """A snapshot's memory and devices, in RAM."""

    ram: RamFiles
    snapshot: str
    layout: Layout
    vms: list[Process] = field(default_factory=list)  # that have mapped it

    def close_soon(self) -> None:
        in_own_thread(self.ram.close)  # freeing gigabytes takes a while


def decrypt(
    store: Store, snapshot: str, mount_point: Path | None, earlier: Decrypted | None
) -> Decrypted:
    """Uses up `earlier`, a snapshot of the same kernel, so that only what differs is decrypted."""
    if earlier and earlier.snapshot == snapshot:
        return earlier
    if earlier and all(vm.exited.done() for vm in earlier.vms):
        ram = earlier.ram
    else:
        ram = RamFiles((MEMORY, STATE), mount_point)
    try:
        memory = ram.files[MEMORY].path
        if earlier and ram is not earlier.ram:
            files.copy_sparse(earlier.ram.files[MEMORY].path, memory)
        layout = store.restore(snapshot, MEMORY, memory, over=earlier.layout if earlier else None)
        store.restore(snapshot, STATE, ram.files[STATE].path)
    except BaseException:
        ram.close()
        raise
    finally:
        if earlier and ram is not earlier.ram:
            earlier.ram.close()
    return Decrypted(ram, snapshot, layout)


class MemoryCache:
    def __init__(self) -> None:
        self._kept: tuple[Decrypted, asyncio.TimerHandle] | None = None

    def put(self, decrypted: Decrypted) -> None:
        self.clear()
        self._kept = decrypted, asyncio.get_running_loop().call_later(_KEPT_SECONDS, self.clear)

    def take(self) -> Decrypted | None:
        if not self._kept:
            return None
        (decrypted, timer), self._kept = self._kept, None
        timer.cancel()
        return decrypted

    def clear(self) -> None:
        if decrypted := self.take():
            decrypted.close_soon()
