"""The snapshot store. Every call blocks, and any number may run at once in one process."""

import builtins
import contextlib
import secrets
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import retention
from space_kernels.snapshots.bucket import Bucket
from space_kernels.snapshots.catalog import Catalog, NoSuchSnapshot
from space_kernels.snapshots.chunks import ChunkReader, ChunkWriter
from space_kernels.snapshots.files import (
    Changes,
    Source,
    Unchanged,
    Whole,
    restore,
    save_changes,
    save_whole,
)
from space_kernels.snapshots.keyring import Keyring, rotate
from space_kernels.snapshots.keys import Key
from space_kernels.snapshots.layout import CHUNK_BYTES, Layout
from space_kernels.snapshots.manifest import (
    CHUNKS,
    FORMAT,
    SNAPSHOTS,
    Manifest,
    Summary,
    chunk_name,
    is_chunk_id,
    snapshot_name,
)
from space_kernels.snapshots.objects import Folder, explained
from space_kernels.snapshots.pins import Pin, Pins
from space_kernels.snapshots.sealing import Sealer

__all__ = ["Changes", "NoSuchSnapshot", "Source", "Store", "Summary", "Unchanged", "Whole"]


class _Shared:
    """What every Store of one folder must agree on."""

    def __init__(self, folder: Path, bucket: Bucket | None) -> None:
        self.objects = Folder(folder)
        self.keyring = Keyring(self.objects, bucket)
        self.catalog = Catalog(self.objects)
        self.pins = Pins()
        self.damaged_chunks: set[bytes] = set()


_shared = weakref.WeakValueDictionary[Path, _Shared]()
_shared_lock = threading.Lock()


