"""The steps that take a guest's kernel from nothing to a user's own: start, warm, clone, claim."""

import itertools
import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from space_kernels.base.time_zone import Zone, local_zone
from space_kernels.config.settings import DEFAULT_PRELOAD, Profile
from space_kernels.daemon.vm import languages, voila
from space_kernels.daemon.vm.sandbox import GuestError, Sandbox
from space_kernels.daemon.workspace.local import FileService
from space_kernels.errors import SpaceKernelsError
from space_kernels.images.library import GuestKernel
from space_kernels.workspace.host.shares import Share
from space_kernels.workspace.host.view import View

HOME = "~"
_BASE_ENVIRONMENT = {"LANG": "C.UTF-8", "SHELL": "/bin/bash", "PIP_ROOT_USER_ACTION": "ignore"}
# Each of these imports something on first use, which every clone would otherwise wait for.
_FIRST_USES = (
    "print(end=''); get_ipython().display_formatter.format({'a': [1.0]}); None",
    "get_ipython().system('true')",
    "__import__('jedi'); raise ValueError",
)
# Python rewrites the bytecode that it has run a few times. Here all clones share those pages.
_CELLS_IN_TEMPLATE = 12
# A standby imports with no kernel around it, and then forks. These are known to bear both, where
# another package may look for the notebook, keep sys.stdout or start a thread.
_FIT_FOR_STANDBY = ("numpy", "pandas", "matplotlib")
log = logging.getLogger(__name__)


def guest_key(kernel: GuestKernel) -> bytes:
    """No secret: the host has checked the real signature. Not every kernel can do without one."""
    return b"" if languages.is_ipykernel(kernel) else b"guest"


def passed_environment(profile: Profile, client: Mapping[str, str]) -> dict[str, str]:
    """All of the client's environment that enters the guest, but for its time zone."""
    names = (*profile.pass_env, "JPY_SESSION_NAME")
    request = {k: v for k, v in voila.request_variables(client).items() if k not in profile.env}
    return request | {name: client[name] for name in names if name in client}


def showing(shares: Sequence[Share]) -> dict[str, Any]:
    """The rider with which version 2 of the agent shows just these folders."""
    links = {  # so that ~/models means the same on both sides
        each.root.removeprefix(each.home + "/"): each.root
        for each in shares
        if each.origin != "workspace" and each.root.startswith(each.home + "/")
        if each.home not in ("", "/root")
    }
    git_ignore = next((each.git_ignore for each in shares if each.git_ignore), "")
    roots = [each.root for each in shares]
    draft = {"draft": shares[0].root} if shares and shares[0].is_draft else {}
    return {"show": {"roots": roots, "links": links, "git_ignore": git_ignore, **draft}}


def in_zone(zone: Zone | None) -> dict[str, Any]:
    return {"zone": [zone.name, zone.data]} if zone else {}


class Place(msgspec.Struct):
    cwd: str
    env: dict[str, str]


async def place_in(sandbox: Sandbox) -> Place | None:
    """Where the guest says that its last kernel was put."""
    try:
        place = msgspec.convert(await sandbox.order("place"), Place)
    except (msgspec.ValidationError, UnicodeError):
        return None
    return None if "\0" in place.cwd else place


def standby_modules(profile: Profile) -> list[str] | None:
    """What the process that kernels are forked from imports. None if there is to be none."""
    if profile.env.get("PYTHONHASHSEED") == "random":  # a fork has its parent's
        return None
    modules = DEFAULT_PRELOAD if profile.preload is None else profile.preload
    return list(itertools.takewhile(_FIT_FOR_STANDBY.__contains__, modules))  # order can matter


