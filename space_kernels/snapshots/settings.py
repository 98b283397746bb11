"""[snapshots] in config.toml."""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from space_kernels.base import values
from space_kernels.base.units import GIB, MIB
from space_kernels.errors import SpaceKernelsError

_SHORTEST_LEASE = 5


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...] = field(repr=False)
    folder: Path


@dataclass(frozen=True)
class S3:
    bucket: str
    prefix: str = ""
    endpoint: str | None = None
    region: str | None = None
    lease: float = 60.0  # in seconds
    credentials: Path | Command | None = None  # None: the daemon's variables

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")


@dataclass(frozen=True)
class Snapshots:
    store: Path | None = None
    key: str | None = None
    quota: int = 20 * GIB
    s3: S3 | None = None  # in place of `store`


_key = values.matching(r"(file|command|vault):.+", '"file:PATH", "command:..." or "vault:NAME"')
_address = values.matching(
    r"(?i:s3)://[A-Za-z0-9][\w.-]*(/(?!\.\.?(/|$))[A-Za-z0-9_.=@+-]+)*/?",
    'a folder on this host, or an address such as "s3://bucket/prefix"',
)
_endpoint = values.matching(
    r"https?://[^\s/@?#]+(/[^\s?#]*)?", 'an address such as "https://s3.example.org"'
)


def _lease(value: object, place: str) -> float:
    seconds: float = values.duration(can_be_off=False)(value, place)
    if seconds < _SHORTEST_LEASE:
        raise values.wrong(value, place, f'at least "{_SHORTEST_LEASE}s"')
    return seconds


_S3_KEYS: dict[str, values.Reader] = {
    "endpoint": lambda value, place: _endpoint(value, place).rstrip("/"),
    "region": values.matching(r"[\w-]+", 'a region such as "eu-west-1"'),
    "lease": _lease,
}


def read_snapshots(
    value: object, place: str, path: Callable[[object, str], Path], base: Path
) -> Snapshots:
    """`path` reads a path on this host, and notes it as private. Commands start from `base`."""

    def store(value: object, place: str) -> Path | str:
        return _address(value, place) if "://" in str(value) else path(value, place)

    def key(value: object, place: str) -> str:
        setting: str = _key(value, place)
        if setting.startswith("file:"):
            path(setting.removeprefix("file:"), place)
        return setting

    def credentials(value: object, place: str) -> Path | Command:
        kind, _, rest = value.partition(":") if isinstance(value, str) else ("", "", "")
        if kind == "file":
            return path(rest, place)
        with contextlib.suppress(ValueError):
            if kind == "command" and "\0" not in rest and (argv := shlex.split(rest)):
                return Command(tuple(argv), base)
        # This may be the keys themselves, so it is not shown.
        raise SpaceKernelsError(
            f"{place} is not understood.",
            'Write "file:PATH" or "command:PROGRAM ARGUMENTS", with balanced quotes.',
        )

    s3_keys = _S3_KEYS | {"credentials": credentials}
    readers = s3_keys | {"store": store, "key": key, "quota": values.size(least=MIB)}
    given = values.fields(value, place, readers)
    for_s3 = {name: given.pop(name) for name in s3_keys if name in given}
    if isinstance(given.get("store"), str):
        bucket, _, prefix = given.pop("store").partition("://")[2].partition("/")
        return Snapshots(**given, s3=S3(bucket, prefix.strip("/"), **for_s3))
    if for_s3:
        raise SpaceKernelsError(
            f"{place}.{next(iter(for_s3))} is only for a store on S3.",
            'Remove it, or set store = "s3://bucket/prefix".',
        )
    return Snapshots(**given)
