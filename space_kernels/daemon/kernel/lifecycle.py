"""Every way a kernel's state can change, as one table."""

import enum


class State(enum.StrEnum):
    RUNNING = "running"
    PAUSED = "paused"  # frozen, in RAM
    SUSPENDED = "suspended"  # in the store, with no process


Event = enum.Enum("Event", "PAUSE SUSPEND IDLE LEFT RESUME CHECKPOINT SET_ASIDE")
Step = enum.Enum("Step", "HOLD_CLIENTS FREEZE CAPTURE THAW STORE DISCARD RESTORE SERVE_CLIENTS")

_SAVE = (Step.CAPTURE, Step.STORE)
_SUSPEND = (*_SAVE, Step.DISCARD)
_WAKE = (Step.THAW, Step.SERVE_CLIENTS)

# The state changes only once every step has worked. After a failure the kernel is put back as it
# was: its memory may be the only copy of the user's work. A pair that is not here changes nothing.
TRANSITIONS: dict[tuple[State, Event], tuple[tuple[Step, ...], State]] = {
    (State.RUNNING, Event.PAUSE): ((Step.HOLD_CLIENTS, Step.FREEZE), State.PAUSED),
    (State.RUNNING, Event.SUSPEND): ((Step.HOLD_CLIENTS, Step.FREEZE, *_SUSPEND), State.SUSPENDED),
    (State.RUNNING, Event.CHECKPOINT): (
        (Step.FREEZE, Step.CAPTURE, Step.THAW, Step.STORE),
        State.RUNNING,
    ),
    (State.PAUSED, Event.RESUME): (_WAKE, State.RUNNING),
    (State.PAUSED, Event.SUSPEND): (_SUSPEND, State.SUSPENDED),
    (State.PAUSED, Event.CHECKPOINT): (_SAVE, State.PAUSED),
    (State.SUSPENDED, Event.RESUME): ((Step.RESTORE, Step.SERVE_CLIENTS), State.RUNNING),
    (State.SUSPENDED, Event.CHECKPOINT): ((Step.STORE,), State.SUSPENDED),
    # Before a rollback. Nothing may run after this snapshot, or it could not be undone.
    (State.RUNNING, Event.SET_ASIDE): ((Step.HOLD_CLIENTS, Step.FREEZE, *_SAVE), State.PAUSED),
    (State.PAUSED, Event.SET_ASIDE): (_SAVE, State.PAUSED),
    (State.SUSPENDED, Event.SET_ASIDE): ((Step.STORE,), State.SUSPENDED),
}


def plan(
    state: State, event: Event, *, busy: bool, needs_its_client: bool = False
) -> tuple[tuple[Step, ...], State]:
    """IDLE and LEFT are suspends that give way to a cell: LEFT only to one that can go on alone."""
    goes_on = busy and state is State.RUNNING and not needs_its_client
    if (event is Event.IDLE and busy) or (event is Event.LEFT and goes_on):
        return (), state
    if event in (Event.IDLE, Event.LEFT):
        event = Event.SUSPEND
    return TRANSITIONS.get((state, event), ((), state))
