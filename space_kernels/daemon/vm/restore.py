"""Turns a snapshot into a VM."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable

from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import SnapshotMeta
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.daemon.vm.disk import restore_disk
from space_kernels.daemon.vm.kernel_setup import guest_key
from space_kernels.daemon.vm.memory_cache import Decrypted, MemoryCache, decrypt
from space_kernels.daemon.vm.pager import Pager, PageServers
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.vm.setting import new_setting
from space_kernels.link.endpoint import HostEndpoint
from space_kernels.pager import protocol, userfault
from space_kernels.vmm import base, host
from space_kernels.vmm.base import MEMORY, STATE
from space_kernels.vmm.choice import jails_for
from space_kernels.vmm.memory_file import RamFiles
from space_kernels.vmm.process import Process


def loads_on_demand(vmm: base.Vmm) -> bool:
    return vmm.loads_on_demand and not userfault.obstacle()


def _endpoint(meta: SnapshotMeta) -> HostEndpoint:
    link = HostEndpoint()
    link.epoch = meta.epoch
    for state, out, in_ in zip(meta.streams, link.senders, link.receivers, strict=True):
        out.acknowledged = out.sent = state.acknowledged
        out.backlog += state.backlog
        in_.acknowledged, in_.received = state.granted, state.received
        in_.inbox += state.inbox
    return link


class Restorable:
    """A snapshot that this host can run.

    Its memory is loaded on demand, or else decrypted into RAM, where its VMs share the pages.
    """

    def __init__(
        self, storage: UserStorage, snapshot: str, servers: PageServers | None, cache: MemoryCache
    ) -> None:
        self._storage, self._store, self.snapshot = storage, storage.store(), snapshot
        self._store.begin(snapshot)
        self.meta = formats.decode(self._store.meta(snapshot), SnapshotMeta)
        profile = self.meta.spec.profile
        config = storage.config()
        self.vmm = storage.images.vmm_for(self.meta.spec, config)
        self._jails = jails_for(config, storage.paths, self.vmm)
        self._images = storage.images.folder(self.meta.spec)
        host.require_memory(profile.memory, host.available_memory(), profile.name)
        jailed = self._jails and self._jails.jailer
        self._mount_point = storage.paths.state / "ram" if jailed else None
        self._servers = servers if loads_on_demand(self.vmm) else None
        self._cache = cache
        self.decrypted: Decrypted | None = None

    async def start(
        self,
        networks: Networks,
        session: str,
        warn: Callable[[str], None],
        *,
        exact: bool,
        frozen: Process | None,
    ) -> Sandbox:
        """With `exact`, the link carries on from the snapshot. Otherwise it starts a new epoch.

        `frozen` is the VM that the new one is to replace.
        """
        spec, vms, pager = self.meta.spec, self._storage.paths.vms, None
        link = _endpoint(self.meta) if exact and self.meta.epoch else HostEndpoint()
        async with contextlib.AsyncExitStack() as stack:
            if self._servers:
                pager = Pager(self._servers, lambda: self._store, self.snapshot, warn)
                self._servers.prepare()
                job, ram = await asyncio.to_thread(self._open_on_demand)
                stack.callback(ram.close)
            else:
                ram = await self._decrypt(frozen)
            setting = await stack.enter_async_context(
                new_setting(vms, spec.shape, networks, self._jails, ram=ram)
            )
            for name in base.READ_ONLY_DISKS:
                (setting.folder / name).symlink_to(self._images / name)
            ram.link_into(setting.folder)
            await asyncio.to_thread(restore_disk, self._store, self.snapshot, setting.folder)
            async with pager.starting(setting.folder, job) if pager else contextlib.nullcontext():
                vm = await self.vmm.restore(setting)
        if self.decrypted:
            self.decrypted.vms.append(vm.process)
        sandbox = Sandbox.restored(vm, setting.namespace, guest_key(spec.kernel), session, link)
        sandbox.pager = pager
        return sandbox

    def _open_on_demand(self) -> tuple[protocol.Job, RamFiles]:
        store, template = self._store, self._storage.paths.templates / self.meta.spec.template
        places = os.fsencode(store.objects.path), os.fsencode(template / MEMORY)
        layout = store.open_on_demand(self.snapshot, MEMORY)
        job = protocol.Job(protocol.FORMAT, store.sealer().key, *places, layout, [])
        with contextlib.ExitStack() as undo:
            ram = undo.enter_context(contextlib.closing(RamFiles([STATE], self._mount_point)))
            store.restore(self.snapshot, STATE, ram.files[STATE].path)
            undo.pop_all()
        return job, ram

    async def _decrypt(self, frozen: Process | None) -> RamFiles:
        self.decrypted = self.decrypted or await asyncio.to_thread(
            decrypt, self._store, self.snapshot, self._mount_point, self._cache.take(), frozen
        )
        return self.decrypted.ram


@contextlib.asynccontextmanager
async def restorable(
    storage: UserStorage, snapshot: str, servers: PageServers | None, cache: MemoryCache | None
) -> AsyncIterator[Restorable]:
    """Without `servers`, its memory is decrypted whole. `cache` then keeps that."""
    source = await asyncio.to_thread(Restorable, storage, snapshot, servers, cache or MemoryCache())
    try:
        yield source
    finally:
        if source.decrypted:
            cache.put(source.decrypted) if cache else source.decrypted.close_soon()
