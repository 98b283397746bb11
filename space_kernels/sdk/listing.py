"""What can be learnt of kernels without running code in them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import cast

from space_kernels.client.daemon import Client
from space_kernels.protocol import calls


@dataclass(frozen=True)
class KernelInfo:
    """`notebook` is its path on the host. `memory` is the bytes that its VM holds there."""

    id: str
    name: str | None
    profile: str
    state: calls.State
    notebook: str | None
    created: datetime
    busy: bool
    lasting: bool
    memory: int


@dataclass(frozen=True)
class Usage:
    """In bytes, as the guest counts them. `memory` leaves out caches."""

    memory: int
    memory_limit: int
    disk: int
    disk_limit: int
    cpu_seconds: float


@dataclass(frozen=True)
class Blocked:
    """A connection that was refused. `rule` would allow it, if `allowable`."""

    time: datetime
    what: str
    reason: str
    rule: str | None
    allowable: bool


async def async_kernels() -> list[KernelInfo]:
    """All of your kernels, oldest first. It wakes none."""
    client = Client()
    found = await client.async_ask(calls.List()) if client.may_have_kernels() else []
    return [
        KernelInfo(
            each.id,
            each.labels.get(calls.NAME),
            each.profile,
            cast(calls.State, each.state),
            each.notebook or None,
            datetime.fromtimestamp(each.created, UTC),
            each.busy,
            each.lasting,
            each.memory or 0,
        )
        for each in sorted(found, key=lambda each: each.created)
    ]
