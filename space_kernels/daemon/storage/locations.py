"""Where the admin's and each user's snapshots are, and which key opens them. Every call blocks."""

import hashlib
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from space_kernels.base.paths import Paths
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import keyring, keys
from space_kernels.snapshots.bucket import Bucket
from space_kernels.snapshots.mirror import Mirror
from space_kernels.snapshots.settings import S3, Snapshots
from space_kernels.snapshots.store import Store
from space_kernels.snapshots.users import USERS, encode_user

_DEFAULT_KEY = "file:snapshot.key"
_USER = "{user}"
_binding = threading.Lock()  # no store may be bound to a key that is being replaced


def own(folder: Path, user: str | None) -> Path:
    return folder if user is None else folder / USERS / user


def folder_for(s3: S3) -> str:
    return hashlib.sha256(str(s3).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Locations:
    """Users' names are already encoded here, and None is the admin."""

    paths: Paths
    settings: Snapshots

    @property
    def _root(self) -> Path:
        if s3 := self.settings.s3:
            return self.paths.data / "buckets" / folder_for(s3)
        return self.settings.store or self.paths.snapshots

    def _key_setting(self, user: str | None, setting: str | None = None) -> str:
        setting = setting or self.settings.key or _DEFAULT_KEY
        return setting.replace(_USER, user or encode_user(None))

    def location(self, user: str | None) -> tuple[Path, keys.Key, Bucket | None]:
        key, s3 = keys.open_key(self._key_setting(user), self.paths.config), self.settings.s3
        return own(self._root, user), key, Bucket(s3, user) if s3 else None

    def open(self, user: str | None, *, writing: bool = False) -> Store:
        folder, key, bucket = self.location(user)
        store = Mirror(folder, key, bucket) if bucket else Store(folder, key)
        if writing and store.is_new():
            with _binding:
                if _is_missing(key) and self._may_generate_key() and store.is_new():
                    _generate(key)
                store.sealer()
        return store

    def _may_generate_key(self) -> bool:
        """Only a key file that no store is bound to yet, and that nobody was to provide."""
        return _USER in self.settings.key if self.settings.key else not self._bound()

    def _bound(self) -> list[str | None]:
        users = keyring.users_below(self._root)
        if s3 := self.settings.s3:
            users |= Bucket(s3).folders(USERS)
        return [user for user in (None, *sorted(users)) if not self.open(user).is_new()]

    def rotate(self, to: str | None) -> None:
        """Every store at once, since a key that several share cannot change for just one."""
        if not self._bound():
            self.open(None, writing=True)
        with _binding:
            groups = defaultdict(list)
            for user in self._bound():
                new = to and self._key_setting(user, to)
                groups[self._key_setting(user), new].append(self.open(user))
            for (old, new), (first, *others) in groups.items():
                if self.settings.s3 and not new and old.startswith("file:"):
                    raise SpaceKernelsError(
                        "Replacing this host's key file would lock out the other hosts.",
                        "Give them all a new one, and run: space-kernels key rotate --to file:PATH",
                    )
                new_key = keys.open_key(new, self.paths.config) if new else None
                if new_key and _USER in (to or "") and _is_missing(new_key):
                    _generate(new_key)
                first.rotate(new_key, others)


def _is_missing(key: keys.Key) -> bool:
    return isinstance(key, keys.FileKey) and not key.path.exists()


def _generate(key: keys.Key) -> None:
    assert isinstance(key, keys.FileKey)
    keys.generate_key_file(key.path)
