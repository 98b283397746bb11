"""The parts of this process's world that must never show in a workspace."""

import functools
import site
import sys
from pathlib import Path

from jupyter_core import paths as jupyter

from space_kernels.base.paths import Paths, shipped

_CODE = (Path(__file__).parents[2], shipped("guest"), shipped("images"))


def private_folders(paths: Paths) -> list[str]:
    """They hold keys, or code and settings that the host runs."""
    ours = (paths.config, paths.data, paths.state, paths.sockets, *_CODE)
    theirs = (
        jupyter.jupyter_runtime_dir(),
        jupyter.jupyter_data_dir(),
        jupyter.jupyter_config_dir(),
    )
    return [str(Path(each).absolute()) for each in (*ours, *theirs, site.getusersitepackages())]


@functools.cache
def python_environments() -> list[str]:
    return sorted({sys.prefix, sys.base_prefix})
