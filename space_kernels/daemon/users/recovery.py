"""Gives a new daemon one user's kernels: suspended from their records, or running from notes."""

import asyncio
from collections.abc import Awaitable, Iterable

from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.storage.formats import RunningVm
from space_kernels.daemon.users.kernels import Service
from space_kernels.daemon.vm import adoption


def recover(service: Service, notes: Iterable[RunningVm]) -> dict[str, "asyncio.Task[None]"]:
    """Gives the adoption of each VM, by its folder."""
    records = {record.id: record for record in service.archive.records.all()}
    adoptions = {}
    for note in notes:
        if record := adoption.record_to_adopt(note, records.get(note.record.id)):
            kernel = service.kernels[record.id] = Kernel(record, service)
            kernel.body.on_record |= record.id in records
            adoptions[note.vm] = kernel.adopt(note)
            kernel.in_background(_await_client(service, kernel, adoptions[note.vm]))
    for record in records.values():
        if record.ended or record.id in service.kernels:
            continue
        if not record.snapshot:
            service.archive.end(record)
            continue
        kernel = service.kernels[record.id] = Kernel(record, service)
        if not record.exact:
            kernel.fell_back("Its daemon or its host stopped")
    service.archive.tidy_soon()
    service.roaming.recover()
    return adoptions


async def _await_client(service: Service, kernel: Kernel, adopted: Awaitable[None]) -> None:
    """A client takes its lease again only when it next polls, so its process stands in."""
    await adopted
    if kernel.client == 0 and not kernel.record.lasting:
        return
    if kernel.client:
        ends = (adoption.wait_for_exit(kernel.client), kernel.stopped.wait())
        _, waiting = await asyncio.wait(
            map(asyncio.create_task, ends), return_when=asyncio.FIRST_COMPLETED
        )
        for each in waiting:
            each.cancel()
    if not kernel.on_exit:
        await service.release(kernel)
