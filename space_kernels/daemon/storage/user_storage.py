"""One user's snapshots, records, images and secrets."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from space_kernels.base.paths import Paths, private_folder
from space_kernels.config.settings import Config
from space_kernels.daemon.storage.formats import Record
from space_kernels.daemon.storage.histories import Histories
from space_kernels.daemon.storage.kept_images import KeptImages
from space_kernels.daemon.storage.kernel_table import KernelTable
from space_kernels.daemon.storage.locations import Locations, folder_for, own
from space_kernels.daemon.storage.replication import PINS, Replication
from space_kernels.egress.secret_store import SecretStore
from space_kernels.errors import BadInput, NotFound, SpaceKernelsError
from space_kernels.snapshots.bucket import Bucket
from space_kernels.snapshots.files import Template
from space_kernels.snapshots.mirror import Mirror
from space_kernels.snapshots.pages import stamp
from space_kernels.snapshots.settings import S3
from space_kernels.snapshots.store import Store, Summary, Unchanged
from space_kernels.snapshots.users import encode_user
from space_kernels.vmm.base import DISK, MEMORY, STATE

UNDO = "before-rollback"
DRAFT = "unapplied-draft"
AUTOMATIC = (None, UNDO)  # the names of snapshots that end with their kernel
_TEMPLATE = "template "  # begins the kernel name under which a template's memory is stored
_SAVES_AT_ONCE = 4


def _of_kernels(snapshots: Sequence[Summary]) -> list[Summary]:
    return [each for each in snapshots if not each.kernel.startswith((_TEMPLATE, PINS))]


def resolve_snapshot(wanted: str, snapshots: Sequence[Summary]) -> Summary:
    """By id, or by name (the newest), or by the start of an id."""
    exact = [each for each in snapshots if wanted in (each.id, each.name)]
    started = [each for each in snapshots if wanted and each.id.startswith(wanted)]
    if exact or len(started) == 1:
        return (exact or started)[-1]
    problem = "matches several snapshots" if started else "names no snapshot here"
    raise (BadInput if started else NotFound)(
        f"{wanted!r} {problem}.", "See: space-kernels snapshots"
    )


def _on_s3(store: Store) -> Mirror:
    if not isinstance(store, Mirror):
        raise SpaceKernelsError("The store is no longer on S3.", "Restart the daemon.")
    return store


class UserStorage:
    """Its methods block, and are for worker threads."""

    def __init__(
        self,
        paths: Paths,
        config: Callable[[], Config],
        in_use: Callable[[], Collection[str | None]],
        user: str | None = None,
    ) -> None:
        """`in_use` gives at least one item for each kernel: the snapshots that it needs."""
        self.paths, self.config, self.in_use, self.user = paths, config, in_use, user
        self._name = name = None if user is None else encode_user(user)
        self.table = KernelTable(private_folder(own(paths.state, name)) / paths.records.name)
        self.images = KeptImages(own(paths.data, name) / paths.pinned.name, paths, self._fetch)
        self.replication = Replication(
            encode_user(user), self.mirror, self._admins_mirror, self.images.files_of
        )
        self.histories = Histories(lambda: self.store(writing=True))
        self.saving = asyncio.Semaphore(_SAVES_AT_ONCE)
        self._s3: list[S3 | None] = []  # empty until the config has been read
        self._store: Store | None = None  # kept, for the listing that it remembers
        self._base_lock = threading.Lock()

    @property
    def s3(self) -> S3 | None:
        """It follows the config only while there is no kernel, which could hold a lease."""
        if not (self._s3 and self.in_use()):
            self._s3 = [self.config().snapshots.s3]
        return self._s3[0]

    @property
    def is_on_s3(self) -> bool:
        with contextlib.suppress(SpaceKernelsError):  # a bad config is for others to report
            return self.s3 is not None
        return any(self._s3)

    def bucket(self, s3: S3) -> Bucket:
        return Bucket(s3, self._name)

    def leases(self, s3: S3) -> Path:
        return own(self.paths.state, self._name) / "leases" / folder_for(s3)

    def _locations(self) -> Locations:
        return Locations(self.paths, dataclasses.replace(self.config().snapshots, s3=self.s3))

    def store(self, *, writing: bool = False) -> Store:
        self._store = store = self._locations().open(self._name, writing=writing)
        return store

    def mirror(self) -> Mirror:
        return _on_s3(self.store(writing=True))

    def _admins_mirror(self) -> Mirror:
        return _on_s3(self._locations().open(None, writing=True))

    def _fetch(self, template: str, target: Path) -> bool:
        return bool(self.s3) and self.replication.fetch(template, target, self.images.lookalikes)

    def secrets(self) -> SecretStore:
        """A name that a user has not set is looked up among the admin's."""
        locations = self._locations()
        admins = None if self.user is None else SecretStore(*locations.location(None))
        return SecretStore(*locations.location(self._name), fallback=admins)

    def set_secret(self, name: str, value: bytes) -> None:
        self.store(writing=True)
        self.secrets().set(name, value)

    def snapshots(self) -> list[Summary]:
        if (store := self.store()).is_new():
            return []
        found = _of_kernels(store.everywhere() if isinstance(store, Mirror) else store.list())
        forgotten = self.table.forgotten()
        return [each for each in found if each.id not in forgotten]

    def points(self, kernel: str) -> dict[float, Summary]:
        """The kernel's snapshots on this host, by when they were taken."""
        store, forgotten = self.store(), self.table.forgotten()
        found = [] if store.is_new() else store.list(kernel)
        return {each.created: each for each in found if each.id not in forgotten}

    def rename(self, old: Summary, name: str) -> Summary:
        store = self.store(writing=True)
        files = dict.fromkeys((STATE, MEMORY, DISK), Unchanged())
        kernel, meta, created = old.kernel, store.meta(old.id), old.created
        new = store.save(
            kernel=kernel, name=name, meta=meta, files=files, parent=old.id, created=created
        )
        if self.is_on_s3:
            self.replication.send(new.id)
        self.table.forget(old.id)
        return new

    def unsent(self) -> list[str]:
        """The snapshots that the bucket is still to get, oldest first."""
        if not isinstance(store := self.store(), Mirror):
            return []
        ended = self.table.ended()
        unsent = _of_kernels(store.unsent())
        return [s.id for s in unsent if not (s.kernel in ended and s.name in AUTOMATIC)]

    def base_of(self, template: Path, cloned_from: str) -> str | None:
        """A snapshot of the template's memory, for each clone's first diff to build on.

        None if the template has been built again since it had the stamp `cloned_from`.
        """
        if stamp(template / MEMORY) != cloned_from:
            return None
        store, name = self.store(writing=True), f"{_TEMPLATE}{template.name} {cloned_from}"
        with self._base_lock:
            if not (found := [] if store.is_new() else store.list(name)):
                memory = {MEMORY: Template(template / MEMORY)}
                now = time.time()
                found = [
                    store.save(
                        kernel=name, name=None, meta=b"", files=memory, parent=None, created=now
                    )
                ]
            return found[-1].id

    def export_disk(self, snapshot: str, target: Path) -> None:
        found = resolve_snapshot(snapshot, self.snapshots())
        try:
            target.touch(mode=0o600, exist_ok=False)
        except OSError as error:
            raise SpaceKernelsError(
                f"Cannot create {target}: {error.strerror}.", "Name a new file."
            ) from error
        try:
            self.store().restore(found.id, DISK, target)
        except BaseException:
            target.unlink()
            raise

    def rotate_key(self, to: str | None) -> None:
        self._locations().rotate(to)

    def end(self, record: Record) -> None:
        record.ended = True
        self.table.put(record)
