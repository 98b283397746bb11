"""Jupyter kernels that each run in their own microVM.

The names in `__all__` are the Python interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError

__all__ = [
    "AsyncKernel",
    "BadInput",
    "CellError",
    "Change",
    "Kernel",
    "KernelManager",
    "NotFound",
    "NotPermitted",
    "Result",
    "Rewound",
    "Snapshot",
    "SpaceKernelsError",
    "async_attach",
    "async_start",
    "attach",
    "start",
]

if TYPE_CHECKING:
    from space_kernels.sdk.blocking import Kernel, attach, start
    from space_kernels.sdk.kernel import (
        AsyncKernel,
        Change,
        Rewound,
        Snapshot,
        async_attach,
        async_start,
    )
    from space_kernels.sdk.managers import KernelManager
    from space_kernels.sdk.results import CellError, Result
else:
    # On first use, since the guest and the provisioner import this package too.
    _MODULES = {
        "blocking": ("Kernel", "attach", "start"),
        "kernel": ("AsyncKernel", "Change", "Rewound", "Snapshot", "async_attach", "async_start"),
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
