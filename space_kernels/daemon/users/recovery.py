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
from space_kernels.errors import SpaceKernelsError
from space_kernels.vmm.process import pid_of

log = logging.getLogger(__name__)


def _set_aside(kernels: UserKernels, id: str, error: SpaceKernelsError) -> None:
    kernels.set_aside[id] = told = SpaceKernelsError(
        f"Kernel {id} is set aside. {error.cause}",
        f"Its snapshots are kept: see `space-kernels snapshots {id}`, and fork one with "
        f"--snapshot. To give it up: space-kernels stop {id}",
    )
    log.error("%s", told)


async def recover(kernels: UserKernels, notes: Iterable[RunningVm]) -> list[Job]:
    """Gives the adoptions that it has begun. No kernel's fault stops another's recovery."""
    found: list[Record] = []
    try:
        found, damaged = await asyncio.to_thread(kernels.storage.table.read)
    except SpaceKernelsError as error:
        damaged = {}
        log.error("Suspended kernels are not listed. %s", error)
    durable = {record.id: record for record in found}
    living: dict[str, tuple[Record, RunningVm | None]]
    living = {record.id: (record, None) for record in found if not record.ended}
    for left in notes:
        if adoptable := adoption.record_to_adopt(left, durable.get(left.record.id)):
            living[adoptable.id] = adoptable, left
        else:
            await asyncio.to_thread(adoption.clear, kernels.storage.paths.vms / left.vm)
            adoption.NoteFile(kernels.storage.paths, left.record).remove()
    for id, damage in damaged.items():
        _set_aside(kernels, id, damage)
    adoptions = []
    for id, (record, note) in living.items():
        try:
            if not (note or record.snapshot):
                log.warning("Kernel %s is lost: its VM ended before it had a snapshot.", id)
                await asyncio.to_thread(kernels.storage.end, record)
                continue
            kernel = kernels.add(record, note, id in durable or id in damaged)
        except Exception as error:
            _set_aside(kernels, id, explain(error))
            continue
        if note:
            adoptions.append(Job(f"Adopting kernel {id}", kernel.adopt))
            adoptions[-1].soon()
        elif not record.exact and kernel.state is State.SUSPENDED:
            kernel.rewound("Its daemon or its host stopped.")
        # A reboot leaves no client, but then none has asked for the kernel's end.
        client = None if record.lasting else pid_of(record.client)
        _expect_client(kernel, note.client if note else client)
    kernels.cleanup.soon()
    return adoptions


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
