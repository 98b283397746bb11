"""Finds, reads and writes manifests, and remembers their summaries."""

import contextlib
from collections.abc import Callable, Iterator

import msgspec

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.manifest import (
    CHUNKS,
    FORMAT,
    MANIFEST_LIMIT,
    SNAPSHOTS,
    Manifest,
    Summary,
    Versioned,
    is_snapshot_id,
    snapshot_name,
)
from space_kernels.snapshots.objects import Batch, Folder
from space_kernels.snapshots.pins import Pin
from space_kernels.snapshots.sealing import BrokenSeal, Sealer


class NoSuchSnapshot(SpaceKernelsError):
    """It never existed, or it has been deleted."""


class DamagedManifest(SpaceKernelsError):
    """The manifest is not what was stored under its id, or is of a later format."""


class Catalog:
    def __init__(self, objects: Folder) -> None:
        self._objects = objects
        self._summaries: dict[str, Summary] = {}

    def _ids(self) -> list[str]:
        return sorted(filter(is_snapshot_id, self._objects.list(SNAPSHOTS)))

    def summaries(self, unlock: Callable[[], Sealer]) -> Iterator[Summary]:
        """Leaves out damaged manifests. Needs the key only for one that it has not seen whole."""
        sealer = None
        for id in self._ids():
            summary = self._summaries.get(id)
            if summary is None:
                sealer = sealer or unlock()
                try:
                    summary, _ = self._read(id, sealer)
                except (NoSuchSnapshot, DamagedManifest):
                    continue
            yield summary

    def _read(self, id: str, sealer: Sealer) -> tuple[Summary, Manifest]:
        name = snapshot_name(id)
        sealed = self._objects.get(name) if is_snapshot_id(id) else None
        if sealed is None:
            raise self.absent(id)
        try:
            plain = sealer.open(name, sealed, MANIFEST_LIMIT)
            if (found := msgspec.msgpack.decode(plain, type=Versioned).format) > FORMAT:
                raise DamagedManifest(
                    f"Snapshot {id} has format {found}, and this release reads up to {FORMAT}.",
                    "Upgrade space-kernels. Until then no space is freed.",
                )
            manifest = msgspec.msgpack.decode(plain, type=Manifest)
        except (BrokenSeal, msgspec.DecodeError, UnicodeError, RecursionError):
            self._summaries.pop(id, None)
            raise DamagedManifest(
                f"The manifest {self._objects.path / name} is damaged.",
                "Restore that file from a backup, or delete it to give up the snapshot. "
                "Until then no space is freed, since it may need any chunk.",
            ) from None
        summary = self._summaries[id] = manifest.summary(id, len(sealed))
        return summary, manifest

    def read_all(self, sealer: Sealer) -> Iterator[tuple[Summary, Manifest]]:
        """Reads each manifest afresh, one at a time, and raises at a damaged one."""
        for id in self._ids():
            with contextlib.suppress(NoSuchSnapshot):
                yield self._read(id, sealer)

    def hold(self, id: str, sealer: Sealer, pin: Pin) -> Manifest:
        """Reads a manifest and keeps its chunks from being collected."""
        _, manifest = self._read(id, sealer)
        pin(manifest.chunks())
        # Chunks go only after their manifest, so if it is still here the pins came in time.
        if self._objects.size(snapshot_name(id)) is None:
            raise self.absent(id)
        return manifest

    def commit(self, id: str, manifest: Manifest, sealer: Sealer, batch: Batch) -> Summary:
        name, plain = snapshot_name(id), msgspec.msgpack.encode(manifest)
        if len(plain) > MANIFEST_LIMIT:
            raise SpaceKernelsError(
                "The snapshot is in too many pieces to record.", "Take a full snapshot."
            )
        sealed = sealer.seal(name, plain)
        batch.commit(name, sealed, after=[CHUNKS])
        summary = self._summaries[id] = manifest.summary(id, len(sealed))
        return summary

    def delete(self, ids: list[str]) -> None:
        self._objects.delete(snapshot_name(id) for id in ids if is_snapshot_id(id))
        self._objects.flush(SNAPSHOTS)
        for id in ids:
            self._summaries.pop(id, None)

    def absent(self, id: str) -> NoSuchSnapshot:
        return NoSuchSnapshot(
            f"There is no snapshot {id} in {self._objects.path}.",
            "Run `space-kernels snapshots` to see which there are.",
        )
