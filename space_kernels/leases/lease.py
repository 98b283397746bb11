"""One host's side of one kernel's claim. Calls block, and only one may run at a time."""

import enum
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.leases.claim import Claim, Move, next_move
from space_kernels.leases.registry import Registry
from space_kernels.snapshots.bucket import Outage
from space_kernels.snapshots.objects import Folder, explained

_FORMAT = 1
_KIND = "standings"
_TRIES = 8


def now() -> float:
    """A clock that runs on while the host sleeps, as those of other hosts do."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Phase(enum.StrEnum):
    NEW = "new"  # no other host can know of the kernel, so it needs no lease
    CLAIMING = "claiming"  # its first claim may or may not have been written
    HELD = "held"
    LOST = "lost"  # another host took it, and what is here has yet to be put away
    AWAY = "away"  # given up, or never held
    ENDING = "ending"  # stopped here, and its claim has yet to be removed


class Standing(msgspec.Struct, frozen=True):
    """What the next daemon on this host must know."""

    format: Annotated[int, msgspec.Meta(le=_FORMAT)]
    kernel: str
    life: float
    phase: Phase
    term: int
    published: str | None = None  # the snapshot that the claim names


@dataclass(frozen=True)
class Holder:
    token: str
    name: str
    seconds: float
    registry: Registry
    folder: Folder

    def standings(self) -> list[Standing]:
        with explained("read this host's leases"):
            stored = [self.folder.get(f"{_KIND}/{id}") for id in self.folder.list(_KIND)]
        return [_decoded(each, self.folder) for each in stored if each is not None]


def _decoded(data: bytes, folder: Folder) -> Standing:
    try:
        return msgspec.json.decode(data, type=Standing)
    except msgspec.DecodeError:
        raise SpaceKernelsError(
            f"A file in {folder.path / _KIND} is damaged, or is from a later release.",
            "Upgrade space-kernels, or restore that folder.",
        ) from None


class Lease:
    def __init__(self, holder: Holder, kernel: str, life: float) -> None:
        self._holder, self._registry = holder, holder.registry
        self.kernel, self.life, self.seconds = kernel, life, holder.seconds
        self._file = f"{_KIND}/{hashlib.sha256(f'{life!r} {kernel}'.encode()).hexdigest()[:32]}"
        with explained("read a lease"):
            stored = holder.folder.get(self._file)
        new = Standing(_FORMAT, kernel, life, Phase.NEW, 0)
        standing = new if stored is None else _decoded(stored, holder.folder)
        self.phase, self.term, self.published = standing.phase, standing.term, standing.published
        self.claim: Claim | None = None  # as last seen
        self._version: str | None = None
        self.renewed = float("-inf")  # when the last write that is known to have worked was sent

    @property
    def is_ours(self) -> bool:
        return self.phase in (Phase.CLAIMING, Phase.HELD)

    def _become(self, phase: Phase, term: int) -> None:
        standing = Standing(_FORMAT, self.kernel, self.life, phase, term, self.published)
        with explained("record a lease"):
            self._holder.folder.put(self._file, msgspec.json.encode(standing))
        self.phase, self.term = phase, term

    def note_published(self, snapshot: str) -> None:
        if self.is_ours and snapshot != self.published:
            self.published = snapshot
            self._become(self.phase, self.term)

    def forget(self) -> None:
        with explained("remove a lease"):
            self._holder.folder.delete([self._file])

    def begin(self, record: bytes) -> None:
        """The next `renew` writes the claim. From here on the VM must be fenced."""
        holder = self._holder
        self.claim = Claim(
            self.kernel, self.life, record, 1, holder.token, holder.name, holder.seconds
        )
        self._version, self.renewed = None, now()
        self._become(Phase.CLAIMING, 1)

    def _write(self, claim: Claim) -> bool:
        sent = now()
        self._version = self._registry.swap(claim, self._version)
        if self._version:
            self.claim = claim
            self.renewed = sent if claim.holder == self._holder.token else float("-inf")
        return self._version is not None

    def _look(self) -> Claim | None:
        """The claim of this life, if it is still there."""
        claim, self._version = self._registry.read(self.kernel) or (None, None)
        return claim if claim and claim.life == self.life and not claim.ended else None

    def _reconsider(self) -> None:
        """Finds out what became of the claim, after a restart or a write that was refused."""
        claim, self._version = self._registry.read(self.kernel) or (None, None)
        me = self._holder.token
        if claim and (claim.life, claim.term, claim.ended) == (self.life, self.term, False):
            self.claim = claim
            if not claim.holder:  # a release whose answer was lost
                self._become(Phase.AWAY, self.term)
        elif self.phase is Phase.CLAIMING and (
            not claim or (claim.life != self.life and (claim.ended or claim.holder == me))
        ):
            if not self.claim:  # the last daemon never got to write it
                self.forget()
                self.phase, self.term, self._version = Phase.NEW, 0, None
        else:
            self.claim, self._version = claim, None
            self.phase, self.renewed = Phase.LOST, float("-inf")

    def renew(self, **changes: Any) -> None:
        """Afterwards `phase` tells whether it is still held."""
        for _ in range(_TRIES):
            if self.is_ours and not self._version:
                self._reconsider()
            if not (self.is_ours and self.claim):
                return
            claim = replace(self.claim, beat=self.claim.beat + 1, seconds=self.seconds, **changes)
            if self._write(claim):
                if (phase := Phase.HELD if claim.holder else Phase.AWAY) is not self.phase:
                    self._become(phase, self.term)
                return
        raise Outage(f"The lease of kernel {self.kernel} keeps changing.", "Try again.")

    def release(self, record: bytes) -> None:
        self.renewed = float("-inf")  # it may be anyone's at once, even if no answer comes
        self.renew(record=record, holder="", state="suspended", asked=False, refusal="")

    def accept_loss(self) -> None:
        self._become(Phase.AWAY, 0)

    def try_to_take(self, adopt: Callable[[Claim], None], *, has_asked: bool) -> Move:
        """One step. `adopt` makes the claim's record this host's, durably, if it is not already."""
        if not (claim := self._look()):
            raise NotFound(f"Kernel {self.kernel!r} was stopped on another host.", "Start another.")
        self.claim, holder = claim, self._holder
        silence = self._registry.silent_for(claim)
        move = next_move(claim, holder.token, silence, has_asked=has_asked)
        if move is Move.ASK and not self._write(replace(claim, asked=True, refusal="")):
            return Move.WAIT
        if move is Move.TAKE:
            self._become(Phase.AWAY, self.term)  # with no file, a restart would take it for new
            taken = replace(
                claim,
                term=claim.term + 1,
                holder=holder.token,
                host=holder.name,
                seconds=holder.seconds,
                state="suspended",
                asked=False,
                refusal="",
            )
            if not self._write(taken):
                return Move.WAIT
            if claim.term != self.term:
                adopt(claim)
            self._become(Phase.HELD, taken.term)
        return move

    def is_gone(self) -> bool:
        return self._look() is None

    def mark_ending(self) -> None:
        self._become(Phase.ENDING, self.term)

    def end(self) -> bool:
        """Removes the claim. False if another host has taken the kernel, which then lives on."""
        for _ in range(_TRIES):
            claim, self._version = self._registry.read(self.kernel) or (None, None)
            if not claim:
                return True
            if (claim.life, claim.term) != (self.life, self.term):
                return False
            # A delete cannot be conditional, so this comes first.
            if claim.ended or self._write(replace(claim, ended=True, holder="")):
                self._registry.delete(self.kernel)
                return True
        raise Outage(f"The lease of kernel {self.kernel} keeps changing.", "Try again.")
