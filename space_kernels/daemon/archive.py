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
from space_kernels.errors import BadInput, NotFound, SpaceKernelsError
from space_kernels.paths import Paths, private_folder
from space_kernels.snapshots import keyring, keys
from space_kernels.snapshots.retention import Policy
from space_kernels.snapshots.store import Store, Summary, Whole
from space_kernels.snapshots.users import USERS, encode_user
from space_kernels.vmm.base import DISK, MEMORY

UNDO = "before-rollback"
_TEMPLATE = "template "  # begins the kernel name under which a template's memory is stored
_DEFAULT_KEY = "snapshot.key"
_PRUNE_SECONDS = 300
_DEFAULT_KEEP = 7 * 86400
_USER = "{user}"
_key_lock = threading.Lock()
log = logging.getLogger(__name__)


def _own(folder: Path, user: str | None) -> Path:
    return folder if user is None else folder / USERS / encode_user(user)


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


class Archive:
    """Methods that are not async block, and are for worker threads."""

    def __init__(
        self, paths: Paths, in_use: Callable[[], Collection[str | None]], user: str | None = None
    ) -> None:
        self.paths, self._in_use, self.user = paths, in_use, user
        self.quota: Callable[[], int] = lambda: self.config().snapshots.quota
        self.records = Records(private_folder(_own(paths.state, user)) / "records.sqlite")
        self.pins = Pins(paths.pinned if user is None else _own(paths.data, user) / "pinned")
        self._store: Store | None = None  # kept, for the listing that it remembers
        self._base_lock = threading.Lock()
        self._tidying: asyncio.Task[None] | None = None
        self._tidy_again = False
        self._tidied, self._added = 0.0, 0

    def config(self) -> Config:
        return load_config(self.paths.config_file)

    def _key(self, setting: str | None, user: str | None) -> keys.Key:
        setting = (setting or f"file:{_DEFAULT_KEY}").replace(_USER, encode_user(user))
        return keys.open_key(setting, self.paths.config)

    def _location(self, user: str | None) -> tuple[Path, keys.Key]:
        settings = self.config().snapshots
        return _own(settings.store or self.paths.snapshots, user), self._key(settings.key, user)

    def store(self, *, writing: bool = False) -> Store:
        folder, key = self._location(self.user)
        self._store = store = Store(folder, key)
        if writing and isinstance(key, keys.FileKey):
            with _key_lock:
                if not key.path.exists() and self._may_generate_key(store):
                    keys.generate_key_file(key.path)
        return store

    def _may_generate_key(self, store: Store) -> bool:
        """Only a key file that no store is bound to yet, and that the admin did not name."""
        settings = self.config().snapshots
        if settings.key:
            return _USER in settings.key and store.is_new()
        return not keyring.any_below(settings.store or self.paths.snapshots) and store.is_new()

    def secrets(self) -> SecretStore:
        """A name that a user has not set is looked up among the admin's."""
        admins = None if self.user is None else SecretStore(*self._location(None))
        return SecretStore(*self._location(self.user), fallback=admins)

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
        self.store(writing=True).rotate(self._key(to, self.user) if to else None)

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
        policy = Policy(_DEFAULT_KEEP, self.quota(), keep)
        store.prune(policy, now=time.time(), protected=protected)
        for kernel_id in ended - {each.kernel for each in store.list()}:
            self.records.delete_if_ended(kernel_id)
        self.pins.sweep(self.records.templates)

    def end(self, record: Record) -> None:
        record.ended = True
        self.records.put(record)
