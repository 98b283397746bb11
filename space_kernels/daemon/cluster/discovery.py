"""One user's kernels on many hosts: finds those of the others, and uploads what is made here."""

import asyncio
import contextlib
import functools
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import msgspec

from space_kernels.base import files
from space_kernels.base.tasks import Job
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import Record, VmSpec
from space_kernels.daemon.storage.user_storage import AUTOMATIC
from space_kernels.errors import SpaceKernelsError
from space_kernels.leases.claim import Claim
from space_kernels.leases.lease import Holder, Lease, Phase
from space_kernels.leases.registry import Registry
from space_kernels.snapshots.bucket import Outage
from space_kernels.snapshots.catalog import NoSuchSnapshot
from space_kernels.snapshots.objects import Folder
from space_kernels.snapshots.settings import S3
from space_kernels.workspace.host import off_limits

if TYPE_CHECKING:
    from space_kernels.daemon.users.kernels import Service

T = TypeVar("T")
_LOOK_SECONDS = 3  # that a list or a start waits for the store
_CLOSING_LEASES = 10  # that a system daemon waits out an outage, as its host may not come back
# Neither a lease nor the rest of the daemon may wait for a thread that an upload holds.
_uploads = ThreadPoolExecutor(4, "upload")
_cleaner = ThreadPoolExecutor(1, "clean-up")
_requests = ThreadPoolExecutor(64, "lease")
log = logging.getLogger(__name__)


