"""Every way a kernel's state can change, as one table. No I/O."""

import enum
from typing import NamedTuple


class State(enum.StrEnum):
    STARTING = "starting"  # its process is being made, for the first time or again
    ADOPTING = "adopting"  # its VM is an earlier daemon's, and is still to be taken over
    RUNNING = "running"
    PAUSED = "paused"  # frozen, in RAM
    SUSPENDED = "suspended"  # in the store, with no VM
    EXITED = "exited"  # its process is dead. Its disk and its snapshots are kept.
    STOPPED = "stopped"  # this daemon has done with it

    @property
    def public(self) -> str:
        return _PUBLIC.get(self, self).value


Event = enum.Enum(
    "Event",
    "START RESTART ADOPT PAUSE RESUME CHECKPOINT SUSPEND SET_ASIDE ROLL_BACK "
    "STALL EXIT LOSE_VM REVIVE HAND_OVER STOP "
    "ROLLING POINT IDLE LEFT DRAIN",  # the daemon's own ideas: see `plan`
)
# A step that has nothing to act on does nothing: an exited kernel may or may not have a VM.
Step = enum.Enum(
    "Step", "HOLD_CLIENTS DELAY_CLIENTS FREEZE CAPTURE THAW SERVE_CLIENTS STORE DISCARD RESTORE"
)


class Transition(NamedTuple):
    state: State
    steps: tuple[Step, ...] = ()


S, E = State, Event
_PUBLIC = {S.STARTING: S.RUNNING, S.ADOPTING: S.RUNNING, S.STOPPED: S.EXITED}
_HALT = (Step.HOLD_CLIENTS, Step.FREEZE)
_SAVE = (Step.CAPTURE, Step.STORE)
_SUSPEND = (*_HALT, *_SAVE, Step.DISCARD)
_WAKE = (Step.THAW, Step.RESTORE)
_LIVING = (S.STARTING, S.ADOPTING, S.RUNNING, S.PAUSED, S.SUSPENDED)

# The state changes only once every step has worked. After a failure the kernel is put back as it
# was: its memory may be the only copy of the user's work. A pair that is not here changes nothing.
TRANSITIONS: dict[tuple[State, Event], Transition] = {
    (S.STARTING, E.START): Transition(S.RUNNING),
    (S.ADOPTING, E.ADOPT): Transition(S.RUNNING),
    (S.ADOPTING, E.PAUSE): Transition(S.PAUSED, _HALT),
    (S.ADOPTING, E.SUSPEND): Transition(S.SUSPENDED, _SUSPEND),
    (S.RUNNING, E.PAUSE): Transition(S.PAUSED, _HALT),
    (S.RUNNING, E.STALL): Transition(S.PAUSED),  # its VM was frozen, and would not run again
    (S.RUNNING, E.SUSPEND): Transition(S.SUSPENDED, _SUSPEND),
    (S.RUNNING, E.CHECKPOINT): Transition(
        S.RUNNING, (Step.FREEZE, Step.CAPTURE, Step.THAW, Step.STORE)
    ),
    (S.PAUSED, E.RESUME): Transition(S.RUNNING, _WAKE),
    (S.PAUSED, E.SUSPEND): Transition(S.SUSPENDED, _SUSPEND),
    (S.PAUSED, E.CHECKPOINT): Transition(S.PAUSED, _SAVE),
    (S.SUSPENDED, E.RESUME): Transition(S.RUNNING, _WAKE),
    (S.SUSPENDED, E.CHECKPOINT): Transition(S.SUSPENDED, _SAVE),
    (S.EXITED, E.SUSPEND): Transition(S.EXITED, _SUSPEND),
    (S.EXITED, E.REVIVE): Transition(S.SUSPENDED),  # back to its snapshot, as no client restarts it
    # Before a rollback or a hand-over. Nothing may run after this snapshot, or that would be lost.
    (S.RUNNING, E.SET_ASIDE): Transition(S.PAUSED, (*_HALT, *_SAVE)),
    **{
        (state, E.SET_ASIDE): Transition(state, (*_HALT, *_SAVE))
        for state in (S.PAUSED, S.SUSPENDED, S.EXITED)
    },
    **{(state, E.ROLL_BACK): Transition(S.RUNNING) for state in (S.PAUSED, S.SUSPENDED, S.EXITED)},
    **{
        (state, E.RESTART): Transition(S.STARTING, _WAKE)  # woken, since its disk is kept
        for state in (S.RUNNING, S.PAUSED, S.SUSPENDED, S.EXITED)
    },
    **{(state, E.EXIT): Transition(S.EXITED) for state in _LIVING},
    **{(state, E.LOSE_VM): Transition(S.SUSPENDED) for state in _LIVING},
    **{(state, E.HAND_OVER): Transition(S.SUSPENDED) for state in _LIVING},
    **{(state, E.STOP): Transition(S.STOPPED) for state in (*_LIVING, S.EXITED)},
}
# What the daemon's own ideas come to, unless `plan` finds a reason to wait.
AUTOMATIC = {
    **dict.fromkeys((E.ROLLING, E.POINT), E.CHECKPOINT),
    **dict.fromkeys((E.IDLE, E.LEFT, E.DRAIN), E.SUSPEND),
}
# A cell that arrives meanwhile must not begin before the capture.
_POINT = Transition(
    S.RUNNING,
    (Step.DELAY_CLIENTS, Step.FREEZE, Step.CAPTURE, Step.THAW, Step.SERVE_CLIENTS, Step.STORE),
)
# What watchers and the audit log are told of a change of state, and of a checkpoint.
ACTIONS = {
    **dict.fromkeys((E.SUSPEND, E.LOSE_VM, E.REVIVE, E.HAND_OVER), "suspended"),
    **dict.fromkeys((E.PAUSE, E.STALL), "paused"),
    E.START: "started",
    E.RESUME: "resumed",
    E.CHECKPOINT: "checkpointed",
    E.ROLL_BACK: "rolled_back",
    E.EXIT: "exited",
}


def first_state(snapshot: str | None, exit_code: int | None, has_vm: bool) -> State:
    if has_vm or not snapshot:
        return S.ADOPTING if has_vm else S.STARTING
    return S.SUSPENDED if exit_code is None else S.EXITED


class Facts(NamedTuple):
    has_vm: bool = True
    busy: bool = False
    attached: bool = False
    needs_its_client: bool = False  # its cell waits for input, or for files


def plan(state: State, event: Event, facts: Facts) -> Transition | None:
    """IDLE and POINT give way to any cell, and LEFT to a client or a cell that can go on alone."""
    goes_on = facts.busy and state is S.RUNNING and not facts.needs_its_client
    if (
        (event in AUTOMATIC and not facts.has_vm)
        or (event is E.IDLE and facts.busy and state is not S.EXITED)
        or (event is E.LEFT and (goes_on or facts.attached))
    ):
        return None
    if event is E.POINT:
        return _POINT if state is S.RUNNING and not facts.busy else None
    return TRANSITIONS.get((state, AUTOMATIC.get(event, event)))
