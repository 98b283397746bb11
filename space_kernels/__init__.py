"""Jupyter kernels that each run in their own microVM.

The names in `__all__` are the Python interface. Every submodule is private.
"""

from space_kernels.errors import SpaceKernelsError

__all__ = ["SpaceKernelsError"]
