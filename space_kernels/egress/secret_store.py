"""The values given to `secret set`. Every call blocks.

They lie in the snapshot store's folder, sealed with its data key. The user's key wraps only that
one key, so rotating it cannot leave the secrets behind.
"""

import contextlib
import json
import time
from pathlib import Path

from space_kernels.base import values
from space_kernels.errors import BadInput, NotFound, SpaceKernelsError
from space_kernels.snapshots.bucket import Bucket, Outage
from space_kernels.snapshots.keys import Key
from space_kernels.snapshots.manifest import SECRETS
from space_kernels.snapshots.objects import Folder, explained
from space_kernels.snapshots.sealing import BrokenSeal
from space_kernels.snapshots.store import Store

LONGEST = 16384

_FORMAT = b"\1"
_FRESH_SECONDS, _OUTAGE_SECONDS = 5, 60


def checked(value: bytes, origin: str) -> bytes:
    """The value without the white space around it, if a header can carry it."""
    value = value.strip()
    if value.startswith(b"{") and b"\n" in value:  # as AWS's tools print their keys
        with contextlib.suppress(ValueError, RecursionError):
            value = json.dumps(json.loads(value)).encode()
    if not value or len(value) > LONGEST or any(byte < 0x20 or byte == 0x7F for byte in value):
        raise BadInput(
            f"{origin} is empty, too long, or more than one line.",
            f"A secret travels in a header, so give one line of at most {LONGEST} bytes.",
        )
    return value


class SecretStore:
    def __init__(
        self,
        folder: Path,
        key: Key,
        bucket: Bucket | None = None,
        fallback: "SecretStore | None" = None,
    ) -> None:
        """The first three are those of the snapshot store. Only `get` uses the fallback."""
        self._store, self._bucket, self._fallback = Store(folder, key, bucket), bucket, fallback
        self._objects: Folder = self._store.objects
        self._fresh_until: dict[str, float] = {}

    def _refresh(self, path: str) -> None:
        """The copy on this host serves for a few seconds, and through an outage."""
        if not self._bucket or time.monotonic() < self._fresh_until.get(path, 0):
            return
        here = self._objects.get(path)
        try:
            there = self._bucket.get(path)
        except Outage:
            if here is None and path not in self._fresh_until:
                raise
            self._fresh_until[path] = time.monotonic() + _OUTAGE_SECONDS
            return
        if not there:
            self._objects.delete([path])
        elif there.data != here:
            self._store.sealer()  # the keyring comes first, as in every store
            self._objects.put(path, there.data)
        self._fresh_until[path] = time.monotonic() + _FRESH_SECONDS

    def set(self, name: str, value: str | bytes) -> None:
        data = checked(value.encode() if isinstance(value, str) else value, f"The value of {name}")
        path = _path(name)
        with explained(f"store the secret {name}"):
            stored = _FORMAT + self._store.sealer().seal(path, data)
            if self._bucket:
                self._bucket.put(path, stored)
            self._objects.put(path, stored)

    def get(self, name: str) -> bytes:
        path = _path(name)
        fix = f"Use Set Kernel Secret in JupyterLab, or run: space-kernels secret set {name}"
        with explained(f"read the secret {name}"):
            self._refresh(path)
            stored = self._objects.get(path)
            if stored is None and self._fallback:
                return self._fallback.get(name)
            if stored is None:
                raise SpaceKernelsError(f"The secret {name} is not set.", fix)
            if stored[:1] > _FORMAT:
                raise SpaceKernelsError(
                    f"The secret {name} has a newer format than this release reads.",
                    "Upgrade space-kernels, or set the secret again.",
                )
            try:
                return self._store.sealer().open(path, stored[1:], LONGEST)
            except BrokenSeal:
                raise SpaceKernelsError(f"The stored secret {name} is damaged.", fix) from None

    def names(self) -> list[str]:
        with explained("list the secrets"):
            return sorted((self._bucket or self._objects).list(SECRETS))

    def remove(self, name: str) -> None:
        if name not in self.names():
            raise NotFound(
                f"There is no secret {name!r}.", "See them with: space-kernels secret list"
            )
        with explained(f"remove the secret {name}"):
            if self._bucket:
                self._bucket.delete([_path(name)])
            self._objects.delete([_path(name)])
            self._objects.flush(SECRETS)


def _path(name: str) -> str:
    try:
        return f"{SECRETS}/{values.variable_name(name, 'The name of a secret')}"
    except SpaceKernelsError as error:
        raise BadInput(error.cause, error.fix) from None
