"""A VM's folder and network: made for one that is about to start, or found for one that runs."""

import contextlib
import logging
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from space_kernels.base.paths import private_folder
from space_kernels.daemon.network import Networks
from space_kernels.errors import SpaceKernelsError
from space_kernels.netns.namespaces import Namespace
from space_kernels.vmm.base import Setting, Shape, Vm, Vmm
from space_kernels.vmm.jail import Jails
from space_kernels.vmm.memory_file import RamFiles
from space_kernels.vmm.process import Process

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def new_setting(
    parent: Path,
    shape: Shape,
    networks: Networks,
    jails: Jails | None,
    *,
    prefix: str = "",
    ram: RamFiles | None = None,
) -> AsyncIterator[Setting]:
    with contextlib.ExitStack() as undo:
        if jails:
            folder, jail = jails.new_folder(private_folder(parent), prefix)
        else:
            folder, jail = Path(tempfile.mkdtemp(dir=private_folder(parent), prefix=prefix)), None
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        namespace = await networks.namespace() if shape.network else None
        if namespace:
            undo.callback(namespace.close)
        yield Setting(folder, shape, ram, namespace, jail)
        undo.pop_all()


async def adopt_vm(
    folder: Path, vmm: Vmm, shape: Shape, networks: Networks
) -> tuple[Vm, Namespace | None] | None:
    """The VM that an earlier daemon left in `folder`. One that cannot be taken over is ended."""
    if not (process := Process.adopt(folder)):
        return None
    try:
        with contextlib.ExitStack() as undo:
            process.send_signal(signal.SIGCONT)
            vm = await vmm.adopt(process, shape)
            undo.callback(vm.close)
            namespace = await networks.adopt(process) if shape.network else None
            undo.pop_all()
    except (OSError, EOFError, SpaceKernelsError) as error:
        log.warning("The VM in %s cannot be adopted: %s", folder, error)
        await process.kill()
        return None
    return vm, namespace
