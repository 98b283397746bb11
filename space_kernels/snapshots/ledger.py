"""The one list of a bucket's snapshots and uploads, and the rules for changing it. No I/O.

It changes only by compare-and-swap, and three rules make clean-up safe with no lock and no clock:

1. An upload registers a new token before it writes, and writes only below that token.
2. It is listed only if its token is still registered, and every snapshot whose chunks it reuses is
   still listed. So an object that neither a token nor a listed snapshot covers stays unwanted.
3. A clean-up lists the objects first, and reads the ledger afterwards.

A change may be applied again after a lost answer, so each is harmless when repeated.
"""

from collections.abc import Collection, Iterable, Mapping

import msgspec

from space_kernels.snapshots.manifest import Summary
from space_kernels.snapshots.retention import DAY

# By then an upload is taken for abandoned. If it is not, it has to start again.
_UPLOAD_SECONDS = DAY


class Terms(msgspec.Struct, frozen=True):
    """What another host must know of a snapshot to look after it."""

    keep: float
    template: str


class Upload(msgspec.Struct, frozen=True):
    snapshot: str
    terms: Terms
    began: float


class Entry(msgspec.Struct):
    summary: Summary
    terms: Terms
    index: str  # the object that says where its chunks are
    # Who depends on it, each with a mark that is new every time they say so.
    holders: dict[str, str] = {}


class Ledger(msgspec.Struct):
    entries: dict[str, Entry] = {}
    uploads: dict[str, Upload] = {}  # by token

    def register(self, token: str, upload: Upload) -> str:
        """Gives the token to use, which is that of an earlier attempt if there was one."""
        for earlier, each in self.uploads.items():
            if each.snapshot == upload.snapshot:
                return earlier
        self.uploads[token] = upload
        return token

    def admit(self, token: str, entry: Entry, donors: Collection[str]) -> bool:
        """`donors` are the indexes that told the upload of chunks which it need not send."""
        if entry.summary.id not in self.entries:
            listed = {each.index for each in self.entries.values()}
            if token not in self.uploads or not listed.issuperset(donors):
                return False
            self.entries[entry.summary.id] = msgspec.structs.replace(entry, holders={})
        self.uploads.pop(token, None)
        self.entries[entry.summary.id].holders.update(entry.holders)
        return True

    def donors(self) -> list[str]:
        """Each kernel's newest snapshot has nearly all the chunks that the next one will want."""
        ordered = sorted(self.entries.values(), key=lambda entry: entry.summary.created)
        return [*{entry.summary.kernel: entry.index for entry in ordered}.values()]

    def holds(self, holder: str) -> dict[str, str]:
        return {id: e.holders[holder] for id, e in self.entries.items() if holder in e.holders}

    def let_go(self, holder: str, seen: Mapping[str, str]) -> None:
        """Drops the holds that were seen, except those that have been renewed since."""
        for id, mark in self.holds(holder).items():
            if seen.get(id) == mark:
                del self.entries[id].holders[holder]

    def held(self) -> set[str]:
        return {id for id, entry in self.entries.items() if entry.holders}

    def remove(self, ids: Iterable[str]) -> None:
        for id in set(ids) - self.held():
            self.entries.pop(id, None)

    def expel_abandoned_uploads(self, now: float) -> None:
        self.uploads = {t: u for t, u in self.uploads.items() if now - u.began < _UPLOAD_SECONDS}

    def templates(self) -> set[str]:
        users: list[Entry | Upload] = [*self.entries.values(), *self.uploads.values()]
        return {each.terms.template for each in users}
