"""Deletes the snapshots, records and images of one user that nothing needs any more."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from space_kernels.base.tasks import Job
from space_kernels.daemon.storage.formats import Record
from space_kernels.daemon.storage.user_storage import AUTOMATIC, UserStorage
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.retention import DAY, Policy
from space_kernels.snapshots.store import Store, Summary

_PRUNE_SECONDS = 300
_DEFAULT_KEEP = 7 * DAY


class Cleanup:
    def __init__(self, storage: UserStorage, quota: Callable[[], int]) -> None:
        self._storage, self._quota = storage, quota
        self._here = Job("Removing old snapshots", self._clean_here, _PRUNE_SECONDS)
        self._bucket = Job("Removing old snapshots from S3", self._clean_bucket, _PRUNE_SECONDS)
        self._last_run, self._added = 0.0, 0
        self._points: set[str] = set()  # that the next few undos need
        storage.histories.quota = quota

    def saved(self, summary: Summary) -> None:
        self.grew(summary.stored)

    def grew(self, size: int) -> None:
        self._added += size
        if self._added > self._quota() / 20 or time.monotonic() - self._last_run > _PRUNE_SECONDS:
            self.soon()

    def soon(self) -> None:
        self._here.soon()

    async def done(self) -> None:
        with contextlib.suppress(SpaceKernelsError):  # it is logged, and tried again
            await self._here.done(0)

    async def close(self) -> None:
        await self.done()
        self._here.cancel()
        self._bucket.cancel()

    async def _clean_here(self) -> None:
        self._last_run, self._added = time.monotonic(), 0
        await asyncio.to_thread(self._prune)
        if self._storage.is_on_s3:
            self._bucket.soon()

    async def _clean_bucket(self) -> None:
        await asyncio.to_thread(self.prune_bucket)

    def _protected(self) -> set[str]:
        """Nobody knows which snapshot a damaged record names, so all of that kernel's stay."""
        storage = self._storage
        records, damaged = storage.table.read()
        needed = {record.snapshot for record in records if not record.ended} | {*storage.in_use()}
        if damaged:
            needed |= {each.id for each in storage.store().list() if each.kernel in damaged}
        return {each for each in needed if each}

    def prune_bucket(self) -> None:
        if not self._storage.store().is_new():
            replication, table = self._storage.replication, self._storage.table
            if forgotten := table.forgotten() - self._protected():
                table.were_deleted(replication.remove(forgotten))
            replication.prune(self._quota(), self._protected() | self._points)

    def _living_folders(self) -> set[str]:
        return {each.folder for each in self._storage.table.read()[0] if not each.ended}

    @contextlib.contextmanager
    def _following_snapshots(self, store: Store, records: list[Record]) -> Iterator[int]:
        """Gives the space that histories take, and then thins them as the block has the store."""
        storage, histories = self._storage, self._storage.histories
        histories.sweep(store, self._living_folders)
        living = [each for each in records if each.spec.undo and each.folder in histories.living]
        found = {each.id: histories.of(each) for each in living}
        histories.trim(found.values())
        latest = {id: each.current.number for id, each in found.items() if each.current}
        self._points = {
            points[taken].id
            for id, history in found.items()
            for points in [storage.points(id)]
            for taken in history.recent_points(points) & points.keys()
        }
        yield histories.usage(store)
        for id, number in latest.items():
            found[id].thin(storage.points(id), number)

    def _prune(self) -> None:
        table = self._storage.table
        if not (store := self._storage.store()).objects.path.exists() or store.is_new():
            return
        ended = table.ended()
        automatic = [s for s in store.list() if s.kernel in ended and s.name in AUTOMATIC]
        protected = self._protected()
        store.delete(each.id for each in automatic if each.id not in protected)
        if forgotten := table.forgotten() - protected:
            store.delete(forgotten)
            if not self._storage.is_on_s3:
                table.were_deleted(forgotten)
        records = table.read()[0]
        keep = {record.id: record.spec.profile.keep for record in records}
        with self._following_snapshots(store, records) as taken_by_histories:
            policy = Policy(_DEFAULT_KEEP, self._quota() - taken_by_histories, keep, self._points)
            store.prune(policy, now=time.time(), protected=protected)
        for kernel_id in ended - {each.kernel for each in store.list()}:
            table.delete_if_ended(kernel_id)
        self._storage.images.sweep(table.templates)
