"""Reads and applies drafts, of living kernels and of those that have ended."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from space_kernels.daemon.kernel import notices
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import State
from space_kernels.daemon.kernel.services import Services
from space_kernels.daemon.storage.formats import VmSpec
from space_kernels.daemon.storage.user_storage import DRAFT
from space_kernels.daemon.vm.restore import restorable
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.workspace.draft import GuestDraft, has_unapplied
from space_kernels.errors import BadInput, SpaceKernelsError
from space_kernels.snapshots.store import Summary
from space_kernels.workspace.host.visitor import Visitor

T = TypeVar("T")
Work = Callable[[GuestDraft, Visitor], T]
_ANSWER_SECONDS = 30


def _draft_in(sandbox: Sandbox, spec: VmSpec) -> GuestDraft:
    """For use from a thread."""
    assert spec.share
    loop = asyncio.get_running_loop()

    def order(op: str, **arguments: Any) -> dict[str, Any]:
        asking = sandbox.order(op, seconds=_ANSWER_SECONDS, **arguments)
        return asyncio.run_coroutine_threadsafe(asking, loop).result()

    return GuestDraft(order, spec.share.root, spec.profile.disk)


class Drafts:
    def __init__(self, services: Services, admit: Callable[[VmSpec], Awaitable[None]]) -> None:
        self._services, self._admit = services, admit
        self._one_vm = asyncio.Lock()

    async def of_kernel(self, kernel: Kernel, work: Work[T]) -> T:
        if not kernel.record.spec.has_draft:
            raise BadInput(
                f"Kernel {kernel.id} has no draft.", 'Start one with workspace = "draft".'
            )
        async with kernel.awake() as sandbox:
            return await self._do(sandbox, kernel.record.spec, work)

    async def of_snapshot(self, snapshot: Summary, work: Work[T]) -> T:
        async with self._one_vm, self._vm_of(snapshot) as (sandbox, spec):
            return await self._do(sandbox, spec, work)

    @contextlib.asynccontextmanager
    async def _vm_of(self, snapshot: Summary) -> AsyncIterator[tuple[Sandbox, VmSpec]]:
        """It gets no gateway, and none of its calls on files is answered."""
        services = self._services
        async with restorable(services.storage, snapshot.id, services.page_servers, None) as source:
            if not (spec := source.meta.spec).has_draft:
                raise BadInput("That kernel had no draft.", "See: space-kernels snapshots")
            await self._admit(spec)
            sandbox = await source.start(
                services.networks, "", lambda _: None, exact=False, frozen=None
            )
            try:
                await sandbox.greet()
                yield sandbox, spec
            finally:
                await sandbox.destroy()

    async def _do(self, sandbox: Sandbox, spec: VmSpec, work: Work[T]) -> T:
        assert spec.share
        shares = replace(spec.share, writable=True), *spec.mounts
        async with self._services.workspaces.visit(shares) as server:
            return await asyncio.to_thread(work, _draft_in(sandbox, spec), Visitor(server))

    async def keep(self, kernel: Kernel) -> SpaceKernelsError | None:
        """For a kernel that is about to be stopped. Gives a warning if it has kept anything."""
        record, machine = kernel.record, kernel.machine
        is_there = (machine.has_vm or record.snapshot) and not kernel.ownership.elsewhere
        if not (record.spec.has_draft and is_there) or kernel.state in (
            State.STARTING,
            State.STOPPED,
        ):
            return None
        has_changes = None
        with contextlib.suppress(SpaceKernelsError):
            has_changes = await self.of_kernel(kernel, has_unapplied)
        if has_changes is False or not await kernel.set_aside(DRAFT):
            return None
        return notices.draft_kept(kernel.id, record.spec.profile.keep, is_sure=bool(has_changes))
