"""The user's key, which wraps the store's data key. It is fetched anew for every use."""

import base64
import contextlib
import os
import re
import secrets
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.objects import explained, fsync, make_folder, write_new
from space_kernels.snapshots.vault import VaultKey

_KEY_BYTES = 32
_AES_PREFIX = "aes:"
_COMMAND_SECONDS = 60


class Key(Protocol):
    @property
    def label(self) -> str:
        """Names the key in messages, and holds no secret."""

    def wrap(self, data_key: bytes) -> str: ...

    def unwrap(self, slots: Sequence[str]) -> bytes | None:
        """Returns the data key from any slot that this key wrapped, or None if it wrapped none."""

    def renewal(self) -> AbstractContextManager["Key"]:
        """Gives this key's next version, which has replaced it once the block has ended."""


def open_key(spec: str, base: Path) -> Key:
    """Checks only the spelling. The key itself is first reached when it is used."""
    kind, _, rest = spec.partition(":")
    if kind == "file" and rest:
        return FileKey(base / os.path.expanduser(rest))
    if kind == "vault" and rest.strip("/"):
        return VaultKey(rest.strip("/"))
    if kind == "command":
        with contextlib.suppress(ValueError):
            if argv := shlex.split(rest):
                return CommandKey(argv, base)
    raise SpaceKernelsError(
        "The snapshot key setting is not understood.",
        "Write file:PATH, command:PROGRAM ARGUMENTS (with balanced quotes) or vault:[MOUNT/]NAME.",
    )


def generate_key_file(path: Path) -> None:
    """Writes a new random key that only its owner can read. Never replaces a file."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    with explained(f"write the key file {path}"):
        make_folder(path.parent)
        try:
            write_new(draft, f"{secrets.token_hex(_KEY_BYTES)}\n".encode())
            fsync(draft)
            os.link(draft, path)
        except FileExistsError:
            raise SpaceKernelsError(
                f"The key file {path} already exists.",
                "Run `space-kernels key rotate` to replace it without losing snapshots.",
            ) from None
        finally:
            draft.unlink(missing_ok=True)
        fsync(path.parent)


def parse_keys(material: bytes) -> list[bytes] | None:
    """Reads 32 raw bytes, or lines of hex or base64.

    Nothing looser is taken: a banner or an error message must never become a key.
    """
    if len(material) == _KEY_BYTES and not material.isascii():
        return [material]
    keys = []
    for line in material.split():
        if re.fullmatch(rb"[0-9a-fA-F]{64}", line):
            keys.append(bytes.fromhex(line.decode()))
        elif re.fullmatch(rb"[A-Za-z0-9+/]{43}=", line):
            keys.append(base64.b64decode(line))
        else:
            return None
    return keys or None


class _AesKey(ABC):
    """The first key that the source gives wraps, and any of them may unwrap."""

    label: str

    @abstractmethod
    def _fetch(self) -> bytes: ...

    def wrap(self, data_key: bytes) -> str:
        return _AES_PREFIX + aes_key_wrap(self._keys()[0], data_key).hex()

    def unwrap(self, slots: Sequence[str]) -> bytes | None:
        for key in self._keys():
            for slot in slots:
                with contextlib.suppress(InvalidUnwrap, ValueError):
                    return aes_key_unwrap(key, bytes.fromhex(slot.removeprefix(_AES_PREFIX)))
        return None

    def _keys(self) -> list[bytes]:
        keys = parse_keys(self._fetch())
        if keys is None:
            raise SpaceKernelsError(
                f"The {self.label} did not give a 256-bit key.",
                "It must give 32 raw bytes, or a line of them as hex or base64, and nothing else.",
            )
        return keys


class FileKey(_AesKey):
    def __init__(self, path: Path) -> None:
        self.path, self.label = path, f"key file {path}"

    def _fetch(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise SpaceKernelsError(
                f"The {self.label} cannot be read: {error.strerror}.",
                "Put it back, or correct `key` under [snapshots]. "
                "A newly made key cannot open existing snapshots.",
            ) from error

    @contextlib.contextmanager
    def renewal(self) -> Iterator[Key]:
        # Through a link, the file to replace is the one that the user keeps the key in.
        path = self.path.resolve()
        successor = path.with_name(f"{path.name}.next")
        successor.unlink(missing_ok=True)
        generate_key_file(successor)
        try:
            yield FileKey(successor)
            os.rename(successor, path)
            fsync(path.parent)
        finally:
            successor.unlink(missing_ok=True)


class CommandKey(_AesKey):
    def __init__(self, argv: Sequence[str], folder: Path) -> None:
        self._argv, self._folder = argv, folder
        # The arguments may hold a secret.
        self.label = f"key command {argv[0]}"

    def _fetch(self) -> bytes:
        fix = "Run it by hand as the daemon's user. It must print the key without asking for input."
        try:
            done = subprocess.run(
                self._argv,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_SECONDS,
            )
        except OSError as error:
            raise SpaceKernelsError(f"The {self.label} did not start: {error}.", fix) from error
        except subprocess.TimeoutExpired:
            cause = f"The {self.label} did not end within {_COMMAND_SECONDS} seconds."
            raise SpaceKernelsError(cause, fix) from None
        if done.returncode != 0:
            raise SpaceKernelsError(
                f"The {self.label} failed with status {done.returncode}.",
                fix,
                done.stderr[-2000:].decode(errors="replace"),
            )
        return done.stdout

    @contextlib.contextmanager
    def renewal(self) -> Iterator[Key]:
        if len(set(self._keys())) < 2:
            raise SpaceKernelsError(
                f"The {self.label} prints only one key, so there is none to rotate to.",
                "Make it print the new key and then the old one, a line each, and rotate again. "
                "After that the old line can go.",
            )
        yield self
