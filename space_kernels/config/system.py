"""The parts of config.toml that say who may do what: [system], and each profile's audience."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from space_kernels.base import values
from space_kernels.base.units import MIB
from space_kernels.config.mounts import Mount, read_mounts
from space_kernels.egress.rules import read_rule
from space_kernels.errors import SpaceKernelsError

STDOUT = "-"
# A socket's path holds 107 bytes, and a kernel's folder and sockets need 32 of them.
_LONGEST_SOCKET_FOLDER = 75


@dataclass(frozen=True)
class Access:
    """Unlike the rest of a profile, this is always read from today's config."""

    users: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    may_allow: tuple[str, ...] | None = None
    may_share: tuple[Mount, ...] | None = None


@dataclass(frozen=True)
class Quota:
    kernels: int | None = None
    memory: int | None = None
    snapshots: int | None = None


@dataclass(frozen=True)
class System:
    hub: str | None = None
    socket: Path | None = None
    monitor: tuple[str, int] | None = None
    memory: int | None = None
    first_uid: int = 1_900_000_000  # above all that systemd and /etc/subuid hand out
    host: str | None = None
    audit_log: Path | str | None = None
    quota: Quota = Quota()
    groups: Mapping[str, Quota] = field(default_factory=dict)
    users: Mapping[str, Quota] = field(default_factory=dict)


rules = values.list_of(lambda value, place: str(read_rule(value, place)))
ACCESS_KEYS: dict[str, values.Reader] = {
    "users": values.list_of(values.text),
    "groups": values.list_of(values.text),
    "may_allow": rules,
    "may_share": read_mounts,
}
_QUOTA_KEYS = {
    "kernels": values.whole_number(0, 10_000),
    "memory": values.size(least=256 * MIB),
    "snapshots": values.size(least=MIB),
}
_hub = values.matching(r"https?://[^\s/?#]+(/[^\s?#]*)?", '"http://127.0.0.1:8081/hub/api"')


def _quota(value: object, place: str) -> Quota:
    return Quota(**values.fields(value, place, _QUOTA_KEYS))


def _quotas(value: object, place: str) -> dict[str, Quota]:
    named = values.table(value, place).items()
    return {name: _quota(table, f"{place}.{name}") for name, table in named}


def _address(value: object, place: str) -> tuple[str, int]:
    text = values.matching(r"\S*:\d{1,5}", 'an address such as "127.0.0.1:9464"')(value, place)
    host, _, port = text.rpartition(":")
    return host.strip("[]"), values.whole_number(1, 65535)(port, f"The port of {place}")


def read_system(value: object, place: str, path: values.Reader) -> System:
    def socket(value: object, place: str) -> Path:
        found: Path = path(value, place)
        if len(bytes(found.parent)) > _LONGEST_SOCKET_FOLDER:
            raise SpaceKernelsError(f"{place} is too long for a socket.", "Use a shorter folder.")
        return found

    readers: dict[str, values.Reader] = {
        "hub": lambda value, place: _hub(value, place).rstrip("/"),
        "socket": socket,
        "monitor": _address,
        "memory": values.size(least=256 * MIB),
        "first_uid": values.whole_number(1000, 2_147_000_000),
        "host": values.text,
        "audit_log": lambda value, place: STDOUT if value == STDOUT else path(value, place),
        "quota": _quota,
        "groups": _quotas,
        "users": _quotas,
    }
    return System(**values.fields(value, place, readers))
