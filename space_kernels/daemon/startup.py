"""The steps that take a guest's kernel from nothing to a user's own: start, warm, clone, claim."""

import os
import uuid
from collections.abc import Mapping
from typing import Any

from space_kernels.config import DEFAULT_PRELOAD, Profile
from space_kernels.daemon.sandbox import GuestError, Sandbox
from space_kernels.errors import SpaceKernelsError
from space_kernels.images.library import GuestKernel

_BASE_ENVIRONMENT = {"LANG": "C.UTF-8", "SHELL": "/bin/bash", "PIP_ROOT_USER_ACTION": "ignore"}
# Each of these imports something on first use, which every clone would otherwise wait for.
_FIRST_USES = (
    "print(end=''); get_ipython().display_formatter.format({'a': [1.0]}); None",
    "get_ipython().system('true')",
    "__import__('jedi'); raise ValueError",
)


async def start_kernel(sandbox: Sandbox, kernel: GuestKernel, profile: Profile) -> dict[str, Any]:
    """Start the kernel's process, and return its kernel_info once it answers."""
    sandbox.exit, sandbox.has_published = None, False
    argv = [kernel.argv[0], "{launcher}", *kernel.argv[3:]]
    env = {**_BASE_ENVIRONMENT, **kernel.env, **profile.env}
    # No key: the host has checked the signature, and the guest's own sockets are private to it.
    await sandbox.order("start", argv=argv, env=env, key="")
    while True:  # output is lost until the agent's subscription has reached the kernel
        reply = await sandbox.ask("kernel_info_request", {}, await_idle=False)
        if sandbox.has_published:
            return reply.content


async def _run_unseen(sandbox: Sandbox, code: str, *, silent: bool = True) -> None:
    content = {"code": code, "silent": silent, "store_history": False, "stop_on_error": False}
    await sandbox.ask("execute_request", content | {"user_expressions": {}, "allow_stdin": False})


async def preload(sandbox: Sandbox, profile: Profile) -> None:
    modules = DEFAULT_PRELOAD if profile.preload is None else profile.preload
    order = {"op": "preload", "modules": modules, "optional": profile.preload is None}
    try:
        await sandbox.order("launcher", order=order)
    except GuestError as error:
        raise SpaceKernelsError(
            f"Preloading failed with {error.reason}.",
            f"Correct profiles.{profile.name}.preload, or add the package to the image.",
        ) from error


async def warm_up(sandbox: Sandbox, profile: Profile) -> None:
    await preload(sandbox, profile)
    for code in _FIRST_USES:
        await _run_unseen(sandbox, code)
    await sandbox.order("launcher", order={"op": "settle"})


async def individualise(sandbox: Sandbox) -> None:
    """Make a clone unlike its siblings. Linux goes first, as all else is seeded from it."""
    sandbox.session = str(uuid.uuid4())
    await sandbox.order("entropy", entropy=os.urandom(64).hex(), set_clock=True)
    await sandbox.order("launcher", order={"op": "individualise", "session": sandbox.session})


async def rehearse(sandbox: Sandbox) -> None:
    """Touch the pages that a claim and a first cell need, while nobody is waiting."""
    for _ in range(2):
        await claim(sandbox, "~", {})
        await _run_unseen(sandbox, "pass")


async def claim(sandbox: Sandbox, cwd: str, env: Mapping[str, str]) -> None:
    await sandbox.order("launcher", order={"op": "claim", "cwd": cwd, "env": env}, set_clock=True)


def passed_environment(profile: Profile, client: Mapping[str, str]) -> dict[str, str]:
    """All of the client's environment that enters the guest."""
    return {
        name: client[name] for name in (*profile.pass_env, "JPY_SESSION_NAME") if name in client
    }
