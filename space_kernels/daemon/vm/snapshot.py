"""Turns a frozen VM into a snapshot, and a snapshot into a VM."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import msgspec

from space_kernels.daemon.link.offsets import AdoptedEndpoint
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import SnapshotMeta, StreamState
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.daemon.vm.disk import Disk, restore_disk
from space_kernels.daemon.vm.kernel_setup import guest_key
from space_kernels.daemon.vm.memory_cache import Decrypted, MemoryCache, decrypt
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.vm.setting import new_setting
from space_kernels.link.endpoint import HostEndpoint
from space_kernels.snapshots.store import (
    Changes,
    NoSuchSnapshot,
    Source,
    Store,
    Summary,
    Unchanged,
    Whole,
)
from space_kernels.vmm import base, host
from space_kernels.vmm.base import DISK, MEMORY, STATE
from space_kernels.vmm.choice import jails_for


@dataclass(frozen=True)
class Capture:
    meta: SnapshotMeta
    taken: float
    disk: Source
    exit_code: int | None


class Chain:
    """Takes one VM's snapshots, each on top of the last."""

    def __init__(
        self, sandbox: Sandbox, restored_from: str | None = None, cloned: bool = False
    ) -> None:
        self.sandbox, self._vm, self._cloned = sandbox, sandbox.vm, cloned
        self.parent = restored_from  # the snapshot that the VM's changes are counted from
        self.disk = Disk(sandbox, in_parent=restored_from is not None)

    def build_on(self, template: Callable[[], str]) -> None:
        """`template` gives a snapshot of the memory that a clone began with."""
        if self._cloned and not self.parent and self._vm.writes_diffs:
            self.parent = template()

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
            is_diff = vm.complete_capture()
            sources: dict[str, Source] = {
                STATE: Whole(vm.captured.state.path),
                MEMORY: (Changes if is_diff else Whole)(vm.captured.memory.path),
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
            self.disk.drop_capture()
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


def _endpoint(meta: SnapshotMeta) -> HostEndpoint:
    link = HostEndpoint()
    link.epoch = meta.epoch
    for state, out, in_ in zip(meta.streams, link.senders, link.receivers, strict=True):
        out.acknowledged = out.sent = state.acknowledged
        out.backlog += state.backlog
        in_.acknowledged, in_.received = state.granted, state.received
        in_.inbox += state.inbox
    return link


class Unpacked:
    """A snapshot's memory and devices, decrypted into RAM. Its VMs share the pages."""

    def __init__(self, storage: UserStorage, snapshot: str, earlier: Decrypted | None) -> None:
        self._storage, self._store, self.snapshot = storage, storage.store(), snapshot
        self.meta = formats.decode(self._store.meta(snapshot), SnapshotMeta)
        profile = self.meta.spec.profile
        config = storage.config()
        self.vmm = storage.images.vmm_for(self.meta.spec, config)
        self._jails = jails_for(config, storage.paths, self.vmm)
        self._images = storage.images.folder(self.meta.spec)
        host.require_memory(profile.memory, host.available_memory(), profile.name)
        jailed = self._jails and self._jails.jailer
        mount_point = storage.paths.state / "ram" if jailed else None
        self.decrypted = decrypt(self._store, snapshot, mount_point, earlier)

    async def start(self, networks: Networks, session: str, *, exact: bool) -> Sandbox:
        """With `exact`, the link carries on from the snapshot. Otherwise it starts a new epoch."""
        spec = self.meta.spec
        vms, ram = self._storage.paths.vms, self.decrypted.ram
        async with new_setting(vms, spec.shape, networks, self._jails, ram=ram) as setting:
            folder = setting.folder
            for name in base.READ_ONLY_DISKS:
                (folder / name).symlink_to(self._images / name)
            ram.link_into(folder)
            await asyncio.to_thread(restore_disk, self._store, self.snapshot, folder)
            link = _endpoint(self.meta) if exact and self.meta.epoch else HostEndpoint()
            vm = await self.vmm.restore(setting)
        self.decrypted.vms.append(vm.process)
        return Sandbox.restored(vm, setting.namespace, guest_key(spec.kernel), session, link)


@contextlib.asynccontextmanager
async def unpacked(
    storage: UserStorage, snapshot: str, cache: MemoryCache | None = None
) -> AsyncIterator[Unpacked]:
    earlier = cache.take() if cache else None
    try:
        source = await asyncio.to_thread(Unpacked, storage, snapshot, earlier)
    except Exception:
        if earlier:
            earlier.close_soon()
        raise
    try:
        yield source
    finally:
        if cache:
            cache.put(source.decrypted)
        else:
            source.decrypted.close_soon()
