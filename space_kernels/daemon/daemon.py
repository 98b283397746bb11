"""What all of a daemon's users share: templates, pools, networks and the host's memory."""

import asyncio
import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator

from space_kernels.base import files
from space_kernels.base.paths import Paths, private_folder
from space_kernels.base.programs import Progress
from space_kernels.config.settings import Config, Profile, load_config
from space_kernels.daemon.api.callers import Callers
from space_kernels.daemon.api.monitoring import Oversight
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.network import Networks
from space_kernels.daemon.templates.pool import Pool
from space_kernels.daemon.templates.templates import TemplateSource
from space_kernels.daemon.users import recovery
from space_kernels.daemon.users.kernels import Service, resolve_id
from space_kernels.daemon.users.memory_budget import Budget
from space_kernels.daemon.users.permissions import Caller
from space_kernels.daemon.vm import adoption
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.users import USERS, encode_user

Templates = Callable[[Paths, Networks], TemplateSource]
_NAME = "name.json"
_ADOPTION_SECONDS = 5
_SHARE_OF_RAM = 0.8
log = logging.getLogger(__name__)


def clear_vms(paths: Paths, keep: Collection[str] = ()) -> None:
    """Remove what an earlier daemon left of its VMs, and of things half made."""
    pins = (paths.pinned, *(paths.data / USERS).glob("*/pinned"))
    drafts = (draft for folder in (paths.templates, *pins) for draft in folder.glob("draft-*"))
    for folder in (*private_folder(paths.vms).iterdir(), *drafts):
        if folder.name not in keep:
            adoption.clear(folder)


class Host:
    def __init__(self, paths: Paths, templates: Templates) -> None:
        self.paths, self.networks = paths, Networks(paths)
        self.templates = templates(paths, self.networks)
        self.pools: dict[str, Pool] = {}
        self.services: dict[str | None, Service] = {}
        self.closing = False
        self.oversight = Oversight(self) if paths.system else None
        self._callers = Callers()
        self._cannot_start: str | None = None

    def config(self) -> Config:
        return load_config(self.paths.config_file)

    def kernels(self) -> Iterator[Kernel]:
        for service in self.services.values():
            yield from service.kernels.values()

    def _service_of(self, user: str | None) -> Service:
        if user not in self.services:
            if user is not None:  # the folder's own name cannot always be turned back
                folder = private_folder(self.paths.state / USERS / encode_user(user))
                if not (folder / _NAME).exists():
                    named = json.dumps({"format": 1, "name": user}).encode()
                    files.write_atomically(folder / _NAME, named, durable=True)
            self.services[user] = Service(self, user)
        return self.services[user]

    async def identify(self, peer: Caller, token: str) -> Caller:
        return await self._callers.identify(peer, token, self.config().system.hub)

    def service_for(self, caller: Caller, kernel: str | None = None) -> Service:
        """The caller's own, except that the admin can name anyone's kernel."""
        own = self._service_of(caller.user)
        own.allowance.caller = caller
        if caller.user is None and self.paths.system and kernel and kernel not in own.kernels:
            owners = {id_: each for each in self.services.values() for id_ in each.kernels}
            if any(id_.startswith(kernel) for id_ in owners):
                return owners[resolve_id(kernel, owners)]
        return own

    async def recover(self) -> None:
        """Take on the kernels of the last daemon, and those of its VMs that still run."""
        notes = adoption.read_notes(self.paths)
        adoptions: dict[str, asyncio.Task[None]] = {}
        clear_vms(self.paths, keep={note.vm for note in notes})
        names = (self.paths.state / USERS).glob(f"*/{_NAME}") if self.paths.system else ()
        for user in (None, *(json.loads(file.read_bytes())["name"] for file in names)):
            own = [note for note in notes if note.user == user]
            adoptions |= recovery.recover(self._service_of(user), own)
        for note in notes:
            if note.vm not in adoptions:
                adoption.clear(self.paths.vms / note.vm)
                (self.paths.running / note.record.folder).unlink(missing_ok=True)
        kept = {kernel.record.folder for kernel in self.kernels()}
        for folder in self.paths.sockets.glob("*/"):
            # The folder may be one that the admin named, with other things in it.
            ours = not self.paths.system or (folder / "unanswered").exists()
            if ours and folder.name not in kept:
                shutil.rmtree(folder)
        if adoptions:  # a guest that does not answer must not keep all callers waiting
            await asyncio.wait(adoptions.values(), timeout=_ADOPTION_SECONDS)

    async def pool(self, config: Config, profile: Profile, progress: Progress) -> Pool:
        template = await self.templates.get(config, profile, progress)
        self._cannot_start = None
        old = self.pools.get(profile.name)
        if old and (old.template.key, old.size) == (template.key, profile.pool):
            old.template = template  # the same VM, perhaps under other settings
            return old
        pool = self.pools[profile.name] = Pool(template, profile.pool)
        stale = [self.pools.pop(name) for name in self.pools.keys() - config.profiles.keys()]
        for each in filter(None, (old, *stale)):
            await each.close()
        in_use = {each.template.key for each in self.pools.values()}
        in_use |= {kernel.record.blueprint.template for kernel in self.kernels() if kernel.resident}
        self.templates.sweep(config, in_use)
        return pool

    async def warm(self) -> None:
        """Fill every pool, so that no user waits for a template."""
        config = self.config()
        for profile in config.profiles.values():
            try:
                await (await self.pool(config, profile, log.info)).fill()
            except (SpaceKernelsError, OSError) as error:
                log.warning("The profile %r cannot start: %s", profile.name, error)
                if not self.pools:
                    self._cannot_start = f"No profile can start. {error}".partition("\n")[0]

    def memory_limit(self) -> int:
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.config().system.memory or int(ram * _SHARE_OF_RAM)

    def budget(self) -> Budget:
        fix = "Try again when one has finished, or ask your admin to raise system.memory."
        return Budget("this host's memory for kernels", self.memory_limit(), fix)

    def problems(self) -> list[str]:
        try:
            self.config()
        except SpaceKernelsError as error:
            return [error.cause]
        return [self._cannot_start] if self._cannot_start else []

    async def suspend_all(self) -> None:
        """Raises if any kernel could not be saved. That one keeps running."""
        every = (service.suspend_all() for service in self.services.values())
        for result in await asyncio.gather(*every, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def close(self) -> None:
        self.closing = True
        for kernel in self.kernels():
            kernel.closing = True
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))
        await asyncio.gather(*(service.close() for service in self.services.values()))
        await self.networks.close()
        if self.oversight:
            self.oversight.close()
