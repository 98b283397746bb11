"""Jupyter kernels that each run in their own microVM.

The names in `__all__` are the Python interface. Every submodule but `integrations` is private.
"""

import importlib
from typing import TYPE_CHECKING

from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError

__all__ = [
    "AsyncFiles",
    "AsyncJob",
    "AsyncKernel",
    "BadInput",
    "Blocked",
    "CellError",
    "Change",
    "Completed",
    "FileInfo",
    "Files",
    "Job",
    "Kernel",
    "KernelInfo",
    "KernelManager",
    "NotFound",
    "NotPermitted",
    "Profile",
    "Result",
    "Rewound",
    "Snapshot",
    "SpaceKernelsError",
    "Usage",
    "async_attach",
    "async_kernels",
    "async_start",
    "attach",
    "kernels",
    "start",
]

if TYPE_CHECKING:
    from space_kernels.sdk.blocking import Files, Job, Kernel, attach, kernels, start
    from space_kernels.sdk.commands import AsyncJob, Completed
    from space_kernels.sdk.files import AsyncFiles, FileInfo
    from space_kernels.sdk.kernel import (
        AsyncKernel,
        Change,
        Rewound,
        Snapshot,
        async_attach,
        async_start,
    )
    from space_kernels.sdk.limits import Profile
    from space_kernels.sdk.listing import Blocked, KernelInfo, Usage, async_kernels
    from space_kernels.sdk.managers import KernelManager
    from space_kernels.sdk.results import CellError, Result
else:
    # On first use, since the guest and the provisioner import this package too.
    _MODULES = {
        "blocking": ("Files", "Job", "Kernel", "attach", "kernels", "start"),
        "commands": ("AsyncJob", "Completed"),
        "files": ("AsyncFiles", "FileInfo"),
        "kernel": ("AsyncKernel", "Change", "Rewound", "Snapshot", "async_attach", "async_start"),
        "limits": ("Profile",),
        "listing": ("Blocked", "KernelInfo", "Usage", "async_kernels"),
        "managers": ("KernelManager",),
        "results": ("CellError", "Result"),
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.sdk.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
