"""Small records on S3: a format byte, then sealed MessagePack."""

from typing import TypeVar

import msgspec

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.bucket import Bucket
from space_kernels.snapshots.manifest import MANIFEST_LIMIT
from space_kernels.snapshots.sealing import BrokenSeal, Sealer

_FORMAT = b"\1"
T = TypeVar("T")


def seal(sealer: Sealer, name: str, value: msgspec.Struct) -> bytes:
    """No two results are equal, so an object never returns to an earlier ETag."""
    return _FORMAT + sealer.seal(name, msgspec.msgpack.encode(value))


def read(
    bucket: Bucket, sealer: Sealer, name: str, kind: type[T], *, bulk: bool = False
) -> tuple[T, str] | None:
    """The record, and the version to swap it against."""
    if (found := bucket.get(name, bulk=bulk)) is None:
        return None
    if found.data[:1] > _FORMAT:
        raise SpaceKernelsError(
            f"{bucket}/{name} has a newer format than this release reads.",
            "Upgrade space-kernels on this host.",
        )
    try:
        plain = sealer.open(name, found.data[1:], MANIFEST_LIMIT)
        return msgspec.msgpack.decode(plain, type=kind), found.version
    except (BrokenSeal, msgspec.DecodeError):
        raise SpaceKernelsError(
            f"{bucket}/{name} is damaged, or was sealed for another store.",
            "Restore that object from a backup.",
        ) from None
