"""Turns a frozen VM into a snapshot."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from space_kernels.daemon.link.offsets import AdoptedEndpoint
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import SnapshotMeta, StreamState
from space_kernels.daemon.vm.disk import Disk
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.link.endpoint import HostEndpoint
from space_kernels.snapshots.files import MemoryChanges
from space_kernels.snapshots.store import (
    NoSuchSnapshot,
    Source,
    Store,
    Summary,
    Unchanged,
    Whole,
)
from space_kernels.vmm.base import DISK, MEMORY, STATE


@dataclass(frozen=True)
class Capture:
    meta: SnapshotMeta
    taken: float
    disk: Source
    exit_code: int | None


class Chain:
    """Takes one VM's snapshots, each on top of the last."""

    def __init__(self, sandbox: Sandbox, template: Path, restored_from: str | None = None) -> None:
        """`template` is the folder of the one that its kernel began as, which may be gone."""
        self.sandbox, self._vm, self._template = sandbox, sandbox.vm, template
        self.parent = restored_from  # the snapshot that the VM's changes are counted from
        self.disk = Disk(sandbox, in_parent=restored_from is not None)

    def build_on(self, base_of: Callable[[Path, str], str | None]) -> None:
        """`base_of` gives a snapshot of the memory that a clone began with."""
        if (origin := self.sandbox.cloned_from) and not self.parent and self._vm.writes_diffs:
            self.parent = base_of(self._template, origin)
            if not self.parent:
                self._vm.start_new_chain()

    async def capture(self, meta: SnapshotMeta, *, last: bool) -> Capture:
        """The VM must be frozen. After the `last` capture it will not run again."""
        taken = time.time()
        await self._vm.capture()
        disk = await self.disk.capture(last=last)
        if last:
            if self.sandbox.files:
                await self.sandbox.files.drain()
            link = self.sandbox.connection.endpoint
            if isinstance(link, AdoptedEndpoint) and not link.is_settled:
                link = HostEndpoint()  # offsets that the guest never confirmed would bar a resume
            meta = msgspec.structs.replace(meta, epoch=link.epoch, streams=_streams(link))
        return Capture(meta, taken, disk, self.sandbox.exit_code)

    def save(self, store: Store, captured: Capture, kernel: str, name: str | None) -> Summary:
        vm = self._vm
        try:
            # KVM counts the first read of a page that a page server gave it as a write.
            path, has_reads = vm.captured.memory.path, self.sandbox.pager is not None
            diff = MemoryChanges(path, self._template / MEMORY, has_reads)
            memory = diff if vm.complete_capture() else Whole(path)
            sources: dict[str, Source] = {
                STATE: Whole(vm.captured.state.path),
                MEMORY: memory,
                DISK: captured.disk,
            }
            summary = store.save(
                kernel=kernel,
                name=name,
                meta=formats.encode(captured.meta),
                files=sources,
                parent=self.parent,
                created=captured.taken,
            )
        except NoSuchSnapshot:  # the parent is gone, as when the config names a new store
            vm.start_new_chain()
            self.parent = None
            raise
        finally:
            self.disk.drop_copy()
        self.parent = summary.id
        self.disk.capture_was_stored()
        vm.capture_was_stored()
        return summary


def copy_snapshot(store: Store, snapshot: str, kernel: str, name: str | None) -> Summary:
    sources: dict[str, Source] = dict.fromkeys((STATE, MEMORY, DISK), Unchanged())
    meta = store.meta(snapshot)
    return store.save(
        kernel=kernel, name=name, meta=meta, files=sources, parent=snapshot, created=time.time()
    )


def _streams(link: HostEndpoint) -> list[StreamState]:
    return [
        StreamState(
            out.acknowledged, bytes(out.backlog), in_.acknowledged, in_.received, bytes(in_.inbox)
        )
        for out, in_ in zip(link.senders, link.receivers, strict=True)
    ]
