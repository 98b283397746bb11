"""A kernel's way out. Its log and forwarded ports outlast each of its VMs and their gateways."""

import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Callable

import msgspec

from space_kernels.daemon.network import Networks, policy_of
from space_kernels.daemon.storage.formats import Record
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.egress.decisions import Decision, OnBlocked
from space_kernels.egress.gateway import Gateway
from space_kernels.egress.inbound import Join
from space_kernels.egress.rules import PACKAGE_INDEX, Rule
from space_kernels.egress.secrets import PLACEHOLDER_START
from space_kernels.errors import SpaceKernelsError

_LOGGED = 2000
log = logging.getLogger(__name__)


def _host_in(what: str) -> str:
    """Of `GET https://example.org/page`, or `example.org:443`."""
    return what.partition("://")[2].partition("/")[0] or what


class Egress:
    def __init__(
        self, record: Record, storage: UserStorage, networks: Networks, on_blocked: OnBlocked
    ) -> None:
        self._record, self._storage, self._networks = record, storage, networks
        self._on_blocked = on_blocked
        self._gateway: Gateway | None = None
        self._earlier: deque[Decision] = deque(maxlen=_LOGGED)
        self._forwards: dict[int, int] = {}  # host port to guest port

    @property
    def names(self) -> bytes:
        """What the guest has looked up, which a snapshot of it must remember."""
        return self._gateway.state() if self._gateway else b""

    @property
    def decisions(self) -> list[Decision]:
        return [*self._earlier, *(self._gateway.log if self._gateway else ())][-_LOGGED:]

    def reached_since(self, moment: float) -> list[str]:
        """With each connection that is still open, which may have been used."""
        recent = itertools.takewhile(lambda each: each.time >= moment, reversed(self.decisions))
        allowed = [each.what for each in recent if each.outcome == "allowed"]
        return sorted(
            {*map(_host_in, (*allowed, *(self._gateway.connected_to if self._gateway else ())))}
        )

    async def variables(self) -> dict[str, str]:
        if not self._record.spec.network:
            return {}
        return await self._networks.variables(self._storage.config(), self._record.spec.profile)

    def signs_for(self, key_id: str) -> bool:
        if key_id.startswith(PLACEHOLDER_START):
            return True
        profile = self._record.spec.profile
        names = [name for name, value in profile.env.items() if value == key_id]
        secrets = self._storage.config().secrets.get(profile.name, ()) if names else ()
        return any(each.sign and each.key_id_name in names for each in secrets)

    async def prepare(self, sandbox: Sandbox, names: bytes = b"") -> Gateway | None:
        """A gateway for a new VM, to pass to `switch_to` or to close."""
        if not sandbox.namespace:
            return None
        profile, storage = self._record.spec.profile, self._storage
        authority = storage.images.authority(self._record.spec)
        return await self._networks.gateway(
            sandbox.namespace, profile, storage, self._on_blocked, names or None, authority
        )

    async def switch_to(self, gateway: Gateway | None) -> None:
        old, self._gateway = self._gateway, gateway
        if old:
            self._earlier += old.log
            await old.close()
        if gateway:
            self._update_gateway()
            for host_port, guest_port in list(self._forwards.items()):
                try:
                    await gateway.forward(guest_port, host_port)
                except SpaceKernelsError as error:
                    log.warning("Kernel %s lost a forwarded port: %s", self._record.id, error)
                    del self._forwards[host_port]

    async def require_network(self) -> None:
        if not self._record.spec.network:
            raise await self._networks.obstacle() or SpaceKernelsError(
                "This kernel was started without a network.", "Start a new one."
            )

    async def prepare_for(self, rule: Rule) -> None:
        await self.require_network()
        if rule.host == PACKAGE_INDEX:
            await self._networks.load_index()

    def add_rule(self, rule: Rule, *, allow: bool) -> None:
        spec = self._record.spec
        profile = spec.profile
        policy = policy_of(profile).allowing(rule) if allow else policy_of(profile).denying(rule)
        allowed, denied = tuple(map(str, policy.allow)), tuple(map(str, policy.deny))
        changed = dataclasses.replace(profile, allow=allowed, deny=denied)
        self._record.spec = msgspec.structs.replace(spec, profile=changed)
        self._update_gateway()

    def _update_gateway(self) -> None:
        profile = self._record.spec.profile
        if self._gateway:
            self._gateway.follow(policy_of(profile), self._networks.index_of(profile))

    async def follow_profile(self) -> None:
        """For a new process, which takes the profile as it is today."""
        profile = self._record.spec.profile
        if self._gateway:
            if profile.reads_index:
                await self._networks.load_index()
            self._update_gateway()

    def point_pip_at_index(self, sandbox: Sandbox) -> None:
        """For a kernel that was allowed it later: its process, or its snapshot, may not know."""
        spec = self._record.spec
        is_late = PACKAGE_INDEX in spec.profile.allow and spec.agent >= 2
        if is_late and (index := self._networks.index_of(spec.profile)):
            sandbox.post("pip", settings=index.pip_conf)

    def reset_lost_connections(self, sandbox: Sandbox) -> None:
        """For a guest that had another gateway. Its programs would wait on that one for ever."""
        if self._record.spec.network and self._record.spec.agent >= 2:
            sandbox.post("probe_connections")

    async def forward(self, guest_port: int, host_port: int) -> int:
        assert self._gateway
        port = await self._gateway.forward(guest_port, host_port)
        self._forwards[port] = guest_port
        return port

    async def dial(self, port: int, on_use: Callable[[], None]) -> Join:
        if not self._gateway:
            raise SpaceKernelsError("The kernel is not running yet.", "Try again.")
        return await self._gateway.dial(port, on_use)
