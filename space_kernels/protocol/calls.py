"""The daemon's calls, each with the type of its result.

A call's name on the wire is its class's, in snake case. Clients and daemons of different releases
meet, so a name never changes, and a new field has a default.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar, get_args

from msgspec import UNSET, Meta, Struct, UnsetType

from space_kernels.base.time_zone import Zone
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.manifest import Summary

R = TypeVar("R")
State = Literal["running", "paused", "suspended", "exited"]
RunState = Literal["queued", "running", "input", "ended"]
Line = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f\ud800-\udfff]{1,256}\Z")]
Label = Annotated[str, Meta(pattern=r"\A[^\ud800-\udfff]{0,4096}\Z")]
Labels = Annotated[dict[Line, Label], Meta(max_length=32)]
Variables = dict[str, str]
Port = Annotated[int, Meta(ge=0, le=65535)]
Rules = Annotated[list[str], Meta(max_length=1000)]
# The relay's own messages carry this in their metadata, with the kind of notice that they are.
NOTICE, ROLLBACK = "space_kernels_notice", "rollback"
SERVER = "jupyter-server"  # the label in which a Jupyter server notes a kernel's sessions
NAME = "name"  # the label by which a kernel can be called, as by its id
BRIDGED = "bridged"  # labels a kernel whose client restarts it by starting another


class Launch(Struct, frozen=True):
    """What a client supplies with each start and restart."""

    cwd: str
    env: dict[str, str]
    private: list[str]
    environments: list[str]
    porter: str = ""  # the name of its file server
    zone: Zone | None = None


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """How a caller narrows a profile for one kernel."""

    allow: Rules | None = None  # in place of all that the profile allows
    deny: Rules = []
    package_index: bool | None = None  # by default, kept unless `allow` is given
    workspace: Literal["rw", "draft", "ro", "none"] | None = None


class Pool(Struct):
    size: int
    pids: list[int]
    vmm: str = ""  # its name and release


class DaemonStatus(Struct):
    pid: int
    revision: str
    kernels: int
    pools: dict[str, Pool]
    groups: list[int] | None = None  # those of the login that it was started from


class Launched(Struct):
    connection: dict[str, Any]  # as in Jupyter's connection file
    run: int  # counts the kernel's processes
    warning: str | None
    undo: bool = False


class Description(Struct):
    id: str
    profile: str
    state: str
    vmm: str
    emulated: bool
    pid: int | None
    created: float
    busy: bool
    lasting: bool
    attached: bool
    exited: bool
    labels: dict[str, str]
    drained: bool | UnsetType = UNSET  # a daemon suspended it mid-cell, to be drained or to stop
    host: str | UnsetType = UNSET  # the other host that holds it
    user: str | UnsetType | None = UNSET  # on a system daemon
    undo: bool | UnsetType = UNSET
    draft: bool | UnsetType = UNSET
    rewound_cell: bool | UnsetType = UNSET  # it runs a cell that was running in its snapshot
    notebook: str | UnsetType = UNSET
    memory: int | UnsetType = UNSET  # that its VM holds on the host


@dataclass(frozen=True)
class Checkpointed(Summary):
    frozen_seconds: float


class EgressDecision(Struct):
    time: float
    outcome: str
    what: str
    reason: str
    rule: str | None  # one that would lift a refusal
    allowable: bool
    allowed_now: bool

    @property
    def is_refusal(self) -> bool:
        """One that still holds."""
        return bool(self.outcome == "blocked" or self.rule) and not self.allowed_now


class Folder(Struct):
    path: str
    write: bool
    shared: bool  # or else a notice has named it
    refusal: str | None = None  # why it cannot be shared


class SecretUse(Struct):
    name: str
    profile: str
    hosts: list[str]


class Cell(Struct):
    """One run of a cell."""

    id: str  # in its notebook, or empty
    line: str  # its first
    time: float
    count: int | None


class Step(Struct):
    """Cells that go back together."""

    snapshot: str | None  # from before them
    cells: list[Cell]
    files: list[str]  # the first few that they changed
    file_count: int
    hosts: list[str]


class Past(Struct):
    steps: list[Step]  # newest first
    forgotten: list[Cell]  # whose latest run the kernel does not remember
    can_redo: bool


class Rewound(Struct):
    before: str  # the snapshot that holds what was the present
    cells: list[Cell]
    files: list[str]
    left: dict[str, str]  # the files that were not put back, and why
    warnings: list[str]  # about those, the network, and whatever else is not as it was


class Ended(Struct):
    """A snapshot that has outlived its kernel."""

    snapshot: Summary
    note: str  # the last that a Jupyter server put on it, if any


class DraftChange(Struct):
    path: str  # within the workspace
    kind: str  # added, modified or deleted
    diff: str | None
    conflict: bool  # the host has changed it since


class Applied(Struct):
    paths: list[str]
    refused: dict[str, str]  # and why
    kept: list[str]  # those of `paths` that the host's own programs do not see

    def warning(self) -> str | None:
        shown = ", ".join(map(repr, self.kept[:20]))
        fix = "`space-kernels kept` lists, exports and deletes such entries."
        return (
            f"Hidden names and links are kept for kernels only: {shown}. {fix}" if shown else None
        )

    def refusal(self) -> SpaceKernelsError | None:
        shown = ", ".join(f"{path!r} ({why})" for path, why in [*self.refused.items()][:20])
        cause = (
            f"{len(self.refused)} change(s) were not applied, and {len(self.paths)} were: {shown}."
        )
        fix = (
            "They stay in the draft. Compare them with `changes`, and make those edits on the host."
        )
        return SpaceKernelsError(cause, fix) if self.refused else None


class Run(Struct):
    """A cell whose output is kept."""

    id: str  # of its request
    cell: str
    code: str  # its start
    count: int | None
    state: RunState
    end: int  # the `first` of the output that is yet to come


class OutputPage(Struct):
    messages: list[dict[str, Any]]  # each has a type and a content, as on iopub
    next: int


class Worked(Struct):
    answer: dict[str, Any]  # the guest's, unchecked
    size: int  # of the plain bytes that follow this line
    notices: list[str]


class Exit(Struct):
    """A line of an attachment."""

    run: int
    exit: int | None  # None once a rollback has revived that run


class Change(Struct):
    """A line of a watch."""

    kernel: str
    action: str
    state: str


class Call(Struct, Generic[R], forbid_unknown_fields=True, omit_defaults=True):
    pass


class KernelCall(Call[R]):
    kernel: str  # an id or the start of one, a name, or a notebook's path


def name_of(call: type[Call[Any]]) -> str:
    return re.sub(r"\B[A-Z]", r"_\g<0>", call.__name__).lower()


def result_of(call: type[Call[Any]]) -> Any:
    return get_args(vars(call)["__orig_bases__"][0])[0]


class Status(Call[DaemonStatus]): ...


class Drain(Call[None]): ...


class Shutdown(Call[None]): ...


class Prepare(Call[None]):
    """Build the profile's template if need be, and fill its pool."""

    profile: str
    recheck_host: bool = False


