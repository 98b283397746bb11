"""Notes of the kernels that have a VM, by which the next daemon finds them if this one is killed.

They are kept outside the VMs' folders, where no VMM can write. A power cut ends the VMs too, so
the notes need not be durable.
"""

import asyncio
import contextlib
import logging
import os
import shutil
from pathlib import Path

import msgspec

from space_kernels.base import files
from space_kernels.base.paths import Paths, private_folder
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import Record, RunningVm
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.vm.setting import adopt_vm
from space_kernels.errors import SpaceKernelsError
from space_kernels.vmm.base import Shape, Vmm
from space_kernels.vmm.choice import open_firecracker, open_qemu
from space_kernels.vmm.process import end_recorded_process

log = logging.getLogger(__name__)


class NoteFile:
    def __init__(self, paths: Paths, record: Record) -> None:
        self._path = paths.running / record.folder
        self._written: bytes | None = None

    def write(self, note: RunningVm) -> None:
        if (data := formats.encode(note)) != self._written:
            try:
                files.write_atomically(self._path, data)
                self._written = data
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
        except (msgspec.DecodeError, SpaceKernelsError) as error:
            log.warning("The note %s is of no use: %s", path, error)
        path.unlink()
    return notes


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
    return msgspec.structs.replace(note.record, snapshot=durable.snapshot, saved=durable.saved)


def open_vmm(note: RunningVm) -> Vmm:
    if note.record.blueprint.vmm == "qemu":
        return open_qemu()
    return open_firecracker(Path(note.program))[0]


async def take_over(note: RunningVm, vmm: Vmm, paths: Paths, networks: Networks) -> Sandbox:
    blueprint = note.record.blueprint
    shape = Shape(blueprint.profile.vcpus, blueprint.profile.memory, blueprint.network)
    if not (found := await adopt_vm(paths.vms / note.vm, vmm, shape, networks)):
        raise SpaceKernelsError("Its VM is gone.", "Restart the kernel.")
    vm, namespace = found
    with contextlib.suppress(OSError, EOFError):  # it then fails to answer, and is destroyed
        if await vm.is_paused():
            await vm.resume()
    return await Sandbox.adopted(vm, namespace)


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
