"""Gives a new daemon one user's kernels: suspended from their records, or running from notes."""

import asyncio
import logging
from collections.abc import Iterable

from space_kernels.base.tasks import Job, explain, spawn
from space_kernels.daemon.kernel.kernel import Attachment, Kernel
from space_kernels.daemon.kernel.lifecycle import State
from space_kernels.daemon.storage.formats import Record, RunningVm
from space_kernels.daemon.users.kernels import UserKernels
from space_kernels.daemon.vm import adoption
from space_kernels.errors import SpaceKernelsError, Unreachable
from space_kernels.vmm.process import pid_of

_LONGEST_RETRY_SECONDS = 300
log = logging.getLogger(__name__)


def _set_aside(kernels: UserKernels, id: str, error: SpaceKernelsError) -> None:
    kernels.set_aside[id] = told = SpaceKernelsError(
        f"Kernel {id} is set aside. {error.cause}",
        f"Its snapshots are kept: see `space-kernels snapshots {id}`, and fork one with "
        f"--snapshot. To give it up: space-kernels stop {id}",
    )
    log.error("%s", told)


class Recovery(Job):
    """It is tried again while the records cannot be read. No kernel's fault stops another's."""

    def __init__(self, kernels: UserKernels, notes: Iterable[RunningVm]) -> None:
        super().__init__("Recovering kernels", self._recover, _LONGEST_RETRY_SECONDS)
        self._kernels, self._notes = kernels, {note.record.id: note for note in notes}
        self._seen: set[str] = set()
        self.adoptions: list[Job] = []

    async def _recover(self) -> None:
        kernels = self._kernels
        self._seen |= kernels.by_id.keys()
        try:
            found, damaged = await asyncio.to_thread(kernels.storage.table.read)
            kernels.unread = None
        except Exception as error:
            found, damaged, failure = [], {}, explain(error)
            cause = f"Suspended kernels are not listed. {failure.cause}"
            kernels.unread = Unreachable(cause, failure.fix)
        durable = {record.id: record for record in found}
        living = {record.id for record in found if not record.ended}
        for id in sorted({*living, *self._notes, *damaged} - self._seen - kernels.by_id.keys()):
            self._seen.add(id)
            if id in damaged:
                _set_aside(kernels, id, damaged[id])
            try:
                await self._bring_back(durable.get(id), self._notes.get(id), id in damaged)
            except Exception as error:
                _set_aside(kernels, id, explain(error))
        if kernels.unread:
            raise kernels.unread
        kernels.cleanup.soon()
        kernels.cluster.recover()

    async def _bring_back(
        self, durable: Record | None, note: RunningVm | None, is_damaged: bool
    ) -> None:
        kernels, record = self._kernels, note and adoption.record_to_adopt(note, durable)
        if note and not record:
            adoption.NoteFile(kernels.storage.paths, note.record).remove()
            folder, note = kernels.storage.paths.vms / note.vm, None
            Job("Removing a VM", lambda: asyncio.to_thread(adoption.clear, folder)).soon()
        if not (record := record or durable) or record.ended:
            return
        kernel = kernels.add(record, note, bool(durable) or is_damaged)
        if note:
            self.adoptions.append(Job(f"Adopting kernel {record.id}", kernel.adopt))
            self.adoptions[-1].soon()
        elif not record.snapshot:
            log.warning("Kernel %s is lost: its VM ended before it had a snapshot.", record.id)
            await kernels.stop(kernel)
            return
        elif not record.exact and kernel.state is State.SUSPENDED:
            kernel.rewound("Its daemon or its host stopped.")
        if record.rewinding:
            self.adoptions.append(
                Job(f"Rewinding the files of kernel {record.id}", kernel.finish_rewind)
            )
            self.adoptions[-1].soon()
        # A reboot leaves no client, but then none has asked for the kernel's end.
        client = None if record.lasting else pid_of(record.client)
        _expect_client(kernel, note.client if note else client)


def _expect_client(kernel: Kernel, pid: int | None) -> None:
    """A client attaches again only when it next polls, so its process stands in."""

    async def watch() -> None:
        if pid:
            ends = (adoption.wait_for_exit(pid), kernel.stopped.wait())
            tasks = [asyncio.create_task(each) for each in ends]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for each in tasks:
                each.cancel()
        await kernel.detach(stand_in)

    kernel.attach(stand_in := Attachment(pid or 0))
    if pid != 0 or kernel.record.lasting:
        spawn(f"Waiting for the client of kernel {kernel.id}", watch())
