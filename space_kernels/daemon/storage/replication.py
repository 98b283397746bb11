"""Carries one user's snapshots to the bucket, with the images that they run on. Every call blocks.

Those are the same for every user, so they are snapshots in the admin's store, held by each user who
has a snapshot that needs them.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import msgspec

from space_kernels.base import files
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import SnapshotMeta
from space_kernels.snapshots.files import Whole, restore
from space_kernels.snapshots.ledger import Ledger, Terms
from space_kernels.snapshots.mirror import Mirror
from space_kernels.snapshots.remote import REQUESTS_AT_ONCE
from space_kernels.snapshots.retention import DAY

PINS = "pins "  # begins the kernel name under which a template's images are stored
_KEEP_PINS = 7 * DAY  # even if unused, or each short-lived kernel would upload them again
_staging = threading.Lock()


class _Pinned(msgspec.Struct, frozen=True):
    sha256: str
    mode: int


def _images_in(ledger: Ledger, template: str) -> list[str]:
    return [id for id, entry in ledger.entries.items() if entry.summary.kernel == PINS + template]


class Replication:
    def __init__(
        self,
        user: str,
        own: Callable[[], Mirror],
        admins: Callable[[], Mirror],
        pinned: Callable[[str], dict[str, Path]],
    ) -> None:
        self._holder, self._own, self._admins, self._pinned = f"user {user}", own, admins, pinned

    def send(self, snapshot: str, kernel: str | None = None) -> dict[str, str]:
        """With `kernel`, the bucket keeps it for that kernel. Gives its other holds."""
        store, holder = self._own(), kernel and f"kernel {kernel}"

        def terms() -> Terms:
            spec = formats.decode(store.meta(snapshot), SnapshotMeta).spec
            return Terms(spec.profile.keep, spec.template)

        store.send(snapshot, terms, holder, lambda: self._send_images(terms().template))
        holds = store.last_seen.holds(holder) if holder else {}
        return {id: mark for id, mark in holds.items() if id != snapshot}

    def let_go(self, kernel: str, holds: dict[str, str]) -> None:
        self._own().remote().change(lambda ledger: ledger.let_go(f"kernel {kernel}", holds))

    def end(self, kernel: str, automatic: Collection[str | None]) -> None:
        """Only the kernel's snapshots with other names remain."""

        def end(ledger: Ledger) -> None:
            ledger.let_go(holder, ledger.holds(holder))
            summaries = [entry.summary for entry in ledger.entries.values()]
            ledger.remove(s.id for s in summaries if s.kernel == kernel and s.name in automatic)

        holder = f"kernel {kernel}"
        self._own().remote().change(end)

    def remove(self, snapshots: Collection[str]) -> set[str]:
        """Gives those that the bucket no longer lists. One that a kernel holds stays."""
        remote = self._own().remote()
        remote.change(lambda ledger: ledger.remove(snapshots))
        return set(snapshots) - remote.ledger().entries.keys()

    def _send_images(self, template: str) -> None:
        store, name = self._admins(), PINS + template
        with _staging:
            remote = store.remote()
            if any(remote.hold(id, self._holder) for id in _images_in(remote.ledger(), template)):
                return
            if not (staged := store.list(name)):
                paths = self._pinned(template)
                meta = {
                    file: _Pinned(files.sha256_of(path), path.stat().st_mode & 0o755)
                    for file, path in paths.items()
                }
                summary = store.save(
                    kernel=name,
                    name=None,
                    meta=msgspec.msgpack.encode(meta),
                    files={file: Whole(path) for file, path in paths.items()},
                    parent=None,
                    created=time.time(),
                )
                staged = [summary]
            store.send(staged[0].id, lambda: Terms(_KEEP_PINS, ""), self._holder)
            store.delete(each.id for each in staged)
            store.collect()

    def fetch(
        self, template: str, target: Path, lookalikes: Callable[[str], Iterator[Path]]
    ) -> bool:
        """Every byte is either sealed under the key, or has the digest that is."""
        remote = self._admins().remote()
        if not (found := _images_in(remote.ledger(), template)):
            return False
        index = remote.index_of(found[0])

        def read(chunk: bytes) -> bytes:
            return remote.chunk(index, chunk)[1]

        meta = b"".join(map(read, index.manifest.meta))
        for name, pinned in msgspec.msgpack.decode(meta, type=dict[str, _Pinned]).items():
            layout = index.manifest.files[name]
            if not _link_equal(lookalikes(name), layout.size, pinned.sha256, target / name):
                restore(layout, target / name, read, REQUESTS_AT_ONCE)
                (target / name).chmod(pinned.mode)
        return True

    def prune(self, quota: int, protected: Collection[str]) -> None:
        own, admins = self._own(), self._admins()
        own.remote().prune(quota, time.time())
        own.follow_deletions(protected)
        # Read first: whoever begins to use a template afterwards also renews the hold on it.
        pins = admins.remote().ledger()
        needed = {PINS + template for template in own.remote().ledger().templates()}
        unneeded = {
            id: mark
            for id, mark in pins.holds(self._holder).items()
            if pins.entries[id].summary.kernel not in needed
        }
        if unneeded:
            admins.remote().change(lambda ledger: ledger.let_go(self._holder, unneeded))
            admins.remote().prune(None, time.time())


def _link_equal(candidates: Iterator[Path], size: int, sha256: str, target: Path) -> bool:
    """A host that has the image already need not download it."""
    tried = set()
    for path in candidates:
        try:
            status = path.stat()
            if status.st_size == size and status.st_ino not in tried:
                tried.add(status.st_ino)
                if files.sha256_of(path) == sha256:
                    files.link_or_copy(path, target)
                    return True
        except FileNotFoundError:  # swept meanwhile
            continue
    return False
