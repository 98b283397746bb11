"""Snapshots in a bucket that many hosts write to. `ledger` has the rules. Every call blocks."""

import random
import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import documents, retention
from space_kernels.snapshots.bucket import Bucket, Outage
from space_kernels.snapshots.catalog import NoSuchSnapshot
from space_kernels.snapshots.files import in_threads
from space_kernels.snapshots.layout import CHUNK_BYTES
from space_kernels.snapshots.ledger import Entry, Ledger, Terms, Upload
from space_kernels.snapshots.manifest import LEDGER, Manifest, Summary, chunk_name
from space_kernels.snapshots.sealing import BrokenSeal, Sealer

REQUESTS_AT_ONCE = 8

_UPLOADS = "uploads"
_TRIES = 30
T = TypeVar("T")


class Index(msgspec.Struct, frozen=True):
    manifest: Manifest
    places: dict[bytes, str]  # for each chunk, the token of the upload that wrote it

    def objects(self) -> list[str]:
        return [_place(token, chunk) for chunk, token in self.places.items()]


def _place(token: str, chunk: bytes) -> str:
    return f"{_UPLOADS}/{token}/{chunk.hex()}"


class Remote:
    """`confirm` raises unless the bucket's keyring is that of the sealer."""

    def __init__(
        self, bucket: Bucket, sealer: Sealer, confirm: Callable[[], object], memory: "Memory"
    ) -> None:
        self.bucket, self.sealer, self._confirm, self._memory = bucket, sealer, confirm, memory

    def _read(self) -> tuple[Ledger, str | None]:
        found = documents.read(self.bucket, self.sealer, LEDGER, Ledger)
        if not found:
            self._confirm()
        return found or (Ledger(), None)

    def ledger(self) -> Ledger:
        self._memory.ledger = ledger = self._read()[0]
        return ledger

    def change(self, edit: Callable[[Ledger], T]) -> T:
        with self._memory.changing:
            for attempt in range(_TRIES):
                ledger, version = self._read()
                before, result = msgspec.msgpack.encode(ledger), edit(ledger)
                if msgspec.msgpack.encode(ledger) == before or self.bucket.swap(
                    LEDGER, documents.seal(self.sealer, LEDGER, ledger), version
                ):
                    self._memory.ledger = ledger
                    return result
                time.sleep(random.uniform(0, 0.02 * attempt))
        raise self._too_busy()

    def _too_busy(self) -> Outage:
        return Outage(f"Other hosts keep changing {self.bucket}.", "Nothing is lost. Try again.")

    def _index(self, name: str) -> Index | None:
        found = documents.read(self.bucket, self.sealer, name, Index, bulk=True)
        return found[0] if found else None

    def index_of(self, id: str) -> Index:
        entry = self.ledger().entries.get(id)
        if not entry or not (index := self._index(entry.index)):
            raise NoSuchSnapshot(
                f"There is no snapshot {id} on this host or in {self.bucket}.",
                "Run `space-kernels snapshots` to see which there are.",
            )
        return index

    def chunk(self, index: Index, chunk: bytes) -> tuple[bytes, bytes]:
        """As it is stored, and its content."""
        name = _place(index.places[chunk], chunk)
        found = self.bucket.get(name, bulk=True)
        try:
            sealed = found.data if found else b""
            return sealed, self.sealer.open(chunk_name(chunk), sealed, CHUNK_BYTES)
        except BrokenSeal:
            state = "damaged" if found else "missing"
            raise SpaceKernelsError(
                f"The snapshot's chunk {self.bucket}/{name} is {state}.",
                "Restore that object from a backup, or use another snapshot.",
            ) from None

    def hold(self, id: str, holder: str) -> bool:
        """Keeps a snapshot from every clean-up. False if it is not listed."""

        def hold(ledger: Ledger) -> bool:
            if id in ledger.entries:
                ledger.entries[id].holders[holder] = secrets.token_hex(4)
            return id in ledger.entries

        return self.change(hold)

    def send(
        self,
        summary: Summary,
        manifest: Manifest,
        sealed: Callable[[bytes], bytes],
        terms: Terms,
        holder: str | None = None,
        provide: Callable[[], None] = lambda: None,
    ) -> None:
        """`provide` is called once the ledger shows that a template has come into use."""
        holders = {holder: secrets.token_hex(4)} if holder else {}

        def register(ledger: Ledger) -> tuple[str, bool, list[str]]:
            provided = any(
                each.terms.template == terms.template for each in ledger.entries.values()
            )
            upload = Upload(summary.id, terms, time.time())
            return ledger.register(secrets.token_hex(8), upload), provided, ledger.donors()

        for _ in range(_TRIES):
            token, provided, donors = self.change(register)
            if not provided:
                provide()
            places, used = self._reusable(set(manifest.chunks()), donors)
            places |= self._put_chunks(token, set(manifest.chunks()) - places.keys(), sealed)
            name = f"{_UPLOADS}/{token}/index-{secrets.token_hex(4)}"
            index = documents.seal(self.sealer, name, Index(manifest, places))
            self.bucket.put(name, index, bulk=True)
            if self._admit(token, Entry(summary, terms, name, holders), used):
                self._memory.places[name] = places
                return
        raise self._too_busy()

    def _admit(self, token: str, entry: Entry, donors: list[str]) -> bool:
        return self.change(lambda ledger: ledger.admit(token, entry, donors))

    def _reusable(
        self, wanted: set[bytes], donors: list[str]
    ) -> tuple[dict[bytes, str], list[str]]:
        known = self._memory.places
        self._memory.places = known = {
            name: known[name] if name in known else self._places_of(name) for name in donors
        }
        places: dict[bytes, str] = {}
        used = []
        for name in reversed(donors):
            if new := (wanted & known[name].keys()) - places.keys():
                places |= {chunk: known[name][chunk] for chunk in new}
                used.append(name)
        return places, used

    def _places_of(self, name: str) -> dict[bytes, str]:
        """One damaged snapshot must not keep others from being uploaded."""
        try:
            index = self._index(name)
        except Outage:
            raise
        except SpaceKernelsError:
            return {}
        return index.places if index else {}

    def _put_chunks(
        self, token: str, chunks: set[bytes], sealed: Callable[[bytes], bytes]
    ) -> dict[bytes, str]:
        there = self.bucket.list(f"{_UPLOADS}/{token}")
        in_threads(
            lambda chunk: self.bucket.put(_place(token, chunk), sealed(chunk), bulk=True),
            (chunk for chunk in chunks if chunk.hex() not in there),
            REQUESTS_AT_ONCE,
        )
        return dict.fromkeys(chunks, token)

    def prune(self, quota: int | None, now: float) -> None:
        """Applies retention, and deletes every object that nothing needs."""
        listed = self.bucket.list(_UPLOADS, bulk=True)
        sizes = {f"{_UPLOADS}/{name}": each.size for name, each in listed.items()}

        def drop_outdated(ledger: Ledger) -> Ledger:
            entries = ledger.entries.values()
            policy = retention.Policy(0, None, {e.summary.kernel: e.terms.keep for e in entries})
            ledger.remove(retention.outdated([e.summary for e in entries], policy, now, ()))
            ledger.expel_abandoned_uploads(now)
            return ledger

        ledger = self.change(drop_outdated)
        needs = {id: self._objects_of(entry) for id, entry in ledger.entries.items()}
        if quota is not None and (evicted := _over_quota(ledger, needs, sizes, quota)):
            self.change(lambda later: later.remove(evicted))
            self.prune(None, now)  # afresh, as an upload may have come to need their chunks
            return
        needed = set[str]().union(*needs.values())
        self.bucket.delete(
            name for name in sizes.keys() - needed if name.split("/")[1] not in ledger.uploads
        )

    def _objects_of(self, entry: Entry) -> list[str]:
        if not (index := self._index(entry.index)):
            raise SpaceKernelsError(
                f"{self.bucket}/{entry.index} is missing, so no space is freed.",
                "If another host has not just removed it, restore that object from a backup.",
            )
        return [entry.index, *map(sys.intern, index.objects())]


def _over_quota(
    ledger: Ledger, needs: Mapping[str, list[str]], sizes: Mapping[str, int], quota: int
) -> set[str]:
    known = {name: sizes.get(name, 0) for names in needs.values() for name in names}
    summaries = [entry.summary for entry in ledger.entries.values()]
    return retention.over_quota(summaries, needs, known, quota, ledger.held())


class Memory:
    """What a process remembers of one bucket."""

    def __init__(self) -> None:
        self.ledger = Ledger()  # as last seen
        self.places: dict[str, dict[bytes, str]] = {}  # of the donors, by index
        self.arriving: dict[str, Index] = {}  # snapshots that are read before all is here
        self.changing, self.fetching = threading.Lock(), threading.Lock()
