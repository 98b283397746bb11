"""The daemon's side of the snapshot store: which store and key, and what to delete from it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from space_kernels.config import Config, load_config
from space_kernels.daemon.pins import Pins
from space_kernels.daemon.records import Records
from space_kernels.daemon.stored import Record
from space_kernels.egress.secret_store import SecretStore
from space_kernels.errors import SpaceKernelsError
from space_kernels.paths import Paths, private_folder
from space_kernels.snapshots import keys
from space_kernels.snapshots.retention import Policy
from space_kernels.snapshots.store import Store, Summary, Whole
from space_kernels.vmm.base import DISK, MEMORY

UNDO = "before-rollback"
_TEMPLATE = "template "  # begins the kernel name under which a template's memory is stored
_DEFAULT_KEY = "snapshot.key"
_PRUNE_SECONDS = 300
_DEFAULT_KEEP = 7 * 86400
log = logging.getLogger(__name__)


def resolve_snapshot(wanted: str, snapshots: Sequence[Summary]) -> Summary:
    """By id, or by name (the newest), or by the start of an id."""
    exact = [each for each in snapshots if wanted in (each.id, each.name)]
    started = [each for each in snapshots if wanted and each.id.startswith(wanted)]
    if exact or len(started) == 1:
        return (exact or started)[-1]
    problem = "matches several snapshots" if started else "names no snapshot here"
    raise SpaceKernelsError(f"{wanted!r} {problem}.", "See: space-kernels snapshots")


class Archive:
    """Methods that are not async block, and are for worker threads."""

    def __init__(self, paths: Paths, in_use: Callable[[], Collection[str | None]]) -> None:
        self.paths, self._in_use = paths, in_use
        self.records = Records(private_folder(paths.state) / "records.sqlite")
        self.pins = Pins(paths)
        self._store: Store | None = None  # kept, for the listing that it remembers
        self._key_lock, self._base_lock = threading.Lock(), threading.Lock()
        self._tidying: asyncio.Task[None] | None = None
        self._tidy_again = False
        self._tidied, self._added = 0.0, 0

    def config(self) -> Config:
        return load_config(self.paths.config_file)

    def _location(self) -> tuple[Path, keys.Key]:
        settings = self.config().snapshots
        key = keys.open_key(settings.key or f"file:{_DEFAULT_KEY}", self.paths.config)
        return settings.store or self.paths.snapshots, key

    def store(self, *, writing: bool = False) -> Store:
        self._store = store = Store(*self._location())
        key_file = self.paths.config / _DEFAULT_KEY
        with self._key_lock:
            if (
                writing
                and not (self.config().snapshots.key or key_file.exists())
                and store.is_new()
            ):
                keys.generate_key_file(key_file)
        return store

    def secrets(self) -> SecretStore:
        return SecretStore(*self._location())

    def set_secret(self, name: str, value: bytes) -> None:
        self.store(writing=True)
        self.secrets().set(name, value)

    def snapshots(self, kernel_id: str | None = None) -> list[Summary]:
        store = self.store()
        found = [] if store.is_new() else store.list(kernel_id)
        return [each for each in found if not each.kernel.startswith(_TEMPLATE)]

    def base_of(self, template: Path) -> str:
        """A snapshot of the template's memory, for each clone's first diff to build on."""
        store, name = self.store(writing=True), _TEMPLATE + template.name
        with self._base_lock:
            if not (found := [] if store.is_new() else store.list(name)):
                memory = {MEMORY: Whole(template / MEMORY)}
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
        self.store(writing=True).rotate(keys.open_key(to, self.paths.config) if to else None)

    def saved(self, summary: Summary, quota: int) -> None:
        self._added += summary.stored
        if self._added > quota / 20 or time.monotonic() - self._tidied > _PRUNE_SECONDS:
            self.tidy_soon()

    def tidy_soon(self) -> None:
        self._tidy_again = True
        if not self._tidying or self._tidying.done():
            self._tidying = asyncio.create_task(self._tidy_while_asked())

    async def tidied(self) -> None:
        if self._tidying:
            await asyncio.shield(self._tidying)

    async def _tidy_while_asked(self) -> None:
        while self._tidy_again:
            self._tidy_again, self._tidied, self._added = False, time.monotonic(), 0
            try:
                await asyncio.to_thread(self._tidy)
            except (SpaceKernelsError, OSError) as error:
                log.warning("Old snapshots were not removed: %s", error)

    def _tidy(self) -> None:
        if (store := self.store()).is_new():
            return
        records = self.records.all()
        ended = {record.id for record in records if record.ended}
        automatic = [s for s in store.list() if s.kernel in ended and s.name in (None, UNDO)]
        needed = {record.snapshot for record in records if not record.ended} | {*self._in_use()}
        protected = {each for each in needed if each}
        store.delete(each.id for each in automatic if each.id not in protected)
        keep = {record.id: record.blueprint.profile.keep for record in records}
        policy = Policy(_DEFAULT_KEEP, self.config().snapshots.quota, keep)
        store.prune(policy, now=time.time(), protected=protected)
        for kernel_id in ended - {each.kernel for each in store.list()}:
            self.records.delete_if_ended(kernel_id)
        self.pins.sweep(self.records.templates)

    def end(self, record: Record) -> None:
        record.ended = True
        self.records.put(record)
