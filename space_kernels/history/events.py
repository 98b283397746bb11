"""The records of a segment, which is all that happened between two snapshots.

Later releases must read them. A field may be added at the end, with a default.
"""

import enum

import msgspec

from space_kernels.workspace.stamps import Stamp

FORMAT = 1
BLOCK = 2**16


class Cause(enum.IntEnum):
    """Why the kernel is where it is at the start of a segment."""

    SNAPSHOT = 0  # it just carries on
    RECOVERY = 1  # it was started from a snapshot, or fell back to one
    ROLLBACK = 2
    ROLLBACK_WITH_FILES = 3
    UNDO = 4
    REDO = 5

    @property
    def rewinds_files(self) -> bool:
        return self >= Cause.ROLLBACK_WITH_FILES


class Kind(enum.IntEnum):
    MADE = 0
    LINKED = 1
    EDITED = 2
    REMOVED = 3
    RENAMED = 4


class Change(msgspec.Struct, array_like=True):
    kind: Kind
    path: bytes  # as the guest knows it
    before: Stamp | None
    after: Stamp | None = None  # None too if the daemon died before it knew
    other: bytes = b""  # the new path, a symlink's target, or another name of a removed file
    blocks: dict[int, int] = {}  # where in the log each old block is, by its number
    is_lost: bool = False  # some old blocks were not kept
    is_linked: bool = False  # the file has other names
    was_hosts_link: bool = False


class Event(msgspec.Struct, array_like=True, tag=True):
    pass


class Start(Event):
    format: int
    taken: float  # the `created` of the snapshot that holds the kernel as it is here
    is_quiet: bool  # its process lives, and runs no cell
    cause: Cause
    origin: int | None  # the segment to whose start it has gone back
    last: int  # the number of the last segment that was merged into this one, or its own


class Intent(Event):
    """Written before a call that changes files."""

    changes: list[Change]


class Outcome(Event):
    has_worked: bool
    after: Stamp | None
    was_hosts_link: bool = False


class Ran(Event):
    cell: str  # its id in the notebook, if the client has said
    line: str
    time: float
    count: int | None


class Reached(Event):
    """The kernel used the network."""

    hosts: list[str]


class Gap(Event):
    """Some changes are missing."""


AnyEvent = Start | Intent | Outcome | Ran | Reached | Gap
encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(AnyEvent).decode
