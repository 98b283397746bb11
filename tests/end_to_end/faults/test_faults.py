"""Seeded runs of faults. With `-s` they print each round, and a tally."""

import os
import subprocess
import sys

import pytest

from tests.end_to_end.faults.plan import FAULTS, OPERATIONS, plan
from tests.support.cache import REPOSITORY


def test_a_seed_gives_one_plan_whose_first_rounds_have_every_fault_and_operation():
    rounds = plan(1, len(FAULTS), OPERATIONS)

    assert rounds == plan(1, len(FAULTS), OPERATIONS) != plan(2, len(FAULTS), OPERATIONS)
    assert {each.fault for each in rounds} == set(FAULTS)
    assert {each.operation for each in rounds} == set(OPERATIONS)


@pytest.fixture
def lane(request):
    """The run has a daemon of its own, and two must not share the lane's templates."""
    if (lane := request.config.getoption("lane")) == "process":
        yield lane
        return
    host = request.getfixturevalue("host")
    host.stop_daemon()
    yield lane
    host.start_daemon()


@pytest.mark.timeout(4 * 3600)
@pytest.mark.parametrize(
    "count",
    [
        pytest.param(len(FAULTS), marks=pytest.mark.lanes("process", "qemu"), id="short"),
        pytest.param(
            200, marks=[pytest.mark.lanes("process", "qemu"), pytest.mark.slow], id="full"
        ),
        pytest.param(30, marks=[pytest.mark.lanes("firecracker"), pytest.mark.slow], id="paged"),
    ],
)
def test_under_faults_every_request_is_answered_and_no_finished_snapshot_is_lost(lane, count):
    seed = os.environ.get("SPACE_TEST_SEED", "1")
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    run = [sys.executable, "-m", "tests.end_to_end.faults.run", lane, seed, str(count)]

    assert subprocess.run([*unshare, *run], cwd=REPOSITORY, check=False).returncode == 0
