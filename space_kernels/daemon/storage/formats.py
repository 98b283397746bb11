"""What the daemon writes down about kernels. Later releases must read all of it.

A field may be added with a default. Any other change needs a new FORMAT, and a reader for this one.
"""

from typing import Any, TypeVar

import msgspec

from space_kernels.config.settings import Profile
from space_kernels.daemon.workspace.local import Share
from space_kernels.errors import SpaceKernelsError
from space_kernels.images.library import GuestKernel

FORMAT = 1
T = TypeVar("T")


class VmSpec(msgspec.Struct, frozen=True):
    """What a kernel's VM was made from. The config may since have changed."""

    profile: Profile
    kernel: GuestKernel
    share: Share | None
    vmm: str
    fingerprint: dict[str, str]
    kernel_info: dict[str, Any]
    network: bool
    template: str  # names the folder that pins its disks and its Firecracker
    ceiling: tuple[str, ...] | None = None  # all that it can ever be allowed, if it was narrowed


class StreamState(msgspec.Struct, frozen=True, array_like=True):
    acknowledged: int
    backlog: bytes
    granted: int
    received: int
    inbox: bytes


class SnapshotMeta(msgspec.Struct, frozen=True):
    """Goes into the store with each snapshot."""

    blueprint: VmSpec
    busy: bool
    names: bytes  # the addresses that the guest was given for the names it looked up
    # The host's end of the link, for a snapshot after which the guest did not run on.
    epoch: bytes = b""
    streams: list[StreamState] = []


class Record(msgspec.Struct):
    """A kernel, for the next daemon."""

    id: str
    key: str
    folder: str  # of its sockets
    created: float
    blueprint: VmSpec
    session: str = ""
    snapshot: str | None = None  # where it comes back from
    saved: float = 0.0  # when that was taken
    exact: bool = False  # nothing has happened since
    lasting: bool = False  # it needs no client
    ended: bool = False  # only its named snapshots remain
    labels: dict[str, str] = {}  # its client's own notes, such as which notebook it is for
    owner: int | None = None  # the uid that may connect, on a system daemon


class RunningVm(msgspec.Struct, frozen=True):
    """A kernel that has a VM."""

    record: Record
    user: str | None
    vm: str  # the name of its folder
    program: str  # of its VMM
    paused: bool
    client: int | None  # the pid that holds its lease, or 0 if that is out of sight
    names: bytes


def encode(value: SnapshotMeta | Record | RunningVm) -> bytes:
    return msgspec.msgpack.encode((FORMAT, value))


def decode(data: bytes, kind: type[T]) -> T:
    try:
        version, body = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if version == FORMAT:
            return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SpaceKernelsError(
            f"The record of a kernel is damaged ({error}).", "Restore it from a backup."
        ) from error
    raise SpaceKernelsError(
        f"A kernel was stored in format {version}, and this release reads format {FORMAT}.",
        "Upgrade space-kernels.",
    )
