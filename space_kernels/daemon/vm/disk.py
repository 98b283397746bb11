"""The guest's disk in a chain of snapshots.

The agent reports which pages it has written, and they are copied while the VM still runs. The
disk's mtime is cleared before each report, and so shows at the pause whether that was the last
word. In any doubt the whole disk is taken. A guest that lies spoils only its own snapshot.
"""

import asyncio
import contextlib
import os
from pathlib import Path

import msgspec

from space_kernels.base import files
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.extents import Extent, from_edges, merged
from space_kernels.snapshots.layout import PAGE, page_count
from space_kernels.snapshots.store import Changes, Source, Store, Unchanged, Whole
from space_kernels.vmm.base import DISK

_COPY = "disk.copy"
_ANSWER_SECONDS = 30
_HOLDS = 3


class _Report(msgspec.Struct):
    number: int
    edges: list[int]
    lost: bool  # some writes are not among them
    quiet: bool  # no write was under way


def _clear_mtime(disk: Path) -> None:
    os.utime(disk, (0, 0))  # any later write moves the time, however coarse the clock


def _in_bytes(extents: list[Extent]) -> list[tuple[int, int]]:
    return [(start * PAGE, end * PAGE) for start, end in extents]


def _plus(old: list[Extent] | None, new: list[Extent] | None) -> list[Extent] | None:
    return None if old is None or new is None else merged(old + new, len(old) + len(new))


def restore_disk(store: Store, snapshot: str, folder: Path) -> None:
    store.restore(snapshot, DISK, folder / DISK)
    _clear_mtime(folder / DISK)


class Disk:
    def __init__(self, sandbox: Sandbox, *, in_parent: bool) -> None:
        """`in_parent` if the VM's disk came from the snapshot that its next one builds on."""
        self._sandbox, folder = sandbox, sandbox.vm.process.folder
        self._path, self._copy = folder / DISK, folder / _COPY
        # What the parent lacks, and what of that the copy lacks. None stands for the whole disk.
        self._unsaved: list[Extent] | None = [] if in_parent else None
        self._uncopied = self._unsaved
        self._counted = in_parent  # they have every write from before the mtime was cleared
        self._prepared = False

    def _is_counted(self) -> bool:
        return self._counted and self._path.stat().st_mtime_ns == 0

    async def prepare(self, *, last: bool) -> None:
        """Do what can be done while the VM runs."""
        self._prepared = False
        with contextlib.suppress(TimeoutError):
            # Not needed to resume, but it makes the disk whole on its own, for export.
            await asyncio.wait_for(self._sandbox.order("flush"), _ANSWER_SECONDS)
            self._prepared = self._is_counted() or await self._count()
        if self._prepared and not last:
            await self._update_copy()
        if self._sandbox.vm.syncs_disk:
            await asyncio.to_thread(files.sync, self._path)

    async def settle(self) -> None:
        """Just before the pause. A guest that is still writing is held until its next order."""
        prepared, self._prepared = self._prepared, False
        for _ in range(_HOLDS if prepared else 0):
            if self._is_counted() or not await self._count(hold=True):
                return

    async def _count(self, *, hold: bool = False) -> bool:
        """False if the guest gives no proper report, as an agent from an earlier release."""
        self._counted, sandbox = False, self._sandbox
        with contextlib.suppress(SpaceKernelsError, ValueError, msgspec.ValidationError):
            if hold:
                await sandbox.order("disk_hold", seconds=_ANSWER_SECONDS)
            _clear_mtime(self._path)
            answer = await sandbox.order("disk_report", seconds=_ANSWER_SECONDS)
            report = msgspec.convert(answer, _Report)
            pages = page_count(self._path.stat().st_size)
            new = None if report.lost else from_edges(report.edges, pages)
            self._unsaved, self._uncopied = _plus(self._unsaved, new), _plus(self._uncopied, new)
            self._counted = report.quiet
            sandbox.post("disk_forget", number=report.number)
            return True
        return False

    async def _update_copy(self) -> None:
        try:
            if self._uncopied is None:
                await asyncio.to_thread(files.copy_sparse, self._path, self._copy)
            elif extents := _in_bytes(self._uncopied):
                await asyncio.to_thread(files.copy_extents, self._path, self._copy, extents)
        except BaseException:
            self.drop_copy()  # the host's disk may be full
            raise
        self._uncopied = []

    async def capture(self, *, last: bool) -> Source:
        """The VM must be frozen. After the `last` capture it will not run again."""
        if not self._is_counted():
            self._unsaved = self._uncopied = None
        if not last:
            await self._update_copy()
        path, unsaved = self._path if last else self._copy, self._unsaved
        self._unsaved = self._uncopied = None  # until the store has it
        _clear_mtime(self._path)
        self._counted = True
        if unsaved is None:
            return Whole(path)
        return Changes(path, extents=_in_bytes(unsaved)) if unsaved else Unchanged()

    def drop_copy(self) -> None:
        self._uncopied = self._unsaved
        self._copy.unlink(missing_ok=True)

    def capture_was_stored(self) -> None:
        self._unsaved = self._uncopied = []