class Kernelspecs(Call[dict[str, dict[str, Any]]]): ...


class Watch(Call[None]):
    """The response stays open, with a line for each thing that happens to a kernel."""


class Porter(Call[None]):
    """The connection then leaves HTTP, and belongs to the caller's file server."""

    name: Label
    version: int


class List(Call[list[Description]]): ...


class Describe(KernelCall[Description]): ...


class Start(Call[Launched]):
    """The response stays open as the client's attachment, with a line for each exit."""

    kernel: Line
    key: Line
    profile: str
    launch: Launch
    lasting: bool = False
    labels: Labels | None = None
    limits: Limits | None = None
    undo: bool | None = None
    name: str | None = None
    variables: Variables = {}
    settings: dict[str, Any] | None = None  # of a profile made in code, in place of `profile`


class Attach(KernelCall[Launched]):
    """Like `Start`, for a kernel that has outlived its daemon or its client."""


class Mark(KernelCall[None]):
    lasting: bool | None = None
    labels: Labels | None = None


class Restart(KernelCall[Launched]):
    launch: Launch
    as_before: bool = False  # the caller is not its client, and it keeps its folder and variables
    variables: Variables = {}


class Work(KernelCall[Worked]):
    """A request for the guest's worker. Its data follows it in the body, after a newline."""

    request: dict[str, Any]
    step: str = ""  # its line in the timeline, if it can be undone
    watching: bool = False  # it wakes nothing, and is no work


