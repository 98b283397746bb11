"""Keeps the memory that a kernel last decrypted whole, since more forks and rollbacks follow."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from space_kernels.base import files
from space_kernels.base.threads import in_own_thread
from space_kernels.snapshots.layout import Layout, difference
from space_kernels.snapshots.store import Store
from space_kernels.vmm.base import MEMORY, STATE
from space_kernels.vmm.memory_file import RamFiles
from space_kernels.vmm.private_pages import make_private
from space_kernels.vmm.process import Process

_KEPT_SECONDS = 120


@dataclass
class Decrypted:
    """A snapshot's memory and devices, in RAM."""

    ram: RamFiles
    snapshot: str
    layout: Layout
    vms: list[Process] = field(default_factory=list)  # that have mapped it

    @property
    def mapped_by(self) -> list[Process]:
        return [vm for vm in self.vms if not vm.exited.done()]

    def close_soon(self) -> None:
        in_own_thread(self.ram.close)  # freeing gigabytes takes a while


def _may_change(earlier: Decrypted, layout: Layout, frozen: Process | None) -> bool:
    """Whether it can become `layout` unseen. A VM that is frozen gets copies of what changes."""
    if not (vms := earlier.mapped_by):
        return True
    if frozen and vms == [frozen] and earlier.layout.size == layout.size:
        pieces, stale = difference(earlier.layout, layout)
        runs = [*stale, *((page, count) for piece in pieces for page, _, count in piece.runs())]
        with contextlib.suppress(OSError):
            make_private(frozen.pid, earlier.ram.files[MEMORY].fd, runs)
            return True
    return False


def decrypt(
    store: Store,
    snapshot: str,
    mount_point: Path | None,
    earlier: Decrypted | None,
    frozen: Process | None,
) -> Decrypted:
    """Uses up `earlier`, a snapshot of the same kernel, so that only what differs is decrypted."""
    if earlier and earlier.snapshot == snapshot:
        return earlier
    with contextlib.ExitStack() as used_up, contextlib.ExitStack() as undo:
        if earlier:
            used_up.callback(earlier.ram.close)
        store.fetch(snapshot)
        if earlier and _may_change(earlier, store.layout(snapshot, MEMORY), frozen):
            ram, vms = earlier.ram, earlier.mapped_by
            used_up.pop_all()
        else:
            ram, vms = RamFiles((MEMORY, STATE), mount_point), []
        undo.callback(ram.close)
        memory = ram.files[MEMORY].path
        if earlier and ram is not earlier.ram:
            files.copy_sparse(earlier.ram.files[MEMORY].path, memory)
        layout = store.restore(snapshot, MEMORY, memory, over=earlier.layout if earlier else None)
        store.restore(snapshot, STATE, ram.files[STATE].path)
        undo.pop_all()
    return Decrypted(ram, snapshot, layout, vms)


class MemoryCache:
    def __init__(self) -> None:
        self._kept: tuple[Decrypted, asyncio.TimerHandle] | None = None

    def put(self, decrypted: Decrypted) -> None:
        self.clear()
        timer = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._expire, decrypted)
        self._kept = decrypted, timer

    def _expire(self, decrypted: Decrypted) -> None:
        if not self._kept or self._kept[0] is not decrypted:
            return
        if vms := decrypted.mapped_by:  # then keeping it costs nothing
            vms[0].exited.add_done_callback(lambda _: self._expire(decrypted))
        else:
            self.clear()

    def take(self) -> Decrypted | None:
        if not self._kept:
            return None
        (decrypted, timer), self._kept = self._kept, None
        timer.cancel()
        return decrypted

    def clear(self) -> None:
        if decrypted := self.take():
            decrypted.close_soon()
