"""Kernels started from a kernelspec's `argv`, by a stock client that is told of no provisioner."""

import json

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from space_kernels.config import kernelspecs
from tests.support.notebook import PATIENCE, Frontend


def argv_manager(profile="small", interrupt_mode="signal", **traits):
    spec = json.loads((kernelspecs.folder() / f"space-{profile}/kernel.json").read_text())
    del spec["metadata"]["kernel_provisioner"]
    manager = KernelManager(shutdown_wait_time=PATIENCE, **traits)
    manager._kernel_spec = KernelSpec(**spec | {"interrupt_mode": interrupt_mode})
    return manager


class ArgvNotebook(Frontend):
    def __init__(self, manager, **options):
        self.manager = manager
        manager.start_kernel(**options)
        super().__init__(manager.get_connection_info())

    @property
    def process(self):
        return self.manager.provisioner.process

    def close(self):
        super().close()
        if self.manager.has_kernel:
            self.process.terminate()
            self.process.wait(PATIENCE)
            self.manager.shutdown_kernel(now=True)
