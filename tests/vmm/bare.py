"""VMs with no daemon around them. Run as a script, it is a daemon that is killed."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
from pathlib import Path

from space_kernels.base.paths import Paths
from space_kernels.config.settings import load_config
from space_kernels.daemon.network import Networks
from space_kernels.daemon.templates.pool import fresh_clone
from space_kernels.daemon.templates.templates import VmTemplates
from tests.support import balloon


def paths_beside(home, state, *, system=False):
    """The config and templates of a test's host, and VMs that its daemon knows nothing of."""
    paths = (Paths.for_system if system else Paths.under)(Path(home))
    return dataclasses.replace(paths, state=Path(state))


@contextlib.asynccontextmanager
async def small_template(paths):
    balloon.allow_on_any_release()
    config, networks = load_config(paths.config_file), Networks(paths)
    try:
        yield await VmTemplates(paths, networks).get(config, config.profile("small"), print)
    finally:
        await networks.close()


async def evaluate(sandbox, expression):
    content = {"code": "", "silent": True, "user_expressions": {"it": expression}}
    reply = await sandbox.ask("execute_request", content)
    return reply.content["user_expressions"]["it"]["data"]["text/plain"]


async def leave_a_vm(paths, moment):
    async with small_template(paths) as template:
        sandbox = await fresh_clone(template)
        await evaluate(sandbox, "globals().update(x=41)")
        if moment == "capturing":
            sandbox.connection.close()
            await sandbox.vm.pause()
            await sandbox.vm.capture()  # a diff that is never stored
            await asyncio.wait([asyncio.create_task(sandbox.vm.capture())], timeout=0.005)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    home, state, kind, moment = sys.argv[1:]
    asyncio.run(leave_a_vm(paths_beside(home, state, system=kind == "system"), moment))
