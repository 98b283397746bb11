"""The record of one snapshot, and the names that objects are stored under."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from space_kernels.snapshots.layout import Layout

FORMAT = 2
CHUNKS, SECRETS, SNAPSHOTS = "chunks", "secrets", "snapshots"
LEDGER = "ledger"  # only in a bucket
# Room for 64 GiB of memory in which no two neighbouring pages lie together.
MANIFEST_LIMIT = 256 << 20


@dataclass(frozen=True)
class Summary:
    """`stored` is the bytes that saving this snapshot added to the store."""

    id: str
    kernel: str
    name: str | None
    created: float
    stored: int


class Versioned(msgspec.Struct, frozen=True):
    """All that a manifest of any later format is sure to have."""

    format: int = 1


class Manifest(msgspec.Struct, frozen=True):
    kernel: str
    name: str | None
    created: float
    added: int
    meta: list[bytes]
    files: dict[str, Layout]
    format: int = 1

    def chunks(self) -> Iterator[bytes]:
        yield from self.meta
        for layout in self.files.values():
            yield from (piece.chunk for piece in layout.pieces)

    def summary(self, id: str, sealed_size: int) -> Summary:
        return Summary(id, self.kernel, self.name, self.created, self.added + sealed_size)


def is_snapshot_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{16}", text) is not None


def is_chunk_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{32}", text) is not None


def snapshot_name(id: str) -> str:
    return f"{SNAPSHOTS}/{id}"


def chunk_name(chunk: bytes) -> str:
    return f"{CHUNKS}/{chunk.hex()}"
