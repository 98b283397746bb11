"""The daemon's own keys for S3, fetched again before they expire. Every call blocks."""

import logging
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from space_kernels.base import secret_input
from space_kernels.base.aws_keys import AwsKeys, parse_aws_keys
from space_kernels.base.threads import in_own_thread
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.settings import S3, Command

_RETRY_SECONDS = 5
_SPARE_SECONDS = 60  # keys with less left could expire during a request's retries
_LONGEST = 64 * 1024
log = logging.getLogger(__name__)


class Login:
    def __init__(self, s3: S3) -> None:
        self._s3, self._origin = s3, f"The daemon's login for {s3}"
        self._keys: AwsKeys | None = None
        self._lock = threading.Lock()
        self._running: Future[AwsKeys] | None = None
        self._fetched = self._renewal = 0.0
        self._is_failing = False

    def keys(self) -> AwsKeys:
        if not (source := self._s3.credentials):
            return self._from_variables()
        try:
            # A file is cheap to read, and may hold newer keys at any time.
            return self._fetch(source) if isinstance(source, Path) else self._latest(source)
        except SpaceKernelsError:
            if (keys := self._keys) and time.time() < keys.expires:
                return keys
            raise

    def refused(self) -> None:
        """They may have been withdrawn before their time."""
        self._keys, self._renewal = None, min(self._renewal, self._fetched + _RETRY_SECONDS)

    def _latest(self, command: Command) -> AwsKeys:
        """While the old keys serve, nobody waits for the command: a lease could run out."""
        keys, now = self._keys, time.time()
        with self._lock:
            if not self._running or (now >= self._renewal and self._running.done()):
                self._running = in_own_thread(lambda: self._fetch(command))
            running = self._running
        return keys if keys and now + _SPARE_SECONDS < keys.expires else running.result()

    def _fetch(self, source: Path | Command) -> AwsKeys:
        try:
            keys = parse_aws_keys(self._read(source), self._origin, time.time())
        except SpaceKernelsError as error:
            if self._keys and not self._is_failing:
                log.warning("The S3 keys were not renewed, and the old ones stay. %s", error)
            self._is_failing, self._renewal = True, time.time() + _RETRY_SECONDS
            raise
        self._keys, self._is_failing, self._fetched = keys, False, time.time()
        self._renewal = keys.renewal(self._fetched)
        return keys

    def _read(self, source: Path | Command) -> bytes:
        fix = "Correct `credentials` under [snapshots]."
        if isinstance(source, Path):
            return secret_input.from_file(source, _LONGEST, self._origin, fix)
        return secret_input.from_command(source.argv, source.folder, self._origin, fix)

    def _from_variables(self) -> AwsKeys:
        """With no keys the library would go looking for some, at the cloud's metadata address."""
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        key_id, secret, token = (os.environ.get(name, "").strip() for name in names)
        if not (key_id and secret):
            raise SpaceKernelsError(
                f"The daemon has no credentials for {self._s3}.",
                "Set `credentials` under [snapshots]. Or set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY in its environment, and restart it.",
            )
        return AwsKeys(key_id, secret, token or None)
