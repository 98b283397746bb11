"""The daemon under test: the product's own, plus a call that cuts a link, plus the process lane."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from space_kernels.config import Profile
from space_kernels.daemon import api
from space_kernels.daemon.main import run_daemon
from space_kernels.daemon.sandbox import Sandbox
from space_kernels.daemon.startup import Startup
from space_kernels.images.library import GuestKernel
from space_kernels.paths import Paths
from space_kernels.vmm.base import LINK_SOCKET
from space_kernels.vmm.process import Process, connect

AGENT = Path(__file__).with_name("plain_agent.py")


@dataclass
class PlainVm:
    process: Process

    async def dial(self):
        return await connect(self.process.folder / LINK_SOCKET)


@dataclass
class PlainTemplate:
    paths: Paths
    profile: Profile
    vmm_name = "process"
    warning = None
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
        sandbox = Sandbox(PlainVm(Process([sys.executable, "-P", AGENT], folder, console=True)))
        try:
            startup = Startup(sandbox, self.kernel, self.profile)
            await startup.start()
            await startup.preload()
        except BaseException:
            await sandbox.destroy()
            raise
        return sandbox


@dataclass
class PlainTemplates:
    paths: Paths

    async def get(self, config, profile, progress):
        return PlainTemplate(self.paths, profile)

    def forget_choice(self):
        pass

    def sweep(self, config, in_use):
        pass


async def cut_link(self, kernel):
    sandbox = self._service.find(kernel)._sandbox
    await sandbox.connection.established.wait()
    sandbox.connection.cut()


if __name__ == "__main__":
    api.Call._call_cut_link = cut_link
    paths = Paths.from_environment()
    templates = PlainTemplates(paths) if sys.argv[1] == "process" else None
    run_daemon(paths, templates, ready=lambda: print("ready", flush=True))
