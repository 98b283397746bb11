"""The folder and the network of a VM that is about to start."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from space_kernels.base.paths import private_folder
from space_kernels.daemon.network import Networks
from space_kernels.vmm.base import Setting, Shape
from space_kernels.vmm.jail import Jails
from space_kernels.vmm.memory_file import RamFiles


async def remove_vm_folder(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)  # a large disk takes long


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
    async with contextlib.AsyncExitStack() as undo:
        if jails:
            folder, jail = jails.new_folder(private_folder(parent), prefix)
        else:
            folder, jail = Path(tempfile.mkdtemp(dir=private_folder(parent), prefix=prefix)), None
        undo.push_async_callback(remove_vm_folder, folder)
        namespace = await networks.namespace() if shape.network else None
        if namespace:
            undo.callback(namespace.close)
        yield Setting(folder, shape, ram, namespace, jail)
        undo.pop_all()
