"""A Jupyter server of an earlier release starts its file server under this name."""

import runpy

runpy.run_module("space_kernels.fileserver.main", run_name="__main__")
