"""The daemon under test: the product's own, with calls that cause faults, and the process lane."""

import errno
import gc
import inspect
import itertools
import os
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from space_kernels.base.paths import Paths
from space_kernels.config.settings import Profile
from space_kernels.daemon.api import handlers
from space_kernels.daemon.kernel.timers import Timers
from space_kernels.daemon.main import run_daemon
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage.kernel_table import KernelTable
from space_kernels.daemon.templates.templates import VmTemplates
from space_kernels.daemon.vm.disk import Disk
from space_kernels.daemon.vm.kernel_setup import KernelSetup
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.errors import SpaceKernelsError
from space_kernels.history.segment import Segment
from space_kernels.images.library import GuestKernel
from space_kernels.link.streams import Stream
from space_kernels.snapshots.catalog import Catalog
from space_kernels.snapshots.layout import PAGE
from space_kernels.snapshots.store import Store, Whole
from space_kernels.vmm import choice
from space_kernels.vmm.base import LINK_SOCKET, MEMORY
from space_kernels.vmm.host import cpu
from space_kernels.vmm.process import Process, connect
from tests.support import balloon

AGENT = Path(__file__).with_name("plain_agent.py")
FAULTS = SimpleNamespace(full=False, steps_left=itertools.repeat(-1))
DISKS = []
OBJECTS_OF_A_THREAD = 25
# The store's own tests cut in between its single files.
STEPS = [
    (Catalog, "commit"),
    (KernelTable, "put"),
    (Store, "collect"),
    (Segment, "add"),
    (KernelTable, "delete_if_ended"),
]


@dataclass
class PlainVm:
    process: Process

    def close(self):
        pass

    async def is_paused(self):
        return False

    async def dial(self):
        return await connect(self.process.folder / LINK_SOCKET)


class PlainVmm:
    name, program, loads_on_demand = "process", "", False
    fingerprint = property(lambda self: {})

    async def adopt(self, process, shape):
        return PlainVm(process)


@dataclass
class PlainTemplate:
    paths: Paths
    profile: Profile
    vmm = PlainVmm()
    warning = folder = None
    network, image = False, ""
    kernel = GuestKernel(
        (sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"),
        "python",
        {"PATH": os.defpath},
    )

    @property
    def key(self):
        return repr(self.profile)

    async def clone(self):
        folder = Path(tempfile.mkdtemp(dir=self.paths.vms, prefix=""))
        sandbox = Sandbox(PlainVm(Process([sys.executable, "-P", AGENT], folder)))
        try:
            startup = KernelSetup(sandbox, self.kernel, self.profile)
            if self.profile.name == "standby":  # each start here would pay for one
                await startup.start_standby()
            await startup.start()
            await startup.preload()
            await startup.settle()
        except BaseException:
            await sandbox.destroy()
            raise
        return sandbox


@dataclass
class PlainTemplates:
    paths: Paths
    networks: Networks

    async def get(self, config, profile, progress):
        return PlainTemplate(self.paths, profile)

    def forget_choice(self):
        pass

    async def sweep(self, config, in_use):
        pass


async def cut_link(self, kernel):
    sandbox = self._kernels.find(kernel).machine.sandbox
    await sandbox.until(lambda: sandbox.connection.endpoint.connected or None)
    sandbox.connection.cut()


def _connected(call, kernel):
    sandbox = call._kernels.find(kernel).machine.sandbox
    return sandbox if sandbox and sandbox.connection.endpoint.connected else None


async def cut_any_link(self, kernel):
    if sandbox := _connected(self, kernel):
        sandbox.connection.cut()
    return bool(sandbox)


async def crash_agent(self, kernel):
    """With an order that has no id: no signal can kill a guest's process 1. Gives the VMM's pid."""
    if sandbox := _connected(self, kernel):
        sandbox.connection.send(Stream.AGENT, [b"{}"])
    return sandbox and sandbox.vm.process.pid


async def crash_when_resumed(self, kernel):
    self._kernels.find(kernel).machine.sandbox.connection.send(Stream.AGENT, [b"{}"])


async def count_objects(self):
    """But for those of the pool's threads, which stay to be used again."""
    gc.collect()
    pooled = sum(each.name.startswith("daemon_") for each in threading.enumerate())
    return len(gc.get_objects()) - OBJECTS_OF_A_THREAD * pooled


async def full_next(self, kernel):
    self._kernels.find(kernel).machine.sandbox.vm.start_new_chain()


async def rename_cpu(self, name):
    real, cpu()["model name"] = cpu()["model name"], name
    return real


async def fill_disk(self, full):
    FAULTS.full = full


async def die_at(self, step):
    """The daemon will kill itself just before its `step`th lasting change from now."""
    FAULTS.steps_left = itertools.count(step, -1)


async def last_disk_change(self):
    """The bytes of a disk that the last capture took, or None if it took all."""
    extents = getattr(DISKS[0], "extents", [])
    return None if isinstance(DISKS[0], Whole) else sum(end - start for start, end in extents)


async def memory_in(self, kernel, snapshot):
    """The bytes of it that are not zero."""
    layout = self._kernels.find(kernel).machine._storage.store().layout(snapshot, MEMORY)
    return PAGE * sum(piece.live_pages() for piece in layout.pieces)


async def capture_disk(self, capture=Disk.capture, **options):
    DISKS[:] = [await capture(self, **options)]
    return DISKS[0]


def add_call(function):
    names = list(inspect.signature(function).parameters)[1:]

    async def handler(self, call):
        return await function(self, **msgspec.structs.asdict(call))

    handler.__annotations__["call"] = msgspec.defstruct("Call", [(name, Any) for name in names])
    setattr(handlers.Handlers, f"_call_{function.__name__}", handler)


def with_faults(function):
    def wrapper(*arguments, **options):
        if next(FAULTS.steps_left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULTS.full and function.__name__ == "commit":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return function(*arguments, **options)

    return wrapper


if __name__ == "__main__":
    for call in (
        cut_link,
        cut_any_link,
        crash_agent,
        crash_when_resumed,
        count_objects,
        full_next,
        rename_cpu,
        fill_disk,
        die_at,
        last_disk_change,
        memory_in,
    ):
        add_call(call)
    Disk.capture = capture_disk
    balloon.allow_on_any_release()
    for owner, name in STEPS:
        setattr(owner, name, with_faults(getattr(owner, name)))
    if sys.argv[1] == "process":  # it has no snapshots, so a kernel that is left just runs on
        Timers._due = lambda self, event: None
        choice.open_vmm = lambda name, program: PlainVmm()
    paths = Paths.from_environment()
    templates = PlainTemplates if sys.argv[1] == "process" else VmTemplates
    try:
        run_daemon(paths, templates, ready=lambda: print("ready", flush=True))
    except SpaceKernelsError as error:  # as the real commands do
        sys.exit(str(error))
