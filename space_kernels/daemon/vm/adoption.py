"""Notes of the kernels that have a VM, by which the next daemon finds them if this one is killed.

They are kept outside the VMs' folders, where no VMM can write. A power cut ends the VMs too, so
the notes need not be durable.
"""

import asyncio
import logging
import os
import shutil
import signal
from collections.abc import Collection
from pathlib import Path

import msgspec

from space_kernels.base import files
from space_kernels.base.paths import Paths, private_folder
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import Record, RunningVm
from space_kernels.errors import SpaceKernelsError
from space_kernels.netns.namespaces import Namespace
from space_kernels.snapshots.users import USERS
from space_kernels.vmm.base import Shape, Vm, Vmm
from space_kernels.vmm.process import Process, end_recorded_process

log = logging.getLogger(__name__)


class NoteFile:
    def __init__(self, paths: Paths, record: Record) -> None:
        self._path = paths.running / record.folder
        self._written: bytes | None = None

    def write(self, note: RunningVm) -> None:
        if (data := formats.encode(note)) != self._written:
            self._written = data
            try:
                files.write_atomically(self._path, data)
            except OSError:
                self._overwrite(data)

    def _overwrite(self, data: bytes) -> None:
        """This needs no free space. A full disk is just when a VM cannot be saved either."""
        try:
            with self._path.open("r+b") as file:
                file.write(data)
                file.truncate()
        except OSError:  # an outdated note could bring back a rule that was withdrawn
            self.remove()

    def remove(self) -> None:
        self._written = None
        self._path.unlink(missing_ok=True)


def read_notes(paths: Paths) -> list[RunningVm]:
    notes = []
    for path in private_folder(paths.running).iterdir():
        try:
            note = formats.decode(path.read_bytes(), RunningVm)
            if path.name == note.record.folder and (paths.vms / note.vm).is_dir():
                notes.append(note)
                continue
        except (OSError, SpaceKernelsError) as error:
            log.warning("The note %s is of no use: %s", path, error)
        path.unlink()
    return notes


def clear_vms(paths: Paths, keep: Collection[str]) -> None:
    """Remove what an earlier daemon left of its VMs, and of things half made."""
    images = (paths.pinned, *(paths.data / USERS).glob("*/pinned"))
    drafts = (draft for folder in (paths.templates, *images) for draft in folder.glob("draft-*"))
    for folder in (*private_folder(paths.vms).iterdir(), *drafts):
        if folder.name not in keep:
            clear(folder)


def clear(folder: Path) -> None:
    """Remove a VM that an earlier daemon left."""
    if folder.exists():
        end_recorded_process(folder)
        shutil.rmtree(folder)


def record_to_adopt(note: RunningVm, durable: Record | None) -> Record | None:
    """None if the daemon was killed after it had suspended or ended the kernel."""
    if not durable or durable.folder != note.record.folder:  # an earlier kernel with this id
        return note.record
    if durable.ended or durable.exact:
        return None
    newer = {name: getattr(durable, name) for name in ("snapshot", "saved", "exit_code", "lasting")}
    return msgspec.structs.replace(note.record, **newer)


async def adopt_vm(
    folder: Path, vmm: Vmm, shape: Shape, networks: Networks
) -> tuple[Vm, Namespace | None] | None:
    """The VM that an earlier daemon left in `folder`. None if it is gone, or past all use."""
    if not (process := Process.adopt(folder)):
        return None
    try:
        process.send_signal(signal.SIGCONT)
        vm = await vmm.adopt(process, shape)
    except (OSError, EOFError) as error:
        log.warning("The VM in %s cannot be adopted: %s", folder, error)
        await process.kill()
        return None
    try:
        return vm, await networks.adopt(process) if shape.network else None
    except BaseException:
        vm.close()
        raise


async def wait_for_exit(pid: int) -> None:
    try:
        handle = os.pidfd_open(pid)
    except OSError:
        return
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(handle, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(handle)
        os.close(handle)
