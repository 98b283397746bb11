"""One user's kernels on many hosts: finds those of the others, and hands its own back."""

import asyncio
import contextlib
import logging
from typing import Protocol

from space_kernels.base.tasks import spawn
from space_kernels.daemon.cluster.ownership import LeasedOwnership
from space_kernels.daemon.cluster.this_host import ThisHost
from space_kernels.daemon.cluster.uploads import Uploads
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.ownership import Ownership
from space_kernels.daemon.kernel.services import Services
from space_kernels.daemon.storage.formats import Record
from space_kernels.errors import SpaceKernelsError
from space_kernels.leases.lease import Lease, Phase
from space_kernels.snapshots.bucket import Outage

_LOOK_SECONDS = 3  # that a list or a start waits for the store
_CLOSING_LEASES = 10  # that a system daemon waits out an outage, as its host may not come back
log = logging.getLogger(__name__)


class Kernels(Protocol):
    by_id: dict[str, Kernel]
    unread: SpaceKernelsError | None

    def add(self, record: Record) -> Kernel: ...

    async def stop(self, kernel: Kernel) -> None: ...


class Cluster:
    def __init__(self, kernels: Kernels, services: Services) -> None:
        self._kernels, self._storage = kernels, services.storage
        self.host = ThisHost(self._storage)
        self._uploads = Uploads(self._storage, services.cleanup, kernels.by_id)
        self._looking: asyncio.Task[None] | None = None
        self._stopping: list[str] = []
        self._ended_meanwhile: set[str] = set()  # whose claims a listing under way may still show

    def ownership_of(self, kernel: Kernel) -> Ownership:
        with contextlib.suppress(SpaceKernelsError):  # with no config, it may have a lease
            if not self._storage.s3:
                return Ownership()
        return LeasedOwnership(kernel, self.host, self._uploads, lambda: self._kernels.stop(kernel))

    def _leased(self) -> dict[str, LeasedOwnership]:
        every = {id: kernel.ownership for id, kernel in self._kernels.by_id.items()}
        return {id: each for id, each in every.items() if isinstance(each, LeasedOwnership)}

    def recover(self) -> None:
        """Call this once the kernels of the last daemon are back."""
        if not (holder := self.host.holder):
            return
        alive = {(each.id, each.record.created) for each in self._kernels.by_id.values()}
        for standing in holder.standings():
            if (standing.kernel, standing.life) not in alive:
                lease = Lease(holder, standing.kernel, standing.life)
                self._uploads.end(lease) if lease.phase is Phase.ENDING else lease.forget()
        self._uploads.soon()
        if alive or self._storage.user is None:  # other users' when they next call
            self._look()

    def _look(self) -> "asyncio.Task[None]":
        if not self._looking or self._looking.done():
            self._looking = spawn("Looking for other hosts' kernels", self._follow_claims())
        return self._looking

    async def before(self, call: str, kernel: str | None) -> None:
        """Learn of other hosts' kernels, if the call may be about one."""
        kernels = self._kernels.by_id
        about_unknown = kernel is not None and kernel not in kernels
        if not (call == "list" or about_unknown) or call in ("signal", "release"):
            return
        if not self._storage.is_on_s3:
            return
        # An outage must not stop work here, but nor is it proof that a kernel is gone.
        optional = call in ("list", "start", "snapshots", "fork") or any(
            id.startswith(kernel or "") for id in kernels
        )
        passed_over = SpaceKernelsError if call == "list" and kernels else Outage
        with contextlib.suppress(*(passed_over, TimeoutError) if optional else ()):
            async with asyncio.timeout(_LOOK_SECONDS if optional else None):
                if self._looking:  # one that is under way may have listed too early
                    await asyncio.wait([self._looking])
                await asyncio.wait([look := self._look()])
                if not look.cancelled():
                    look.result()

    async def _follow_claims(self) -> None:
        # A kernel whose record is unread here may be newer than its claim.
        if self._kernels.unread or not (holder := self.host.holder):
            return
        ending = (lease.kernel for lease in self._uploads.ending)
        self._ended_meanwhile = {*self._stopping, *ending}
        claims = {claim.kernel: claim for claim in await asyncio.to_thread(holder.registry.all)}
        for id, ownership in self._leased().items():
            await ownership.follow(claims.get(id))
        for id in claims.keys() - self._kernels.by_id.keys() - self._ended_meanwhile:
            try:
                self._kernels.add(self.host.record_of(claims[id]))
                self._leased()[id].is_elsewhere(claims[id])
            except SpaceKernelsError as error:
                log.warning("Kernel %s is not listed: %s", id, error)

    def ending(self, kernel: Kernel) -> None:
        """It has been stopped, and must not be found again in the bucket."""
        if isinstance(kernel.ownership, LeasedOwnership):
            self._ended_meanwhile.add(kernel.id)
            self._stopping.append(kernel.id)

    async def ended(self, kernel: Kernel) -> None:
        """Its end is on record here. Its claim follows in the background."""
        if isinstance(kernel.ownership, LeasedOwnership):
            if lease := await kernel.ownership.end():
                self._uploads.end(lease)
            self._stopping.remove(kernel.id)

    async def hand_back(self, *, closing: bool = False) -> None:
        """Upload all, and give up the lease of every suspended kernel. Raises if that fails."""
        if not (self._storage.is_on_s3 and (holder := self.host.holder)):
            return
        for_long = closing and self._storage.paths.system
        patience = holder.seconds * (_CLOSING_LEASES if for_long else 1)
        try:
            await asyncio.gather(*(each.hand_back(patience) for each in self._leased().values()))
            self._uploads.soon()
            await self._uploads.backlog.done(patience)
        except SpaceKernelsError as error:
            raise SpaceKernelsError(
                f"Kernels are saved on this host, but others cannot resume them yet. {error.cause}",
                f"The upload is tried again for as long as a daemon runs here. {error.fix}",
            ) from error

    async def close(self) -> None:
        try:
            await self.hand_back(closing=True)
        except SpaceKernelsError as error:
            log.error("%s", error)
        self._uploads.backlog.cancel()
        if self._looking:
            self._looking.cancel()
        for ownership in self._leased().values():
            ownership.close()
