"""One user's claims in a bucket. Every call blocks."""

import functools
import logging
import time
from collections.abc import Callable

from space_kernels.errors import SpaceKernelsError
from space_kernels.leases.claim import Claim
from space_kernels.snapshots import documents
from space_kernels.snapshots.bucket import Bucket, Outage
from space_kernels.snapshots.files import in_threads
from space_kernels.snapshots.remote import REQUESTS_AT_ONCE, Remote

_KERNELS = "kernels"
log = logging.getLogger(__name__)


class Registry:
    def __init__(self, bucket: Bucket, unlock: Callable[[], Remote]) -> None:
        self._bucket = bucket
        # The key is kept, so that no lease depends on a key server too.
        self._remote = functools.cache(unlock)
        self._listed: dict[str, tuple[Claim, str]] = {}
        self._first_seen: dict[str, tuple[object, float]] = {}

    def _name(self, kernel: str) -> str:
        return f"{_KERNELS}/{self._remote().sealer.chunk_id(f'kernel {kernel}'.encode()).hex()}"

    def _read(self, name: str) -> tuple[Claim, str] | None:
        try:
            found = documents.read(self._bucket, self._remote().sealer, name, Claim)
        except Outage:
            self._first_seen.clear()  # holders may be cut off too, and get their time afresh
            raise
        if found and self._first_seen.get(found[0].kernel, (None,))[0] != found[0].pulse:
            self._first_seen[found[0].kernel] = found[0].pulse, time.monotonic()
        return found

    def read(self, kernel: str) -> tuple[Claim, str] | None:
        """The claim and its version, or None if the kernel has ended or never had one."""
        if not (found := self._read(self._name(kernel))):
            self._remote().ledger()  # raises if it is the whole store that is gone
        return found

    def silent_for(self, claim: Claim) -> float:
        pulse, since = self._first_seen.get(claim.kernel, (None, 0.0))
        return time.monotonic() - since if pulse == claim.pulse else 0.0

    def swap(self, claim: Claim, version: str | None) -> str | None:
        name = self._name(claim.kernel)
        return self._bucket.swap(name, documents.seal(self._remote().sealer, name, claim), version)

    def delete(self, kernel: str) -> None:
        self._bucket.delete([self._name(kernel)])
        self._first_seen.pop(kernel, None)

    def all(self) -> list[Claim]:
        """Those of kernels that have not ended."""
        self._bucket.check()
        self._remote()  # fetches the keyring, so that snapshots can be saved in a later outage

        def current(item: tuple[str, str]) -> tuple[str, tuple[Claim, str] | None]:
            id, version = item
            if (known := self._listed.get(id)) and known[1] == version:
                return id, known
            try:
                return id, self._read(f"{_KERNELS}/{id}")
            except Outage:
                raise
            except SpaceKernelsError as error:  # one bad object must not hide the others
                log.warning("%s", error)
                return id, None

        versions = [(id, each.version) for id, each in self._bucket.list(_KERNELS).items()]
        found = in_threads(current, versions, REQUESTS_AT_ONCE)
        self._listed = {id: each for id, each in found if each}
        return [claim for claim, _ in self._listed.values() if not claim.ended]
