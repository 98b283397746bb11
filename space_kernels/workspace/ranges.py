"""The byte ranges that one holder has locked in one file. No I/O."""

import fcntl
from typing import NamedTuple

END = 2**63 - 1


class Range(NamedTuple):
    start: int
    end: int  # its last byte
    kind: int

    @classmethod
    def sized(cls, start: int, size: int, kind: int) -> "Range":
        """As fcntl(2) gives one: a size of 0 reaches to the end."""
        return cls(start, start + size - 1 if size else END, kind)

    def excludes(self, other: "Range") -> bool:
        overlaps = self.start <= other.end and other.start <= self.end
        return overlaps and fcntl.F_WRLCK in (self.kind, other.kind)


def assigned(ranges: list[Range], new: Range) -> list[Range]:
    """What the holder has, once it has locked or unlocked `new`. Neighbours merge, as in Linux."""
    kept = []
    for each in ranges:
        if each.end + 1 < new.start or new.end + 1 < each.start:
            kept.append(each)
        elif each.kind == new.kind:
            new = Range(min(each.start, new.start), max(each.end, new.end), new.kind)
        else:
            kept += each._replace(end=new.start - 1), each._replace(start=new.end + 1)
    return [each for each in (*kept, new) if each.start <= each.end and each.kind != fcntl.F_UNLCK]
