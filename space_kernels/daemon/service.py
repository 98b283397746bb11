"""The daemon's state: its kernels and pools."""

import asyncio
import secrets
import shutil
from collections.abc import Iterable

from space_kernels import off_limits
from space_kernels.config import Config, Profile, load_config
from space_kernels.daemon.kernel import Kernel, Launch
from space_kernels.daemon.pool import Pool
from space_kernels.daemon.sharing import plan_share
from space_kernels.daemon.templates import TemplateSource
from space_kernels.errors import SpaceKernelsError
from space_kernels.paths import Paths, private_folder
from space_kernels.programs import Progress
from space_kernels.vmm.process import end_recorded_process


def resolve_id(prefix: str, ids: Iterable[str]) -> str:
    matches = sorted(each for each in ids if prefix and each.startswith(prefix))
    if prefix in matches or len(matches) == 1:
        return matches[0]
    if matches:
        raise SpaceKernelsError(
            f"{prefix!r} matches {len(matches)} kernels.", f"Give more of the id: {matches}."
        )
    raise SpaceKernelsError(f"No kernel's id starts with {prefix!r}.", "See: space-kernels ps")


def clear_leftovers(paths: Paths) -> None:
    """Remove what a daemon that was killed left behind."""
    for folder in (*private_folder(paths.vms).iterdir(), *paths.templates.glob("draft-*")):
        end_recorded_process(folder)
        shutil.rmtree(folder)
    for folder in private_folder(paths.sockets).glob("*/"):
        shutil.rmtree(folder)


class Service:
    def __init__(self, paths: Paths, templates: TemplateSource) -> None:
        self.paths, self.templates = paths, templates
        self.kernels: dict[str, Kernel] = {}
        self.pools: dict[str, Pool] = {}

    def find(self, prefix: str) -> Kernel:
        return self.kernels[resolve_id(prefix, self.kernels)]

    async def _pool(self, config: Config, profile: Profile, progress: Progress) -> Pool:
        template = await self.templates.get(config, profile, progress)
        old = self.pools.get(profile.name)
        if old and (old.template.key, old.size) == (template.key, profile.pool):
            return old
        pool = self.pools[profile.name] = Pool(template, profile.pool)
        stale = [self.pools.pop(name) for name in self.pools.keys() - config.profiles.keys()]
        for each in filter(None, (old, *stale)):
            await each.close()
        users: list[Pool | Kernel] = [*self.pools.values(), *self.kernels.values()]
        self.templates.sweep(config, {user.template.key for user in users})
        return pool

    async def prepare(self, profile_name: str, progress: Progress) -> None:
        """Build the profile's template if need be, and fill its pool."""
        config = load_config(self.paths.config_file)
        await (await self._pool(config, config.profile(profile_name), progress)).fill()

    async def start(
        self, kernel_id: str, key: str, profile_name: str, launch: Launch, progress: Progress
    ) -> Kernel:
        config = load_config(self.paths.config_file)
        profile = config.profile(profile_name)
        private = [*launch.private, *off_limits.private_folders(self.paths)]
        environments = [*launch.environments, *off_limits.python_environments()]
        share = plan_share(profile, launch.cwd, sorted(set(private)), sorted(set(environments)))
        pool = await self._pool(config, profile, progress)
        if kernel_id in self.kernels:
            raise SpaceKernelsError(f"Kernel {kernel_id!r} already runs.", "Use another id.")
        folder = self.paths.sockets / secrets.token_hex(4)
        kernel = Kernel(kernel_id, key, profile, pool.template, share, folder, pool.take)
        self.kernels[kernel_id] = kernel
        try:
            await kernel.launch(launch)
        except BaseException:
            await self.stop(kernel)
            raise
        return kernel

    async def stop(self, kernel: Kernel) -> None:
        await kernel.stop()
        if self.kernels.get(kernel.id) is kernel:
            del self.kernels[kernel.id]

    async def close(self) -> None:
        await asyncio.gather(*map(self.stop, list(self.kernels.values())))
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))
