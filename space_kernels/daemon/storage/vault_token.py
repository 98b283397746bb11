"""Keeps the daemon's Vault token alive, also while no snapshot is being made."""

import asyncio
import datetime
import logging
import os

from space_kernels.base.tasks import Job
from space_kernels.config.source import ConfigSource
from space_kernels.snapshots import vault

_SHORTEST_PAUSE, _RETRY_SECONDS = 1, 60
_LONGEST_PAUSE = 600  # the token's file can change, and the loop's clock stops while a host sleeps
log = logging.getLogger(__name__)


class VaultToken:
    def __init__(self, config: ConfigSource) -> None:
        self._config, self._job = (
            config,
            Job("Renewing the Vault token", self._renew, _RETRY_SECONDS),
        )
        self._timer: asyncio.TimerHandle | None = None
        self._is_ending = False

    def start(self) -> None:
        if os.environ.get("VAULT_ADDR"):
            self._job.soon()

    async def _renew(self) -> None:
        pause: float = _RETRY_SECONDS
        # A token that the daemon only inherited is its user's own business.
        if (self._config.current().snapshots.key or "").startswith("vault:"):
            left, is_ending = await asyncio.to_thread(vault.renew_token)
            if is_ending and not self._is_ending:
                log.warning(
                    "The Vault token expires in %s and cannot be renewed past that. No snapshot "
                    "can then be saved or restored. Use a periodic token, or keep a fresh one in "
                    "VAULT_TOKEN_FILE.",
                    datetime.timedelta(seconds=left),
                )
            self._is_ending = is_ending
            pause = min(max(left / 3, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._timer = asyncio.get_running_loop().call_later(pause, self._job.soon)

    def close(self) -> None:
        self._job.cancel()
        if self._timer:
            self._timer.cancel()
