"""What the daemon writes down about kernels. Later releases must read all of it.

A field may be added with a default. Any other change needs a new FORMAT, and a reader for this one.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec

from space_kernels.config.settings import Profile
from space_kernels.errors import SpaceKernelsError
from space_kernels.images.library import GuestKernel
from space_kernels.protocol.calls import Limits
from space_kernels.vmm.base import Shape
from space_kernels.workspace.host.shares import Share

FORMAT = 1
# Counts the releases of the guest's agent. A VM keeps the one that it was made with.
AGENT = 2
T = TypeVar("T")
_STORED_NAMES = {"spec": "blueprint"}
_NOT_UTF8 = 1  # the msgpack extension for a str with surrogates, as a path can have
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_Plain = str | bool | Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)] | None
_KERNEL_INFO: dict[str, Any] = {
    **dict.fromkeys(("status", "protocol_version", "implementation"), str),
    **dict.fromkeys(("implementation_version", "banner"), str),
    "language_info": dict[str, _Plain | dict[str, _Plain]],
    "help_links": list[dict[str, str]],
    "supported_features": list[str],
    "debugger": bool,
}
_LARGEST_INFO = 2**16


class VmSpec(msgspec.Struct, frozen=True):
    """What a kernel's VM was made from. The config may since have changed."""

    profile: Profile
    kernel: GuestKernel
    share: Share | None
    vmm: str
    fingerprint: dict[str, str]
    kernel_info: dict[str, Any]
    network: bool
    template: str  # names the folder that keeps its disks and its Firecracker
    ceiling: tuple[str, ...] | None = None  # all that it can ever be allowed, if it was narrowed
    agent: int = 1
    mounts: tuple[Share, ...] = ()
    # So that a restart can tell what has changed. Version 1 of the agent came with none of these.
    configured: Profile | None = None  # `profile`, without the rules that were added since
    limits: Limits | None = None
    image: str = ""  # its id
    undo: bool = False
    settings: str = ""  # as JSON, if its profile was made in code

    @property
    def shares(self) -> tuple[Share, ...]:
        return (self.share, *self.mounts) if self.share else self.mounts

    @property
    def has_draft(self) -> bool:
        return bool(self.share and self.share.is_draft)

    def with_shares(self, change: Callable[[Share], Share]) -> "VmSpec":
        share, mounts = self.share and change(self.share), tuple(map(change, self.mounts))
        return msgspec.structs.replace(self, share=share, mounts=mounts)

    @property
    def shape(self) -> Shape:
        return Shape(self.profile.vcpus, self.profile.memory, self.network, self.agent >= 2)


class StreamState(msgspec.Struct, frozen=True, array_like=True):
    acknowledged: int
    backlog: bytes
    granted: int
    received: int
    inbox: bytes


class SnapshotMeta(msgspec.Struct, frozen=True, rename=_STORED_NAMES):
    """Goes into the store with each snapshot."""

    spec: VmSpec
    busy: bool
    names: bytes  # the addresses that the guest was given for the names it looked up
    # The host's end of the link, for a snapshot after which the guest did not run on.
    epoch: bytes = b""
    streams: list[StreamState] = []


class Rewinding(msgspec.Struct, frozen=True):
    """Files that are still to follow the kernel back, by the segments of its history."""

    segment: int
    present: int
    cause: int


class Record(msgspec.Struct, rename=_STORED_NAMES):
    """A kernel, for the next daemon."""

    id: str
    key: str
    folder: str  # of its sockets
    created: float
    spec: VmSpec
    session: str = ""
    snapshot: str | None = None  # where it comes back from
    saved: float = 0.0  # when that was taken
    exact: bool = False  # nothing has happened since
    lasting: bool = False  # it needs no client
    ended: bool = False  # only its named snapshots remain
    labels: dict[str, str] = {}  # its client's own notes, such as which notebook it is for
    owner: int | None = None  # the uid that may connect, on a system daemon
    client: str = ""  # the identity of the process that it ends with, unless it is lasting
    exit_code: int | None = None  # set if the process in its snapshot is dead
    notices: dict[str, str] = {}  # for its next cell, by kind
    rewinding: Rewinding | None = None
    last_note: str = ""  # of a Jupyter server, which withdraws its label as the kernel ends
    # What a page that opens is told, so that a kernel need not wake for it.
    may_have_comms: bool = True
    debug_info: str = ""  # JSON, and empty while a debugger runs


class RunningVm(msgspec.Struct, frozen=True):
    """A kernel that has a VM."""

    record: Record
    user: str | None
    vm: str  # the name of its folder
    program: str  # of its VMM
    paused: bool
    client: int | None  # the pid that is attached, or 0 if that is out of sight
    names: bytes
    loading: str | None = None  # the snapshot that a page server may still be reading for it


def checked_info(content: dict[str, Any]) -> dict[str, Any]:
    """The part of a guest's `kernel_info_reply` that is fit to be stored."""
    checked = {}
    for name, kind in _KERNEL_INFO.items():
        with contextlib.suppress(KeyError, ValueError, msgspec.ValidationError):
            if len(json.dumps(value := msgspec.convert(content[name], kind))) <= _LARGEST_INFO:
                checked[name] = value
    return checked


def _packable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_packable(key): _packable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_packable(item) for item in value]
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        return msgspec.msgpack.Ext(_NOT_UTF8, value.encode(errors="surrogatepass"))
    return value


def _unpacked(code: int, data: memoryview) -> str:
    return str(data, errors="surrogatepass")


def encode(value: SnapshotMeta | Record | RunningVm) -> bytes:
    plain = FORMAT, msgspec.to_builtins(value, builtin_types=[bytes])
    try:
        return msgspec.msgpack.encode(plain)
    except UnicodeEncodeError:  # the search for these is too slow for every start
        return msgspec.msgpack.encode(_packable(plain))


def decode(data: bytes, kind: type[T]) -> T:
    try:
        version, body = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if version == FORMAT:
            return msgspec.convert(msgspec.msgpack.decode(body, ext_hook=_unpacked), kind)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise SpaceKernelsError(
            f"The record of a kernel is damaged ({error}).", "Restore it from a backup."
        ) from error
    raise SpaceKernelsError(
        f"A kernel was stored in format {version}, and this release reads format {FORMAT}.",
        "Upgrade space-kernels.",
    )
