"""Gives a VM that is about to start a folder and a network, and takes them back if it fails."""

import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from space_kernels.daemon.networks import Networks
from space_kernels.paths import private_folder
from space_kernels.vmm.base import Setting, Shape


@contextlib.asynccontextmanager
async def new_setting(
    parent: Path,
    shape: Shape,
    networks: Networks,
    *,
    prefix: str = "",
    inherit: tuple[int, ...] = (),
) -> AsyncIterator[Setting]:
    with contextlib.ExitStack() as undo:
        folder = Path(tempfile.mkdtemp(dir=private_folder(parent), prefix=prefix))
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        namespace = await networks.namespace() if shape.network else None
        if namespace:
            undo.callback(namespace.close)
        yield Setting(folder, shape, inherit, namespace)
        undo.pop_all()