class Roaming:
    def __init__(self, service: "Service") -> None:
        self._service, self.archive = service, service.archive
        self._holders: dict[S3, Holder] = {}
        self._one_upload = asyncio.Lock()
        self._looking: asyncio.Task[None] | None = None
        self._ending: list[Lease] = []
        self._stopping: list[str] = []
        self._ended_meanwhile: set[str] = set()  # whose claims a listing under way may still show
        self._backlog = Job("Uploading snapshots", self._work_off_backlog)
        self._pruning = Job("Cleaning up the bucket", self._prune)
        self.archive.on_tidied = self._prune_soon

    @property
    def holder(self) -> Holder | None:
        """None unless the store is on S3."""
        if not (s3 := self.archive.s3):
            return None
        if s3 not in self._holders:
            archive = self.archive
            token = archive.paths.state / "host-token"
            if not token.exists():
                files.write_atomically(token, secrets.token_hex(16).encode(), durable=True)
            name = archive.config().system.host or os.environ.get("SPACE_KERNELS_HOST")
            self._holders[s3] = Holder(
                token.read_text(),
                name or socket.gethostname(),
                s3.lease,
                Registry(archive.bucket(s3), lambda: archive.mirror().remote()),
                Folder(archive.leases(s3)),
            )
        return self._holders[s3]

    @staticmethod
    async def request(call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(_requests.submit(call))

    async def upload(self, call: Callable[[], T]) -> T:
        """One at a time and in order, even if the caller stops waiting."""

        async def in_turn() -> T:
            async with self._one_upload:
                return await asyncio.wrap_future(_uploads.submit(call))

        return await asyncio.shield(_unwatched(asyncio.create_task(in_turn())))

    def recover(self) -> None:
        """Call this once the kernels of the last daemon are back."""
        try:
            standings = holder.standings() if (holder := self.holder) else []
        except SpaceKernelsError as error:
            log.warning("%s", error)
            return
        alive = {(each.id, each.record.created) for each in self._service.kernels.values()}
        for standing in standings:
            if holder and (standing.kernel, standing.life) not in alive:
                lease = Lease(holder, standing.kernel, standing.life)
                if lease.phase is Phase.ENDING:
                    self._ending.append(lease)
                else:
                    lease.forget()
        if holder:
            self.upload_soon()
        if holder and (alive or self.archive.user is None):  # other users' when they next call
            self._look().add_done_callback(_log_failure)

    # Kernels that are elsewhere.

    def _look(self) -> "asyncio.Task[None]":
        if not self._looking or self._looking.done():
            self._looking = _unwatched(asyncio.create_task(self._follow_claims()))
        return self._looking

    async def before(self, call: str, kernel: str | None) -> None:
        """Learn of other hosts' kernels, if the call may be about one."""
        kernels = self._service.kernels
        about_unknown = kernel is not None and kernel not in kernels
        if not (call == "list" or about_unknown) or call in ("signal", "release"):
            return
        if not self.archive.is_on_s3:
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
                await asyncio.shield(self._look())

    async def _follow_claims(self) -> None:
        if not (holder := self.holder):
            return
        self._ended_meanwhile = {*self._stopping, *(lease.kernel for lease in self._ending)}
        claims = {claim.kernel: claim for claim in await self.request(holder.registry.all)}
        for kernel in list(self._service.kernels.values()):
            await kernel.keeper.follow(claims.get(kernel.id))
        for id, claim in claims.items():
            if id not in self._service.kernels and id not in self._ended_meanwhile:
                try:
                    record = self.record_of(claim)
                except SpaceKernelsError as error:
                    log.warning("Kernel %s is not listed: %s", id, error)
                    continue
                self._service.kernels[id] = kernel = Kernel(record, self._service)
                kernel.keeper.is_elsewhere(claim)

    def record_of(self, claim: Claim) -> Record:
        record = formats.decode(claim.record, Record)
        record.blueprint = self.for_this_host(record.blueprint)
        return record

    def for_this_host(self, blueprint: VmSpec) -> VmSpec:
        """A workspace was planned to hide another host's keys and state. It must hide these too."""
        if not (blueprint.share and self.archive.s3) or self.archive.user is not None:
            return blueprint
        private = [*off_limits.private_folders(self.archive.paths)]
        private += self.archive.config().private_paths
        conceal = tuple(dict.fromkeys((*blueprint.share.conceal, *private)))
        share = msgspec.structs.replace(blueprint.share, conceal=conceal)
        return msgspec.structs.replace(blueprint, share=share)

    async def drop(self, kernel: Kernel) -> None:
        """It was stopped on another host."""
        await self._service.stop(kernel)

    # What is still to be told to the bucket.

    @contextlib.asynccontextmanager
    async def ending(self, kernel: Kernel) -> AsyncIterator[None]:
        """The block ends the kernel's record here. Its claim follows in the background."""
        self._ended_meanwhile.add(kernel.id)
        self._stopping.append(kernel.id)
        try:
            yield
        finally:
            try:
                if lease := await kernel.keeper.end():
                    self._ending.append(lease)
                    self.upload_soon()
            finally:
                self._stopping.remove(kernel.id)

    def upload_soon(self) -> None:
        self._backlog.soon()

    async def _work_off_backlog(self) -> None:
        while self._ending:
            await self.upload(functools.partial(self._finish, self._ending[0]))
            del self._ending[0]
            self._prune_soon()
        failure = None
        for snapshot in await self.request(self.archive.unsent):
            try:
                await self.upload(functools.partial(self._send_if_wanted, snapshot))
            except Outage:
                raise
            except SpaceKernelsError as error:  # one that is damaged must not hold up the rest
                failure = error
        if failure:
            raise failure

    def _finish(self, lease: Lease) -> None:
        again = self._service.kernels.get(lease.kernel)  # an id can be used again
        if lease.end() and not again:
            self.archive.shipping.end(lease.kernel, AUTOMATIC)
        lease.forget()

    def _send_if_wanted(self, snapshot: str) -> None:
        if snapshot in self.archive.unsent():
            with contextlib.suppress(NoSuchSnapshot):
                self.archive.shipping.send(snapshot)

    def _prune_soon(self) -> None:
        if self.archive.is_on_s3:
            self._pruning.soon()

    async def _prune(self) -> None:
        try:
            await asyncio.wrap_future(_cleaner.submit(self.archive.prune_bucket))
        except SpaceKernelsError as error:  # it is due again with the next snapshots
            log.warning("Old snapshots were not removed from the bucket: %s", error)

    async def hand_back(self, *, closing: bool = False) -> None:
        """Upload all, and give up the lease of every suspended kernel. Raises if that fails."""
        if not (self.archive.is_on_s3 and (holder := self.holder)):
            return
        for_long = closing and self.archive.paths.system
        patience = holder.seconds * (_CLOSING_LEASES if for_long else 1)
        keepers = [kernel.keeper for kernel in self._service.kernels.values()]
        try:
            await asyncio.gather(*(keeper.hand_back(patience) for keeper in keepers))
            self.upload_soon()
            await self._backlog.done(patience)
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
        self.archive.on_tidied = lambda: None
        self._backlog.cancel()
        self._pruning.cancel()
        if self._looking:
            self._looking.cancel()
        for kernel in self._service.kernels.values():
            kernel.keeper.close()


def _unwatched(task: "asyncio.Task[T]") -> "asyncio.Task[T]":
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


def _log_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and task.exception():
        log.warning("%s", task.exception())
