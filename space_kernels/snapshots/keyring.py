"""The one object that is not encrypted: the format's version, and the wrapped data key."""

import contextlib
import os
import threading
from pathlib import Path

import msgspec

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.keys import Key
from space_kernels.snapshots.manifest import SECRETS, SNAPSHOTS
from space_kernels.snapshots.objects import Folder
from space_kernels.snapshots.sealing import Sealer
from space_kernels.snapshots.users import USERS

FORMAT = 1

_NAME = "keyring.json"


class _Version(msgspec.Struct):
    format: int


class _Record(_Version):
    slots: list[str]


def any_below(folder: Path) -> bool:
    """Whether the store, or that of any user in it, is bound to a key."""
    return (folder / _NAME).exists() or any(folder.glob(f"{USERS}/*/{_NAME}"))


class Keyring:
    """Callers hold `changing` around `unlock` and `rotate`."""

    def __init__(self, objects: Folder) -> None:
        self._objects = objects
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

    def rotate(self, key: Key, new_key: Key | None) -> None:
        data_key, slots = self._open(key)
        with key.renewal() if new_key is None else contextlib.nullcontext(new_key) as successor:
            slot = successor.wrap(data_key)
            if successor.unwrap([slot]) != data_key:
                raise SpaceKernelsError(
                    f"The {successor.label} cannot unwrap what it has just wrapped.",
                    "Make it give the same key every time. The old key still works.",
                )
            # The key and the keyring cannot change in one step, so both keys work in between.
            self._write([slot, *slots])
        self._write([slot])

    def _open(self, key: Key) -> tuple[bytes, list[str]]:
        slots = self._slots()
        new = slots is None
        if slots is None:
            slots = [key.wrap(os.urandom(32))]
        data_key = key.unwrap(slots)
        if data_key is None:
            raise SpaceKernelsError(
                f"The {key.label} does not open the snapshot store {self._objects.path}.",
                "Set `key` under [snapshots] to the key that the store was made with or last "
                f"rotated to. If it is that key, restore {_NAME} from a backup.",
            )
        if new:
            self._write(slots)
        return data_key, slots

    def _write(self, slots: list[str]) -> None:
        self._objects.put(_NAME, msgspec.json.encode(_Record(FORMAT, slots)) + b"\n")

    def _slots(self) -> list[str] | None:
        """Returns None only for a store that has nothing to lose by getting a new data key."""
        stored = self._objects.get(_NAME)
        if stored is None:
            if not self._objects.list(SNAPSHOTS) and not self._objects.list(SECRETS):
                return None
            # Another thread may have made the store since the first look.
            stored = self._objects.get(_NAME) or b""
        try:
            version = msgspec.json.decode(stored, type=_Version).format
            if version <= FORMAT:
                return msgspec.json.decode(stored, type=_Record).slots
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
