import ast
import re

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.daemon.kernel.lifecycle import TRANSITIONS, Event, Facts, State, Step, plan
from space_kernels.daemon.storage.kept_images import check_compatible
from space_kernels.daemon.storage.user_storage import resolve_snapshot
from space_kernels.snapshots.store import Summary
from tests.support.cache import REPOSITORY

SETTLED = [State.RUNNING, State.PAUSED, State.SUSPENDED]


def after(state, event, **facts):
    transition = plan(state, event, Facts(has_vm=state is not State.SUSPENDED, **facts))
    return transition.state if transition else state


@pytest.mark.parametrize("state", SETTLED)
def test_a_busy_kernel_never_suspends_on_its_own(state):
    assert plan(state, Event.IDLE, Facts(busy=True)) is None
    assert after(state, Event.IDLE) is State.SUSPENDED


@pytest.mark.parametrize("state", SETTLED)
def test_a_left_kernel_suspends_unless_its_cell_can_go_on_or_a_client_has_come(state):
    assert after(state, Event.LEFT) is State.SUSPENDED
    assert after(state, Event.LEFT, attached=True) is state
    assert after(state, Event.LEFT, busy=True, needs_its_client=True) is State.SUSPENDED
    expected = State.RUNNING if state is State.RUNNING else State.SUSPENDED
    assert after(state, Event.LEFT, busy=True) is expected


@pytest.mark.parametrize("state", SETTLED)
def test_every_state_can_be_suspended_resumed_and_checkpointed(state):
    assert after(state, Event.SUSPEND, busy=True) is State.SUSPENDED
    assert after(state, Event.RESUME, busy=True) is State.RUNNING
    then, steps = plan(state, Event.CHECKPOINT, Facts(busy=True))
    assert (Step.STORE in steps, then) == (True, state)


def test_every_state_can_be_stopped_and_nothing_follows():
    assert {after(state, Event.STOP) for state in State} == {State.STOPPED}
    assert {after(State.STOPPED, event) for event in Event} == {State.STOPPED}


def test_only_one_method_assigns_a_kernels_state():
    assigning = {
        (path.name, function.name)
        for path in (REPOSITORY / "space_kernels/daemon").rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and node.attr == "state"
        if isinstance(node.ctx, ast.Store)
    }

    assert assigning == {("kernel.py", "__init__"), ("kernel.py", "_advance")}


def test_a_vm_is_discarded_only_after_it_is_stored():
    discarding = [steps for _, steps in TRANSITIONS.values() if Step.DISCARD in steps]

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


def test_the_manual_has_the_table_that_the_code_has():
    text = (REPOSITORY / "docs/architecture.md").read_text()
    documented = {
        (State(state), Event[event]): State(state if to == "the same" else to)
        for event, states, to in re.findall(r"^\| `([A-Z_]+)` \| (.+?) \| (.+?) \|", text, re.M)
        for state in states.split(", ")
    }

    assert documented == {pair: transition.state for pair, transition in TRANSITIONS.items()}
