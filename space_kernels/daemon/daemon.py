"""The daemon as a whole: its users, and what they share."""

import asyncio
import json
import logging
import shutil
from collections.abc import Callable, Iterator

from space_kernels.base import files, threads
from space_kernels.base.paths import Paths, private_folder
from space_kernels.base.tasks import Job, explain
from space_kernels.config.source import ConfigSource
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage.vault_token import VaultToken
from space_kernels.daemon.templates.pool import Pools
from space_kernels.daemon.templates.templates import TemplateSource
from space_kernels.daemon.users.kernels import Shared, UserKernels, resolve_id
from space_kernels.daemon.users.memory_budget import MemoryBudget
from space_kernels.daemon.users.permissions import Caller
from space_kernels.daemon.users.recovery import Recovery
from space_kernels.daemon.vm import adoption
from space_kernels.daemon.vm.pager import PageServers
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.users import USERS, encode_user

Templates = Callable[[Paths, Networks], TemplateSource]
_NAME = "name.json"
_ADOPTION_SECONDS = 5
_LONGEST_RETRY_SECONDS = 3600
log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, paths: Paths, templates: Templates) -> None:
        asyncio.get_running_loop().set_default_executor(threads.without_queue("daemon"))
        self.paths, self.config, self._networks = paths, ConfigSource(paths), Networks(paths)
        self.pools = Pools(templates(paths, self._networks), self._templates_in_use)
        self._page_servers = PageServers()
        self.memory = MemoryBudget(self.config, self.kernels)
        self.users: dict[str | None, UserKernels] = {}
        self.observers: list[Callable[[str | None, str, str], None]] = []
        self.warming = Job("Filling the pools", self._warm, _LONGEST_RETRY_SECONDS)
        self._recoveries: list[Recovery] = []
        self._vault_token = VaultToken(self.config)

    def kernels(self) -> Iterator[Kernel]:
        for user in self.users.values():
            yield from user.by_id.values()

    def _templates_in_use(self) -> Iterator[str]:
        return (kernel.record.spec.template for kernel in self.kernels() if kernel.resident)

    def _on_event(self, user: str | None, kernel: str, action: str) -> None:
        for observer in self.observers:
            observer(user, kernel, action)

    def kernels_of(self, user: str | None) -> UserKernels:
        if user not in self.users:
            if user is not None:  # the folder's own name cannot always be turned back
                folder = private_folder(self.paths.state / USERS / encode_user(user))
                if not (folder / _NAME).exists():
                    named = json.dumps({"format": 1, "name": user}).encode()
                    files.write_atomically(folder / _NAME, named, durable=True)
            parts = (self.paths, self.config, self.pools, self._networks, self.memory)
            self.users[user] = UserKernels(Shared(*parts, self._page_servers, self._on_event), user)
        return self.users[user]

    def kernels_for(self, caller: Caller, kernel: str | None = None) -> UserKernels:
        """The caller's own, except that the admin can name anyone's kernel."""
        own = self.kernels_of(caller.user)
        own.quotas.groups = caller.groups
        if caller.user is None and self.paths.system and kernel and kernel not in own.by_id:
            every = self.users.values()
            owners = {id: each for each in every for id in (*each.by_id, *each.set_aside)}
            if any(id.startswith(kernel) for id in owners):
                return owners[resolve_id(kernel, owners)]
        return own

    def _known_users(self) -> Iterator[str]:
        for file in (self.paths.state / USERS).glob(f"*/{_NAME}") if self.paths.system else ():
            try:
                yield str(json.loads(file.read_bytes())["name"])
            except (OSError, ValueError, LookupError, TypeError):
                log.error("%s is damaged, so that user's suspended kernels are not listed.", file)

    async def recover(self) -> None:
        """Take on the kernels of the last daemon, and those of its VMs that still run."""
        self.paths.no_kernels.unlink(missing_ok=True)
        self.config.problem()  # which keeps a good config, or logs a bad one
        self._vault_token.start()
        notes = adoption.read_notes(self.paths)
        await asyncio.to_thread(adoption.clear_vms, self.paths, {note.vm for note in notes})
        for user in dict.fromkeys([None, *self._known_users(), *(note.user for note in notes)]):
            own = (note for note in notes if note.user == user)
            try:
                self._recoveries.append(recovery := Recovery(self.kernels_of(user), own))
                recovery.soon()
                await recovery.done(0)
            except Exception as error:
                log.error("Not all of %s was recovered: %s", user or "the state", explain(error))
        kept = {kernel.record.folder for kernel in self.kernels()}
        is_known = not any(each.unread for each in self.users.values())
        for folder in self.paths.sockets.glob("*/") if is_known else ():
            # The folder may be one that the admin named, with other things in it.
            ours = not self.paths.system or (folder / "unanswered").exists()
            if ours and folder.name not in kept:
                shutil.rmtree(folder)
        # A guest that does not answer must not keep all callers waiting.
        adoptions = (job.done(0) for each in self._recoveries for job in each.adoptions)
        adopted = asyncio.gather(*adoptions, return_exceptions=True)
        await asyncio.wait([adopted], timeout=_ADOPTION_SECONDS)

    async def _warm(self) -> None:
        """Fill every pool, so that no user waits for a template."""
        config, failure = self.config.current(), None
        for profile in config.profiles.values():
            try:
                await (await self.pools.get(config, profile, log.info)).fill()
            except Exception as error:
                failure = explain(error)
                log.warning("The profile %r cannot start: %s", profile.name, failure)
        if failure:
            raise failure

    def problems(self) -> list[str]:
        if error := self.config.problem():
            return [error.cause]
        if (error := self.warming.error) and not self.pools.by_profile:
            return [f"No profile can start. {error}".partition("\n")[0]]
        return []

    async def drain(self) -> None:
        """Raises if any kernel could not be saved. Each of those keeps its VM."""
        every = await asyncio.gather(*(each.drain() for each in self.users.values()))
        if unsaved := {id: error for each in every for id, error in each.items()}:
            causes = (f"Kernel {id} could not be suspended. {e.cause}" for id, e in unsaved.items())
            first = next(iter(unsaved))
            fix = f"{unsaved[first].fix} Or give it up: space-kernels stop {first}"
            raise SpaceKernelsError(" ".join(causes), fix)

    async def close(self) -> None:
        """Raises if a VM had to be left running for the next daemon."""
        for job in (self.warming, *self._recoveries):
            job.cancel()
        with self.memory.closed():
            await self.pools.close()
        try:
            await self.drain()
        except SpaceKernelsError as error:
            fix = "Each VM is left running. Mend the cause, and start a daemon, which adopts them."
            raise SpaceKernelsError(error.cause, fix) from None
        finally:
            for job in (job for each in self._recoveries for job in each.adoptions):
                job.cancel()
            await asyncio.gather(*(each.close() for each in self.users.values()))
            self._vault_token.close()
            self._page_servers.close()
            await self._networks.close()
            left = {note.vm for note in adoption.read_notes(self.paths)}
            await asyncio.to_thread(adoption.clear_vms, self.paths, left)
        if not any(each.by_id or each.set_aside or each.unread for each in self.users.values()):
            self.paths.no_kernels.touch()
