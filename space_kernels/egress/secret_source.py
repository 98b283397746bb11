"""Reads one secret when a request needs it, and remembers what replies must not show."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Callable

from space_kernels.base import secret_input
from space_kernels.base.aws_keys import AwsKeys, parse_aws_keys
from space_kernels.base.text import as_utf8
from space_kernels.egress.secret_store import LONGEST, SecretStore, checked
from space_kernels.egress.secrets import Secret, placeholder
from space_kernels.errors import SpaceKernelsError

_VALUES_REMEMBERED = 8
# A shorter one is a word, such as "admin", which a listing may well hold.
_SHORTEST_HIDDEN_KEY_ID = 16


class Source:
    def __init__(self, secret: Secret, store: Callable[[], SecretStore] | None) -> None:
        self.secret, self._store = secret, store
        self.placeholder = placeholder(secret.name).encode()
        self.was_read = False
        self._origin = f"The secret {secret.name}"
        self._known = deque[tuple[bytes, ...]](maxlen=_VALUES_REMEMBERED)
        self._value, self._keys = b"", AwsKeys(None, "")
        self._fresh_until, self._renewal = 0.0, math.inf
        # One read at a time, or a guest could start a command for each of its connections.
        self._reading = asyncio.Lock()

    @property
    def values(self) -> list[bytes]:
        return [value for each in self._known for value in each]

    async def read(self) -> bytes:
        asked = time.monotonic()
        async with self._reading:
            if asked >= self._fresh_until or time.time() >= self._renewal:
                try:
                    await self._refresh()
                except SpaceKernelsError:
                    # Keys that were fetched early still serve, and the command is tried again.
                    is_early = self._renewal <= time.time() < self._keys.expires
                    if not (is_early and self.secret.command):
                        raise
                    self._renewal = self._keys.renewal(time.time())
                finally:
                    self.was_read = True
            return self._value

    async def aws_keys(self) -> AwsKeys:
        await self.read()
        return self._keys

    async def _refresh(self) -> None:
        started, secret = time.monotonic(), self.secret
        value = checked(as_utf8(await asyncio.to_thread(self._fetch), self._origin), self._origin)
        keys, hidden = AwsKeys(None, value.decode(errors="replace")), [value]
        if secret.sign and value.startswith(b"{"):
            keys = parse_aws_keys(value, self._origin, time.time())
            key_id = keys.id if len(keys.id or "") >= _SHORTEST_HIDDEN_KEY_ID else None
            hidden = [each.encode() for each in (key_id, keys.secret, keys.token) if each]
        if (known := tuple(hidden)) in self._known:
            self._known.remove(known)
        self._known.append(known)
        # A file or the store is cheap to read, and may hold newer keys at any time.
        lasting = secret.command and keys.expires < math.inf
        self._fresh_until = started + (secret.cache or (math.inf if lasting else 0))
        self._value, self._keys, self._renewal = value, keys, keys.renewal(time.time())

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
        fix = "Correct its file or command in the profile."
        if secret.file:  # enough to find it too long, in UTF-16 too
            return secret_input.from_file(secret.file, 4 * LONGEST, self._origin, fix)
        if secret.command:
            return secret_input.from_command(secret.command, secret.folder, self._origin, fix)
        if self._store is None:
            raise SpaceKernelsError(f"{cause} there is no store.", "Give it env, file or command.")
        return self._store().get(secret.name)