class KernelSetup:
    def __init__(self, sandbox: Sandbox, kernel: GuestKernel, profile: Profile) -> None:
        self._sandbox, self._kernel, self._profile = sandbox, kernel, profile
        self._language = languages.language_of(kernel)
        self._has_launcher = languages.is_ipykernel(kernel)

    async def start(self) -> None:
        """Start the kernel for nobody in particular, if it is one that can be claimed later."""
        if languages.can_be_cloned(self._kernel):
            await self._start(HOME, {})

    async def restart(self) -> None:
        """For a guest whose kernel has exited."""
        # An older agent has no standby. It answers with an error, which nobody awaits.
        self._sandbox.post("check_standby", modules=standby_modules(self._profile))
        await self.start()
        await self.individualise()

    async def start_standby(self) -> None:
        """Before the first kernel, which is then a fork too, and so shares its memory."""
        if self._has_launcher and (modules := standby_modules(self._profile)) is not None:
            argv, env = languages.command(self._kernel, HOME), self._environment
            try:
                await self._sandbox.order("standby", argv=argv, env=env, modules=modules)
            except GuestError:
                log.info("Restarts of profile %s will start a new Python", self._profile.name)

    @property
    def _environment(self) -> dict[str, str]:
        return {**_BASE_ENVIRONMENT, **self._kernel.env, **self._profile.env}

    async def _start(self, cwd: str, extra_env: Mapping[str, str]) -> None:
        argv, env = languages.command(self._kernel, cwd), {**self._environment, **extra_env}
        await self._sandbox.start_process(argv, env, guest_key(self._kernel))

    async def _run(self, code: str, *, may_fail: bool = False, silent: bool = True) -> None:
        content = {
            "code": code,
            "silent": silent,
            "store_history": not silent,
            "stop_on_error": False,
        }
        content |= {"user_expressions": {}, "allow_stdin": False}
        reply = await self._sandbox.ask("execute_request", content)
        if reply.content.get("status") != "ok" and not may_fail:
            raise GuestError(
                f"that its kernel could not be prepared: {reply.content.get('evalue')}"
            )

    async def preload(self) -> None:
        profile = self._profile
        if not self._has_launcher:
            if profile.preload:
                raise SpaceKernelsError(
                    f"The kernel of the image {profile.image!r} is not ipykernel, so it cannot "
                    "preload modules.",
                    f"Remove profiles.{profile.name}.preload.",
                )
            return
        modules = DEFAULT_PRELOAD if profile.preload is None else profile.preload
        order = {"op": "preload", "modules": modules, "optional": profile.preload is None}
        try:
            await self._sandbox.order("launcher", order=order)
        except GuestError as error:
            raise SpaceKernelsError(
                f"Preloading failed with {error.reason}.",
                f"Correct profiles.{profile.name}.preload, or add the package to the image.",
            ) from error

    async def warm_up(self) -> None:
        await self.preload()
        if self._has_launcher:
            for code in _FIRST_USES:
                await self._run(code, may_fail=True)
            await self.settle()

    async def settle(self) -> None:
        """Do once, before the snapshot, all that would otherwise be slow the first time."""
        await self.individualise()
        await self.rehearse(_CELLS_IN_TEMPLATE)
        await self._sandbox.order("launcher", order={"op": "settle"})

    async def individualise(self) -> None:
        """Make a clone unlike its siblings. Linux goes first, as all else is seeded from it."""
        sandbox, session = self._sandbox, self._sandbox.new_session()
        await sandbox.order("entropy", entropy=os.urandom(64).hex(), set_clock=True)
        if self._has_launcher:
            order = {"op": "individualise", "session": session}
            await sandbox.order("launcher", order=order)
        elif self._language:
            await self._run(self._language.reseed(secrets.randbits(31)))

    async def rehearse(self, cells: int = 1) -> None:
        """Touch the pages that a claim and a first cell need, while nobody is waiting."""
        if not self._has_launcher:
            return
        sandbox = self._sandbox
        (empty := sandbox.vm.process.folder / "empty").mkdir()
        shares = [Share(str(empty), False, (), ())]
        await sandbox.serve_files(FileService(View(shares), sandbox.connection, lambda _: None))
        # Most clients are in this host's zone, which their claims then find in place.
        await self.claim(str(empty), {}, showing(shares) | in_zone(local_zone(os.environ)))
        for _ in range(cells):
            await self._run("1 + 1", silent=False)
        await self.claim(HOME, {}, {})
        await sandbox.order("nothing", **showing([]))
        await sandbox.serve_files(None)
        empty.rmdir()
        await sandbox.order("launcher", order={"op": "forget"})

    async def claim_ahead(self, cwd: str, env: Mapping[str, str], riders: dict[str, Any]) -> None:
        """A first claim at the top of the workspace. The client's own set-up runs beside it."""
        if not (self._has_launcher and self._sandbox.connection.endpoint.connected):
            await self.claim(cwd, env, riders)
            return
        order = {"op": "claim", "cwd": cwd, "env": env}
        self._sandbox.order_ahead("launcher", order=order, **riders)

    async def claim(self, cwd: str, env: Mapping[str, str], riders: dict[str, Any]) -> None:
        extras: dict[str, Any] = {"set_clock": True} | riders
        if self._has_launcher:
            order = {"op": "claim", "cwd": cwd, "env": env}
            await self._sandbox.order("launcher", order=order, **extras)
            return
        await self._sandbox.order("nothing", **extras)
        await (
            self._run(self._language.claim(cwd, env)) if self._language else self._start(cwd, env)
        )
