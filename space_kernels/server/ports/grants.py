"""The keys that stand in for the login, since a guest's page must not have that.

A key leads to one port of one kernel, for as long as a page with the login keeps asking for it.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

KEY = "[0-9a-f]{32}"
SECONDS = 150  # a tab in the background runs its timers only once a minute


@dataclass(repr=False)  # or a traceback could show its key
class Grant:
    kernel: str
    port: int
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    cuts: set[Callable[[], None]] = field(default_factory=set)  # one for each open connection
    expiry: asyncio.TimerHandle | None = None


class Grants:
    def __init__(self, seconds: float = SECONDS) -> None:
        self._seconds = seconds
        self._by_key: dict[str, Grant] = {}
        self._by_port: dict[tuple[str, int], Grant] = {}

    def renew(self, kernel: str, port: int) -> Grant:
        grant = self._by_port.setdefault((kernel, port), Grant(kernel, port))
        self._by_key[grant.key] = grant
        if grant.expiry:
            grant.expiry.cancel()
        grant.expiry = asyncio.get_running_loop().call_later(self._seconds, self._end, grant)
        return grant

    def find(self, key: str) -> Grant | None:
        return self._by_key.get(key)

    def _end(self, grant: Grant) -> None:
        del self._by_key[grant.key], self._by_port[grant.kernel, grant.port]
        for cut in list(grant.cuts):
            cut()
