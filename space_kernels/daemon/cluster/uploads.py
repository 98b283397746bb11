"""What is still to be told to one user's bucket: snapshots, and the end of kernels."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from space_kernels.base.tasks import Job
from space_kernels.daemon.storage.cleanup import Cleanup
from space_kernels.daemon.storage.user_storage import AUTOMATIC, UserStorage
from space_kernels.errors import SpaceKernelsError
from space_kernels.leases.lease import Lease
from space_kernels.snapshots.bucket import Outage
from space_kernels.snapshots.catalog import NoSuchSnapshot

T = TypeVar("T")


class Uploads:
    def __init__(self, storage: UserStorage, cleanup: Cleanup, kernels: Container[str]) -> None:
        self._storage, self._cleanup, self._kernels = storage, cleanup, kernels
        self._thread = ThreadPoolExecutor(1, "upload")
        self.ending: list[Lease] = []
        self.backlog = Job("Uploading snapshots", self._work_off_backlog)
        self.soon = self.backlog.soon

    async def run(self, upload: Callable[[], T]) -> T:
        """One at a time and in order."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, upload)

    def end(self, lease: Lease) -> None:
        self.ending.append(lease)
        self.soon()

    async def _work_off_backlog(self) -> None:
        while self.ending:
            await self.run(functools.partial(self._finish, self.ending[0]))
            del self.ending[0]
            self._cleanup.soon()
        failure = None
        for snapshot in await asyncio.to_thread(self._storage.unsent):
            try:
                await self.run(functools.partial(self._send_if_wanted, snapshot))
            except Outage:
                raise
            except SpaceKernelsError as error:  # one that is damaged must not hold up the rest
                failure = error
        if failure:
            raise failure

    def _finish(self, lease: Lease) -> None:
        if lease.end() and lease.kernel not in self._kernels:  # an id can be used again
            self._storage.replication.end(lease.kernel, AUTOMATIC)
        lease.forget()

    def _send_if_wanted(self, snapshot: str) -> None:
        if snapshot in self._storage.unsent():
            with contextlib.suppress(NoSuchSnapshot):
                self._storage.replication.send(snapshot)
