"""Reads secrets when a request needs them, and puts them in place of their placeholders."""

import asyncio
import base64
import binascii
import contextlib
import os
import subprocess
import time
from collections import deque
from collections.abc import Iterable

from space_kernels.base.text import as_utf8
from space_kernels.egress.messages import Headers
from space_kernels.egress.policy import Destination
from space_kernels.egress.secret_store import LONGEST, SecretStore, checked
from space_kernels.egress.secrets import Secret, placeholder
from space_kernels.errors import SpaceKernelsError

_COMMAND_SECONDS = 30
_VALUES_REMEMBERED = 8


class Credentials:
    """The secrets of one profile. Its kernels can share one instance."""

    def __init__(self, secrets: Iterable[Secret] = (), store: SecretStore | None = None) -> None:
        self._sources = [_Source(secret, store) for secret in secrets]

    async def fill(self, to: Destination, headers: Headers) -> tuple[Headers, list[str]]:
        """The headers to send over verified TLS, and the names of the secrets now in them."""
        used = []
        for source in self._sources:
            old = source.placeholder
            # Swapping it for nothing shows whether it is there, without reading the secret.
            if source.secret.belongs_to(to) and swap(headers, old, b"") != headers:
                headers = swap(headers, old, await source.read())
                used.append(source.secret.name)
        return headers, used

    async def values_known_to(self, to: Destination) -> list[bytes]:
        """What a reply must not show. A server can echo what an earlier request gave it."""
        values: list[bytes] = []
        for source in self._sources:
            if source.secret.belongs_to(to):
                if source.read_at is None:
                    with contextlib.suppress(SpaceKernelsError):
                        await source.read()
                values += source.values
        return values


def swap(headers: Headers, old: bytes, new: bytes) -> Headers:
    return [(name, _swap_in(value, old, new)) for name, value in headers]


def _swap_in(value: bytes, old: bytes, new: bytes) -> bytes:
    if value[:6].lower() == b"basic ":
        with contextlib.suppress(binascii.Error):
            if old in (login := base64.b64decode(value[6:].strip(), validate=True)):
                return b"Basic " + base64.b64encode(login.replace(old, new))
    return value.replace(old, new)


class _Source:
    def __init__(self, secret: Secret, store: SecretStore | None) -> None:
        self.secret, self._store = secret, store
        self.placeholder = placeholder(secret.name).encode()
        self.values = deque[bytes](maxlen=_VALUES_REMEMBERED)
        self.read_at: float | None = None
        self._fresh_until = 0.0
        # One read at a time, or a guest could start a command for each of its connections.
        self._reading = asyncio.Lock()

    async def read(self) -> bytes:
        asked = time.monotonic()
        async with self._reading:
            if asked >= self._fresh_until:
                started = time.monotonic()
                try:
                    fetched = await asyncio.to_thread(self._fetch)
                finally:
                    self.read_at = started
                origin = f"The secret {self.secret.name}"
                value = checked(as_utf8(fetched, origin), origin)
                if value in self.values:
                    self.values.remove(value)
                self.values.append(value)
                self._fresh_until = started + self.secret.cache
            return self.values[-1]

    def _fetch(self) -> bytes:
        secret = self.secret
        cause = f"The secret {secret.name} cannot be read:"
        if secret.env:
            if secret.env not in os.environ:
                raise SpaceKernelsError(
                    f"{cause} the daemon has no variable {secret.env}.",
                    "Set it where the daemon starts, and restart the daemon.",
                )
            return os.fsencode(os.environ[secret.env])
        try:
            if secret.file:
                with secret.file.open("rb") as file:
                    return file.read(4 * LONGEST)  # enough to find it too long, in UTF-16 too
            if secret.command:
                return subprocess.run(
                    secret.command,
                    cwd=secret.folder,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=_COMMAND_SECONDS,
                    check=True,
                ).stdout
        except OSError as error:
            raise SpaceKernelsError(
                f"{cause} {error.strerror}.", "Correct its file or command in the profile."
            ) from None
        except subprocess.SubprocessError:
            # Its arguments and output may hold the secret, so neither is shown.
            raise SpaceKernelsError(
                f"{cause} its command failed or took over {_COMMAND_SECONDS} seconds.",
                "Run it by hand as the daemon's user. It must not ask for input.",
            ) from None
        if self._store is None:
            raise SpaceKernelsError(f"{cause} there is no store.", "Give it env, file or command.")
        return self._store.get(secret.name)
