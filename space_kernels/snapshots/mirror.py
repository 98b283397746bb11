"""A local store in front of a bucket: saves go to the disk first, and reads fetch what it lacks."""

import builtins
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from space_kernels.snapshots.bucket import Bucket, Outage
from space_kernels.snapshots.catalog import NoSuchSnapshot
from space_kernels.snapshots.chunks import ChunkReader
from space_kernels.snapshots.files import in_threads
from space_kernels.snapshots.keys import Key
from space_kernels.snapshots.layout import Kind, Layout
from space_kernels.snapshots.ledger import Ledger, Terms
from space_kernels.snapshots.manifest import Manifest, Summary, chunk_name, snapshot_name
from space_kernels.snapshots.objects import explained
from space_kernels.snapshots.pins import Pin
from space_kernels.snapshots.remote import REQUESTS_AT_ONCE, Memory, Remote
from space_kernels.snapshots.sealing import Sealer
from space_kernels.snapshots.store import Store

# A mark for each local snapshot that the bucket has had. Without it, one that another host has
# deleted would look like one that is still to be uploaded.
_SENT = "sent"


@functools.cache
def _memory_of(folder: Path) -> Memory:
    return Memory()


class Mirror(Store):
    """What it inherits, such as `list` and `prune`, is about the local folder alone."""

    def __init__(self, folder: Path, key: Key, bucket: Bucket) -> None:
        super().__init__(folder, key, bucket)
        self.bucket, self._memory = bucket, _memory_of(self.objects.path)

    @property
    def last_seen(self) -> Ledger:
        return self._memory.ledger

    def remote(self, sealer: Sealer | None = None) -> Remote:
        confirm = self._shared.keyring.in_bucket
        return Remote(self.bucket, sealer or self.sealer(), confirm, self._memory)

    def everywhere(self) -> builtins.list[Summary]:
        """Oldest first. During an outage, the bucket's are those that it last had."""
        sent, here = self._sent(), self.list()
        try:
            there = self.remote().ledger().entries
            here = [each for each in here if each.id not in sent]
        except Outage:
            there = self.last_seen.entries
        found = {id: entry.summary for id, entry in there.items()} | {s.id: s for s in here}
        return sorted(found.values(), key=lambda summary: (summary.created, summary.id))

    def _sent(self) -> set[str]:
        with explained("read the snapshot store"):
            return set(self.objects.list(_SENT))

    def _mark_sent(self, id: str) -> None:
        if not self.objects.size(f"{_SENT}/{id}"):
            self.objects.put(f"{_SENT}/{id}", b"1")

    def unsent(self) -> builtins.list[Summary]:
        sent = self._sent()
        return [each for each in self.list() if each.id not in sent]

    def send(
        self,
        id: str,
        terms: Callable[[], Terms],
        holder: str | None = None,
        provide: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once the bucket has the snapshot, and keeps it for `holder`."""
        remote = self.remote()
        if not (remote.hold(id, holder) if holder else id in remote.ledger().entries):
            with explained(f"upload snapshot {id}"), self._reading(id) as (manifest, reader):
                summary = next((each for each in self.list() if each.id == id), None)
                if not summary:
                    raise self._catalog.absent(id)
                remote.send(summary, manifest, reader.sealed, terms(), holder, provide)
        with explained(f"upload snapshot {id}"):
            self._mark_sent(id)

    def begin(self, id: str) -> None:
        with explained(f"restore snapshot {id}"):
            if id not in self._memory.arriving and self.objects.size(snapshot_name(id)) is None:
                self._memory.arriving[id] = self.remote().index_of(id)

    def open_on_demand(self, id: str, file: str) -> Layout:
        if id not in self._memory.arriving:
            return super().open_on_demand(id, file)
        layout = self.layout(id, file)
        with explained(f"restore snapshot {id}"), self._reading(id) as (_, reader):
            hot = {piece.chunk: piece for piece in layout.pieces if piece.kind == Kind.HOT}
            in_threads(lambda piece: reader.require([piece]), hot.values(), REQUESTS_AT_ONCE)
        return layout

    def fetch(self, id: str) -> None:
        with explained(f"restore snapshot {id}"), self._shared.pins.holding() as pin:
            self._hold(id, self.sealer(), pin)
        self._memory.arriving.pop(id, None)

    @contextlib.contextmanager
    def _reading(self, id: str) -> Iterator[tuple[Manifest, ChunkReader]]:
        if not (index := self._memory.arriving.get(id)):
            with super()._reading(id) as found:
                yield found
            return
        remote = self.remote()

        def download(chunk: bytes) -> None:
            self.objects.put(chunk_name(chunk), remote.chunk(index, chunk)[0])

        with self._shared.pins.holding() as pin:
            pin(index.places)
            damaged = self._shared.damaged_chunks
            yield index.manifest, ChunkReader(self.objects, remote.sealer, damaged, download)

    def _hold(self, id: str, sealer: Sealer, pin: Pin) -> Manifest:
        with contextlib.suppress(NoSuchSnapshot):
            return super()._hold(id, sealer, pin)
        with self._memory.fetching:
            with contextlib.suppress(NoSuchSnapshot):
                return super()._hold(id, sealer, pin)
            return self._fetch(id, sealer, pin)

    def _fetch(self, id: str, sealer: Sealer, pin: Pin) -> Manifest:
        remote, reader = self.remote(sealer), self._reader(sealer)
        index = remote.index_of(id)
        pin(index.places)
        missing = {chunk for chunk in index.places if not reader.is_sound(chunk)}
        with self.objects.batch() as batch:
            in_threads(
                lambda chunk: batch.put(chunk_name(chunk), remote.chunk(index, chunk)[0]),
                missing,
                REQUESTS_AT_ONCE,
            )
            self._mark_sent(id)
            self._catalog.commit(id, index.manifest, sealer, batch)
        self._shared.damaged_chunks -= missing
        return index.manifest

    def follow_deletions(self, protected: Collection[str]) -> None:
        """Drops the local copies of what the bucket has had, and has no more."""
        with explained("clean up the snapshot store"), self._memory.fetching:
            for id in self._memory.arriving.keys() - set(protected):  # its restore failed
                self._memory.arriving.pop(id, None)
            gone = self._sent() - self.remote().ledger().entries.keys() - set(protected)
            self.delete(gone)
            self.objects.delete(f"{_SENT}/{id}" for id in gone)
