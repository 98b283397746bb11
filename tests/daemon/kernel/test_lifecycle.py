import pytest

from space_kernels import SpaceKernelsError
from space_kernels.daemon.kernel.lifecycle import TRANSITIONS, Event, State, Step, plan
from space_kernels.daemon.storage.kept_images import check_compatible
from space_kernels.daemon.storage.user_storage import resolve_snapshot
from space_kernels.snapshots.store import Summary


@pytest.mark.parametrize("state", State)
def test_a_busy_kernel_never_suspends_on_its_own(state):
    assert plan(state, Event.IDLE, busy=True) == ((), state)
    assert plan(state, Event.IDLE, busy=False)[1] is State.SUSPENDED


@pytest.mark.parametrize("state", State)
def test_a_left_kernel_suspends_unless_its_cell_can_go_on(state):
    assert plan(state, Event.LEFT, busy=False)[1] is State.SUSPENDED
    assert plan(state, Event.LEFT, busy=True, needs_its_client=True)[1] is State.SUSPENDED
    expected = State.RUNNING if state is State.RUNNING else State.SUSPENDED
    assert plan(state, Event.LEFT, busy=True)[1] is expected


@pytest.mark.parametrize("state", State)
def test_every_state_can_be_suspended_resumed_and_checkpointed(state):
    assert plan(state, Event.SUSPEND, busy=True)[1] is State.SUSPENDED
    assert plan(state, Event.RESUME, busy=True)[1] is State.RUNNING
    steps, after = plan(state, Event.CHECKPOINT, busy=True)
    assert (Step.STORE in steps, after) == (True, state)


def test_a_vm_is_discarded_only_after_it_is_stored():
    discarding = [steps for steps, _ in TRANSITIONS.values() if Step.DISCARD in steps]

    assert {steps[-3:] for steps in discarding} == {(Step.CAPTURE, Step.STORE, Step.DISCARD)}


def test_a_snapshot_is_found_by_id_prefix_or_the_newest_of_a_name():
    old, new = Summary("aa11", "k", "good", 1, 0), Summary("aa22", "k", "good", 2, 0)

    assert [resolve_snapshot(x, [old, new]) for x in ("aa11", "aa1", "good")] == [old, old, new]
    with pytest.raises(SpaceKernelsError, match="matches several"):
        resolve_snapshot("aa", [old, new])
    with pytest.raises(SpaceKernelsError, match="names no snapshot"):
        resolve_snapshot("bad", [old, new])


def test_an_incompatible_host_is_refused_by_name():
    with pytest.raises(SpaceKernelsError, match="CPU model 'Zen', and this host has 'Xeon'"):
        check_compatible({"VMM": "x", "CPU model": "Zen"}, {"VMM": "x", "CPU model": "Xeon"})
