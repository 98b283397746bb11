"""A kernel's record and its lease as one object, and how another host gets it. No I/O."""

import enum

import msgspec


class Claim(msgspec.Struct, frozen=True):
    kernel: str
    life: float  # tells kernels apart that have had this id
    record: bytes
    term: int  # counts the times that it was taken
    holder: str  # a host's token, or empty
    host: str  # that host's name, for people
    seconds: float  # after which a claim that has not changed its beat may be taken
    beat: int = 0
    state: str = "suspended"
    asked: bool = False  # another host wants it
    refusal: str = ""  # the holder's answer to that
    ended: bool = False

    @property
    def pulse(self) -> tuple[float, int, int]:
        """Only the holder changes this."""
        return self.life, self.term, self.beat


Move = enum.Enum("Move", "TAKE ASK WAIT GIVE_UP")


def next_move(claim: Claim, me: str, silent_for: float, *, has_asked: bool) -> Move:
    """`silent_for` is how long the taker has itself seen the same pulse. No clocks are compared."""
    if claim.holder in ("", me) or silent_for >= claim.seconds:
        return Move.TAKE
    if claim.asked:
        return Move.WAIT
    return Move.GIVE_UP if has_asked and claim.refusal else Move.ASK
