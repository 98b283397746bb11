"""The guest's disk in a chain of snapshots."""

import asyncio
import os
from pathlib import Path

from space_kernels.base import files
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.snapshots.store import Source, Store, Unchanged, Whole
from space_kernels.vmm.base import DISK

_COPY = "disk.copy"


def _mark_saved(disk: Path) -> None:
    os.utime(disk, (0, 0))  # any later write moves the time, however coarse the clock


def restore_disk(store: Store, snapshot: str, folder: Path) -> None:
    store.restore(snapshot, DISK, folder / DISK)
    _mark_saved(folder / DISK)


class Disk:
    def __init__(self, sandbox: Sandbox, *, in_parent: bool) -> None:
        """`in_parent` if the VM's disk came from the snapshot that its next one builds on."""
        folder = sandbox.vm.process.folder
        self._path, self._copy = folder / DISK, folder / _COPY
        self._in_parent = in_parent

    async def capture(self, *, last: bool) -> Source:
        """The VM must be frozen. After the `last` capture it will not run again."""
        source: Source = Whole(self._path)
        if self._in_parent and self._path.stat().st_mtime_ns == 0:
            source = Unchanged()
        elif not last:
            source = Whole(self._copy)
            await asyncio.to_thread(files.copy_sparse, self._path, self._copy)
        self._in_parent = False  # until the store has it
        _mark_saved(self._path)
        return source

    def drop_capture(self) -> None:
        self._copy.unlink(missing_ok=True)

    def capture_was_stored(self) -> None:
        self._in_parent = True
