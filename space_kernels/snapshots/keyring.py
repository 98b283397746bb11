"""The one object that is not encrypted: the format's version, and the wrapped data key."""

import contextlib
import os
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.bucket import Bucket
from space_kernels.snapshots.keys import Key
from space_kernels.snapshots.manifest import LEDGER, SECRETS, SNAPSHOTS
from space_kernels.snapshots.objects import Folder
from space_kernels.snapshots.sealing import Sealer
from space_kernels.snapshots.users import USERS

FORMAT = 1

_NAME = "keyring.json"


class _Version(msgspec.Struct):
    format: int


class _Record(_Version, omit_defaults=True):
    slots: list[str]
    store: str = ""  # tells a bucket's store from a later one in its place


def _encoded(record: _Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def users_below(folder: Path) -> set[str]:
    """The encoded names of the users whose stores there are bound to a key."""
    return {path.parent.name for path in folder.glob(f"{USERS}/*/{_NAME}")}


def rotate(keyrings: Sequence["Keyring"], key: Key, new_key: Key | None) -> None:
    """`key` opens them all, or `new_key` those that an earlier attempt got through."""
    opened = [each.open_afresh(key, new_key) for each in keyrings]
    new_slots = []
    with key.renewal() if new_key is None else contextlib.nullcontext(new_key) as successor:
        for keyring, (data_key, slots) in zip(keyrings, opened, strict=True):
            new_slots.append(slot := successor.wrap(data_key))
            if successor.unwrap([slot]) != data_key:
                raise SpaceKernelsError(
                    f"The {successor.label} cannot unwrap what it has just wrapped.",
                    "Make it give the same key every time. The old key still works.",
                )
            # The key and the keyring cannot change in one step, so both keys work in between.
            keyring.write([slot, *slots])
    for keyring, slot in zip(keyrings, new_slots, strict=True):
        keyring.write([slot])


class Keyring:
    """Callers hold `changing` around `unlock` and `rotate`.

    With a bucket, the keyring there is the real one. The copy here serves through an outage.
    """

    def __init__(self, objects: Folder, bucket: Bucket | None = None) -> None:
        self._objects, self._bucket = objects, bucket
        self.changing = threading.Lock()

    def is_new(self) -> bool:
        return self._slots() is None

    def try_unlock(self, key: Key) -> Sealer | None:
        slots = self._slots()
        data_key = None if slots is None else key.unwrap(slots)
        return None if data_key is None else Sealer(data_key)

    def unlock(self, key: Key) -> Sealer:
        """Makes the data key if the store is new."""
        return Sealer(self._open(key)[0])

    def open_afresh(self, key: Key, other: Key | None) -> tuple[bytes, list[str]]:
        if self._bucket and not self.is_new():
            self._copy_from_bucket()
        slots = self._slots()
        if slots and other and not key.unwrap(slots) and (data_key := other.unwrap(slots)):
            return data_key, slots
        return self._open(key)

    def _open(self, key: Key) -> tuple[bytes, list[str]]:
        slots = self._slots()
        new = slots is None
        if slots is None:
            slots = [key.wrap(os.urandom(32))]
        data_key = key.unwrap(slots)
        if data_key is None and self._bucket and not new:  # rotated on another host?
            slots = self._copy_from_bucket()
            data_key = key.unwrap(slots)
        if data_key is None:
            raise SpaceKernelsError(
                f"The {key.label} does not open the snapshot store "
                f"{self._bucket or self._objects.path}.",
                "Set `key` under [snapshots] to the key that the store was made with or last "
                f"rotated to. If it is that key, restore {_NAME} from a backup.",
            )
        if new and self._bucket:
            # Another host may be first, and then its data key is the one.
            self._bucket.swap(_NAME, _encoded(_Record(FORMAT, slots, secrets.token_hex(8))), None)
            self._copy_from_bucket()
            return self._open(key)
        if new:
            self.write(slots)
        return data_key, slots

    def in_bucket(self) -> bytes:
        """Raises unless the bucket still holds the store that this folder is a copy of."""
        assert self._bucket
        there, here = self._bucket.get(_NAME), self._objects.get(_NAME)
        if not there or (here and self._decode(here).store != self._decode(there.data).store):
            raise SpaceKernelsError(
                f"{self._bucket}/{_NAME} is missing, or is not the one that this host has used.",
                "Restore the bucket from a backup. To start afresh instead, empty it and move "
                f"{self._objects.path} away.",
            )
        return there.data

    def _copy_from_bucket(self) -> list[str]:
        stored = self.in_bucket()
        slots = self._decode(stored).slots
        self._objects.put(_NAME, stored)
        return slots

    def write(self, slots: list[str]) -> None:
        record = _Record(FORMAT, slots)
        if self._bucket:
            record.store = self._decode(self.in_bucket()).store
            self._bucket.put(_NAME, _encoded(record))
        self._objects.put(_NAME, _encoded(record))

    def _slots(self) -> list[str] | None:
        """Returns None only for a store that has nothing to lose by getting a new data key."""
        stored = self._objects.get(_NAME)
        bucket = self._bucket if stored is None else None
        if bucket and (bucket.get(_NAME) or bucket.get(LEDGER) or bucket.list(SECRETS)):
            return self._copy_from_bucket()
        if stored is None:
            if not self._objects.list(SNAPSHOTS) and not self._objects.list(SECRETS):
                return None
            # Another thread may have made the store since the first look.
            stored = self._objects.get(_NAME) or b""
        return self._decode(stored).slots

    def _decode(self, stored: bytes) -> _Record:
        try:
            version = msgspec.json.decode(stored, type=_Version).format
            if version <= FORMAT:
                return msgspec.json.decode(stored, type=_Record)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise SpaceKernelsError(
                f"{self._objects.path / _NAME} is missing or damaged, and no snapshot can be read "
                "without it.",
                "Restore it from a backup, or move the folder away to start an empty store.",
            ) from error
        raise SpaceKernelsError(
            f"The snapshot store {self._objects.path} has format {version}, and this release "
            f"reads up to format {FORMAT}.",
            "Upgrade space-kernels.",
        )
