"""What all kernels' networks share: namespaces, the authority, secrets and the package index."""

import asyncio
import contextlib
import functools
from typing import Any

from space_kernels.base.paths import Paths
from space_kernels.config.settings import Config, Profile
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.egress.authority import Authority, trust_variables
from space_kernels.egress.credentials import Credentials
from space_kernels.egress.decisions import OnBlocked
from space_kernels.egress.gateway import Gateway
from space_kernels.egress.package_index import PackageIndex
from space_kernels.egress.policy import Policy
from space_kernels.egress.rules import read_rule
from space_kernels.egress.secrets import placeholders
from space_kernels.errors import SpaceKernelsError
from space_kernels.images import host_settings
from space_kernels.netns import layout
from space_kernels.netns.namespaces import Namespace, Namespaces
from space_kernels.vmm.process import Process

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def policy_of(profile: Profile) -> Policy:
    allow, deny = (
        [read_rule(r, "A rule") for r in rules] for rules in (profile.allow, profile.deny)
    )
    return Policy(allow, deny)


def _credentials_of(profile: Profile, storage: UserStorage) -> Credentials:
    return Credentials(
        lambda: storage.config().secrets.get(profile.name, ()), functools.cache(storage.secrets)
    )


class Networks:
    def __init__(self, paths: Paths) -> None:
        self.authority = Authority(paths.data / "authority")
        self._namespaces = Namespaces()
        self._spare: asyncio.Task[Namespace] | None = None
        self._index: PackageIndex | None = None

    async def obstacle(self) -> SpaceKernelsError | None:
        return await self._namespaces.obstacle()

    async def namespace(self) -> Namespace:
        """A new one."""
        spare, self._spare = self._spare, None
        return await (spare or self._namespaces.create())

    async def make_spare(self) -> None:
        """Loading a firewall takes a while, so do it for the next VM while nobody is waiting."""
        self._spare = self._spare or asyncio.create_task(self._namespaces.create())
        await asyncio.wait([self._spare])

    async def adopt(self, process: Process) -> Namespace:
        """The one that an earlier daemon's VMM runs in, ready for a new gateway."""
        return await self._namespaces.adopt(process.pid)

    def guest_settings(self) -> dict[str, Any]:
        """The arguments of the agent's `network` order."""
        return {
            "address": layout.GUEST_ADDRESS,
            "netmask": layout.NETMASK,
            "gateway": layout.GATEWAY_ADDRESS,
            "certificate": self.authority.certificate_pem,
            "relay": layout.RELAY_PORT,
        }

    async def load_index(self) -> None:
        if not self._index:
            self._index = await asyncio.to_thread(
                lambda: PackageIndex(host_settings.host_pip_options())
            )

    def index_of(self, profile: Profile) -> PackageIndex | None:
        """It must have been loaded, as it is for any gateway that was made with this profile."""
        return self._index if profile.reads_index else None

    async def _package_index(self, profile: Profile) -> PackageIndex | None:
        if profile.reads_index:
            await self.load_index()
        return self.index_of(profile)

    async def variables(self, config: Config, profile: Profile) -> dict[str, str]:
        index = await self._package_index(profile)
        secrets = placeholders(config.secrets.get(profile.name, ()))
        return trust_variables(_BUNDLE) | (index.variables if index else {}) | secrets

    async def gateway(
        self,
        namespace: Namespace,
        profile: Profile,
        storage: UserStorage,
        on_blocked: OnBlocked,
        names: bytes | None,
        authority: Authority | None = None,
    ) -> Gateway:
        """Secrets and [network] come from today's config, and the rules from the kernel."""
        return Gateway(
            namespace,
            policy=policy_of(profile),
            settings=storage.config().network,
            authority=authority or self.authority,
            secrets=_credentials_of(profile, storage),
            on_blocked=on_blocked,
            index=await self._package_index(profile),
            state=names,
        )

    async def close(self) -> None:
        if self._spare:
            with contextlib.suppress(SpaceKernelsError):
                (await self._spare).close()
        await self._namespaces.close()
