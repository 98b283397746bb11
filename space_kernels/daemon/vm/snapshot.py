"""Turns a frozen VM into a snapshot, and a snapshot into a VM."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from space_kernels.base import files
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import SnapshotMeta, StreamState
from space_kernels.daemon.storage.user_storage import Archive
from space_kernels.daemon.vm.memory_cache import Decrypted, Shelf, decrypt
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

_DISK_COPY = "disk.copy"


@dataclass(frozen=True)
class Capture:
    moment: SnapshotMeta
    taken: float
    disk: Path | None  # None: as in the parent


def _mark_saved(disk: Path) -> None:
    os.utime(disk, (0, 0))  # any later write moves the time, however coarse the clock


async def capture(sandbox: Sandbox, moment: SnapshotMeta, *, last: bool) -> Capture:
    """The VM must be frozen. After the `last` capture it will not run again."""
    taken, folder = time.time(), sandbox.vm.process.folder
    await sandbox.vm.capture()
    disk: Path | None = folder / DISK
    if sandbox.disk_in_parent and (folder / DISK).stat().st_mtime_ns == 0:
        disk = None
    elif not last:
        disk = folder / _DISK_COPY
        await asyncio.to_thread(files.copy_sparse, folder / DISK, disk)
    sandbox.disk_in_parent = False  # until the store has it
    _mark_saved(folder / DISK)
    if not last:
        return Capture(moment, taken, disk)
    if sandbox.files:
        await sandbox.files.drain()
    link = sandbox.connection.endpoint
    streams = [
        StreamState(
            out.acknowledged, bytes(out.backlog), in_.acknowledged, in_.received, bytes(in_.inbox)
        )
        for out, in_ in zip(link.senders, link.receivers, strict=True)
    ]
    return Capture(msgspec.structs.replace(moment, epoch=link.epoch, streams=streams), taken, disk)


def save(
    store: Store, sandbox: Sandbox, captured: Capture, kernel: str, name: str | None
) -> Summary:
    vm = sandbox.vm
    try:
        is_diff = vm.complete_capture()
        sources: dict[str, Source] = {
            STATE: Whole(vm.captured.state.path),
            MEMORY: (Changes if is_diff else Whole)(vm.captured.memory.path),
            DISK: Whole(captured.disk) if captured.disk else Unchanged(),
        }
        summary = store.save(
            kernel=kernel,
            name=name,
            meta=formats.encode(captured.moment),
            files=sources,
            parent=sandbox.parent,
            created=captured.taken,
        )
    except NoSuchSnapshot:  # the parent is gone, as when the config names a new store
        vm.start_new_chain()
        sandbox.parent = None
        raise
    finally:
        (vm.process.folder / _DISK_COPY).unlink(missing_ok=True)
    sandbox.parent, sandbox.disk_in_parent = summary.id, True
    vm.capture_was_stored()
    return summary


def copy_snapshot(store: Store, snapshot: str, kernel: str, name: str | None) -> Summary:
    sources: dict[str, Source] = dict.fromkeys((STATE, MEMORY, DISK), Unchanged())
    meta = store.meta(snapshot)
    return store.save(
        kernel=kernel, name=name, meta=meta, files=sources, parent=snapshot, created=time.time()
    )


def _endpoint(moment: SnapshotMeta) -> HostEndpoint:
    link = HostEndpoint()
    link.epoch = moment.epoch
    for state, out, in_ in zip(moment.streams, link.senders, link.receivers, strict=True):
        out.acknowledged = out.sent = state.acknowledged
        out.backlog += state.backlog
        in_.acknowledged, in_.received = state.granted, state.received
        in_.inbox += state.inbox
    return link


class Unpacked:
    """A snapshot's memory and devices, decrypted into RAM. Its VMs share the pages."""

    def __init__(self, archive: Archive, snapshot: str, earlier: Decrypted | None) -> None:
        self._archive, self._store, self.snapshot = archive, archive.store(), snapshot
        self.moment = formats.decode(self._store.meta(snapshot), SnapshotMeta)
        profile = self.moment.blueprint.profile
        config = archive.config()
        self.vmm = archive.pins.vmm_for(self.moment.blueprint, config)
        self._jails = jails_for(config, archive.paths, self.vmm)
        self._pins = archive.pins.folder(self.moment.blueprint)
        host.require_memory(profile.memory, host.available_memory(), profile.name)
        jailed = self._jails and self._jails.jailer
        mount_point = archive.paths.state / "ram" if jailed else None
        self.decrypted = decrypt(self._store, snapshot, mount_point, earlier)

    async def start(self, networks: Networks, *, exact: bool) -> Sandbox:
        """With `exact`, the link carries on from the snapshot. Otherwise it starts a new epoch."""
        blueprint = self.moment.blueprint
        shape = base.Shape(blueprint.profile.vcpus, blueprint.profile.memory, blueprint.network)
        vms, ram = self._archive.paths.vms, self.decrypted.ram
        async with new_setting(vms, shape, networks, self._jails, ram=ram) as setting:
            folder = setting.folder
            for name in base.READ_ONLY_DISKS:
                (folder / name).symlink_to(self._pins / name)
            ram.link_into(folder)
            await asyncio.to_thread(self._store.restore, self.snapshot, DISK, folder / DISK)
            _mark_saved(folder / DISK)
            link = _endpoint(self.moment) if exact and self.moment.epoch else None
            sandbox = Sandbox(await self.vmm.restore(setting), setting.namespace, link)
        self.decrypted.vms.append(sandbox.vm.process)
        sandbox.parent, sandbox.disk_in_parent = self.snapshot, True
        return sandbox


@contextlib.asynccontextmanager
async def unpacked(
    archive: Archive, snapshot: str, shelf: Shelf | None = None
) -> AsyncIterator[Unpacked]:
    earlier = shelf.take() if shelf else None
    try:
        source = await asyncio.to_thread(Unpacked, archive, snapshot, earlier)
    except Exception:
        if earlier:
            earlier.ram.close()
        raise
    try:
        yield source
    finally:
        if shelf:
            shelf.put(source.decrypted)
        else:
            source.decrypted.ram.close()