class Store:
    def __init__(self, folder: Path, key: Key, bucket: Bucket | None = None) -> None:
        """With a `bucket`, the data key is the one that all its hosts share."""
        folder = folder.resolve()
        with _shared_lock:
            self._shared = _shared.setdefault(folder, _Shared(folder, bucket))
        self.objects, self._catalog = self._shared.objects, self._shared.catalog
        self._key = key

    def sealer(self) -> Sealer:
        """Other objects in this folder may use it, and then follow the key through rotations."""
        keyring = self._shared.keyring
        if not keyring.changing.locked() and (sealer := keyring.try_unlock(self._key)):
            return sealer
        # During a rotation, the key and the slots may each be read from a different side of it.
        with keyring.changing:
            return keyring.unlock(self._key)

    def is_new(self) -> bool:
        """True until a key is bound to the store. Only then may a key file be generated for it."""
        with explained("read the snapshot store"):
            return self._shared.keyring.is_new()

    def save(
        self,
        *,
        kernel: str,
        name: str | None,
        meta: bytes,
        files: Mapping[str, Source],
        parent: str | None,
        created: float,
    ) -> Summary:
        """Returns once the snapshot is durable. `parent` is not read if every file is Whole."""
        with explained("save the snapshot"), self._shared.pins.holding() as pin:
            sealer = self.sealer()
            base = None
            if parent is not None and not all(isinstance(file, Whole) for file in files.values()):
                base = self._hold(parent, sealer, pin)
            with self.objects.batch() as batch:
                reader = self._reader(sealer)
                writer = ChunkWriter(batch, sealer, reader, pin)
                layouts = {}
                for file, source in files.items():
                    match source:
                        case Whole():
                            layouts[file] = save_whole(source, writer)
                        case Changes():
                            layouts[file] = save_changes(source, _base(base, file), reader, writer)
                        case Unchanged():
                            layouts[file] = _base(base, file)
                            reader.require(layouts[file].pieces)
                meta_chunks = [
                    writer.write(meta[start : start + CHUNK_BYTES])
                    for start in range(0, len(meta), CHUNK_BYTES)
                ]
                fields = kernel, name, created, writer.added, meta_chunks, layouts
                manifest = Manifest(*fields, format=FORMAT)
                summary = self._catalog.commit(secrets.token_hex(8), manifest, sealer, batch)
            self._shared.damaged_chunks -= writer.written
            return summary

    def list(self, kernel: str | None = None) -> builtins.list[Summary]:
        """Oldest first. A damaged manifest is left out here, and reported by `collect`."""
        with explained("list the snapshots"):
            found = self._catalog.summaries(self.sealer)
            wanted = (summary for summary in found if kernel in (None, summary.kernel))
            return sorted(wanted, key=lambda summary: (summary.created, summary.id))

    def meta(self, id: str) -> bytes:
        with explained(f"read snapshot {id}"), self._reading(id) as (manifest, reader):
            return b"".join(map(reader.read, manifest.meta))

    def restore(self, id: str, file: str, target: Path, over: Layout | None = None) -> Layout:
        """Overwrites `target` in place. If that fails part of the way, it is left empty.

        The result says what it then holds. Given as `over`, that spares the next restore work,
        and after a failure the target is a mix of both, which the caller must not use.
        """
        with explained(f"restore snapshot {id}"), self._reading(id) as (manifest, reader):
            restore(layout := _file(id, manifest, file), target, reader.read, over=over)
            return layout

    def layout(self, id: str, file: str) -> Layout:
        with explained(f"read snapshot {id}"), self._reading(id) as (manifest, _):
            return _file(id, manifest, file)

    def begin(self, id: str) -> None:
        """Until `fetch`, reads of a snapshot from elsewhere bring only what they need."""

    def open_on_demand(self, id: str, file: str) -> Layout:
        """For a reader of single chunks. Raises if one is known to be missing or damaged.

        The hot ones are then in this folder, and the rest are once `fetch` has returned.
        """
        with explained(f"restore snapshot {id}"), self._reading(id) as (manifest, reader):
            reader.require((layout := _file(id, manifest, file)).pieces)
            return layout

    def provide(self, id: str, chunk: bytes) -> None:
        """Returns once that chunk of the snapshot is in this folder, and whole."""
        self.begin(id)
        with explained(f"restore snapshot {id}"), self._reading(id) as (_, reader):
            reader.read(chunk)

    def fetch(self, id: str) -> None:
        """Returns once all of the snapshot is in this folder."""

    def delete(self, ids: Iterable[str]) -> None:
        """Passes over ids that are already gone. The space comes back at the next `collect`."""
        with explained("delete snapshots"):
            self._catalog.delete([*ids])

    def collect(self) -> None:
        """Removes what no snapshot needs. Raises, and keeps every chunk, if it cannot tell."""
        pins = self._shared.pins
        with explained("clean up the snapshot store"), pins.sweeping():
            if self.is_new():
                return
            sealer = self.sealer()
            self.objects.remove_abandoned_batches()
            unused = set(map(bytes.fromhex, filter(is_chunk_id, self.objects.list(CHUNKS))))
            for _, manifest in self._catalog.read_all(sealer):
                unused.difference_update(manifest.chunks())
            # A manifest that was only just deleted must not return after a power cut.
            self.objects.flush(SNAPSHOTS)
            for chunk in unused:
                with pins.judging(chunk) as free:
                    if free:
                        self.objects.delete([chunk_name(chunk)])

    def prune(
        self, policy: retention.Policy, *, now: float, protected: Collection[str]
    ) -> builtins.list[str]:
        """Deletes what the policy does not keep, collects, and returns the deleted ids."""
        with explained("clean up the snapshot store"):
            if self.is_new():
                return []
            # Summaries may come from memory, but nothing is deleted under a key that has gone.
            sealer = self.sealer()
            doomed = retention.outdated(self.list(), policy, now, protected)
            self.delete(doomed)
            # This raises if a manifest is damaged, in which case evicting would free nothing.
            self.collect()
            if policy.quota is not None and self.usage() > policy.quota:
                evicted = self._over_quota(sealer, policy.quota, protected)
                self.delete(evicted)
                self.collect()
                doomed |= evicted
            return sorted(doomed)

    def usage(self) -> int:
        """The bytes in chunks and manifests."""
        with explained("measure the snapshot store"):
            return sum(
                self.objects.size(f"{kind}/{id}") or 0
                for kind in (CHUNKS, SNAPSHOTS)
                for id in self.objects.list(kind)
            )

    def rotate(self, new_key: Key | None = None, along: Iterable["Store"] = ()) -> None:
        """Wraps the data key under `new_key`, or else under the next version of the present key.

        `along` are the other stores that the present key opens.
        """
        stores = [self, *along]
        with explained("rotate the snapshot key"), contextlib.ExitStack() as stack:
            for store in stores:
                stack.enter_context(store._shared.keyring.changing)
            rotate([store._shared.keyring for store in stores], self._key, new_key)
            for store in stores:
                store._key = new_key or self._key

    def _over_quota(self, sealer: Sealer, quota: int, protected: Collection[str]) -> set[str]:
        snapshots, needs = [], {}
        for summary, manifest in self._catalog.read_all(sealer):
            snapshots.append(summary)
            # Snapshots share most of their chunks, so they share the names too.
            names = (sys.intern(chunk_name(chunk)) for chunk in set(manifest.chunks()))
            needs[summary.id] = [snapshot_name(summary.id), *names]
        sizes = {name: self.objects.size(name) or 0 for name in set().union(*needs.values())}
        return retention.over_quota(snapshots, needs, sizes, quota, protected)

    def _hold(self, id: str, sealer: Sealer, pin: Pin) -> Manifest:
        return self._catalog.hold(id, sealer, pin)

    def _reader(self, sealer: Sealer) -> ChunkReader:
        return ChunkReader(self.objects, sealer, self._shared.damaged_chunks)

    @contextlib.contextmanager
    def _reading(self, id: str) -> Iterator[tuple[Manifest, ChunkReader]]:
        if self.is_new():
            raise self._catalog.absent(id)
        sealer = self.sealer()
        with self._shared.pins.holding() as pin:
            yield self._hold(id, sealer, pin), self._reader(sealer)


def _file(id: str, manifest: Manifest, file: str) -> Layout:
    if file not in manifest.files:
        raise SpaceKernelsError(
            f"Snapshot {id} has no file named {file}.",
            f"Ask for one of: {', '.join(manifest.files)}.",
        )
    return manifest.files[file]


def _base(parent: Manifest | None, file: str) -> Layout:
    if parent is None or file not in parent.files:
        raise SpaceKernelsError(
            f"There is no parent snapshot with a file named {file} to build on.",
            "Take a full snapshot.",
        )
    return parent.files[file]