class Signal(KernelCall[None]):
    number: Annotated[int, Meta(ge=0, le=64)]
    leaving: bool  # it is the interrupt with which Jupyter begins each shutdown


class Release(KernelCall[None]):
    """Like `Stop`, but only for a kernel that is here. One that is gone is no error."""


class Stop(KernelCall[None]): ...


class Connection(KernelCall[dict[str, Any]]): ...


class Connect(KernelCall[str]):
    """Gives the path of a connection file."""


class Moved(Call[None]):
    old: str
    new: str
    porter: str = ""  # another of the user's servers can have other files at the same path


class Share(KernelCall[str]):
    """Gives the folder's path in the kernel."""

    folder: Annotated[str, Meta(pattern=r"\A[^\x00]{1,4096}\Z")]
    launch: Launch  # says where the caller is, and what it keeps private
    write: bool = False


class Folders(KernelCall[list[Folder]]): ...


class Pause(KernelCall[None]): ...


class Suspend(KernelCall[None]):
    spare_jobs: bool = False  # refuse if it has a background job


class Resume(KernelCall[None]): ...


class Checkpoint(KernelCall[Checkpointed]):
    name: str | None = None


class Snapshots(Call[list[Summary]]):
    kernel: str | None = None


class Rollback(KernelCall[str]):
    """Gives the snapshot that undoes it."""

    snapshot: str
    interrupt: bool = False  # a cell that was running in the snapshot


class Rewind(KernelCall[Rewound]):
    """A rollback with files."""

    snapshot: str
    interrupt: bool = False


class Undo(KernelCall[Rewound]): ...


class Redo(KernelCall[Rewound]): ...


class Point(KernelCall[None]):
    """Returns once the next cell can be undone on its own."""


class Timeline(KernelCall[Past]): ...


class WasBusy(Call[bool]):
    """Whether a cell was running in the snapshot."""

    snapshot: str


class Forget(Call[None]):
    snapshot: str


class Rename(Call[Summary]):
    """The snapshot gets a new id too."""

    snapshot: str
    name: str


class EndedSnapshots(Call[list[Ended]]): ...


class Changes(KernelCall[list[DraftChange]]):
    """Like `Apply`, it also serves a kernel that has ended with changes in its draft."""


class Apply(KernelCall[Applied]):
    paths: Annotated[list[Label], Meta(max_length=1000)] = []  # all, if there are none


class Runs(KernelCall[list[Run]]): ...


class Output(KernelCall[OutputPage]):
    run: str
    first: Annotated[int, Meta(ge=0)] = 0


class OutputSaved(KernelCall[None]):
    runs: list[str]


class Fork(KernelCall[list[str]]):
    snapshot: str | None = None
    count: Annotated[int, Meta(ge=1, le=64)] = 1
    interrupt: bool = False
    draft: bool = False  # the forks write to none of the host's folders


class ExportDisk(Call[int]):
    """Gives the disk's size. Its data comes first, for the caller to write with its rights."""

    snapshot: str


class RotateKey(Call[None]):
    to: str | None = None


class EgressLog(KernelCall[list[str]]): ...


class EgressDecisions(KernelCall[list[EgressDecision]]): ...


class EgressRule(KernelCall[None]):
    rule: str
    allow: bool


class Forward(KernelCall[int]):
    port: Port
    host_port: Port = 0


class Dial(KernelCall[None]):
    """After the result, the connection is joined to this port of the guest. It wakes nothing."""

    port: Annotated[int, Meta(ge=1, le=65535)]


class SecretSet(Call[None]):
    name: str
    value: Annotated[str, Meta(pattern=r"\A([0-9a-f]{2})*\Z")]


class SecretList(Call[list[str]]): ...


class SecretUses(Call[list[SecretUse]]):
    """What the caller's profiles read from the store, whether or not it is set."""


class SecretRemove(Call[None]):
    name: str
