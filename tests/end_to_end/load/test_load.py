"""Many kernels, at once and in turn. With `-s` the full forms print their figures."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.load.census import MIB, cpu_seconds, daemon_of, take_census, wake_ups
from tests.support.notebook import Notebook

MOST_AT_ONCE = {"process": 50, "qemu": 50, "firecracker": 10}
# Closing a ZMQ socket is left to a thread of the daemon's, and nothing reports that it is done.
SETTLING_TRIES = 50
pytestmark = pytest.mark.timeout(3600)
short = pytest.mark.lanes("process", "qemu")


def start_and_run(folder, number):
    notebook = Notebook("small", cwd=str(folder))
    try:
        notebook.run(f"number = {number}; open('{number}', 'w').write(str(number))")
        assert (folder / str(number)).read_text() == str(number)
    except BaseException:
        notebook.close()
        raise
    return notebook


def stop(notebook):
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel()


def in_turn(folder, count):
    for number in range(count):
        (stop if number % 2 else Notebook.close)(start_and_run(folder, number))


@contextlib.contextmanager
def at_once(folder, count):
    with ThreadPoolExecutor(count) as threads:
        starts = [threads.submit(start_and_run, folder, number) for number in range(count)]
        notebooks = [start.result() for start in starts if not start.exception()]
        try:
            yield [start.result() for start in starts]
            numbers = threads.map(lambda notebook: notebook.value("number"), notebooks)
            assert list(numbers) == list(range(count))
        finally:
            list(threads.map(Notebook.close, notebooks))


@contextlib.contextmanager
def leaving_nothing(host, folder):
    in_turn(folder, 1)  # what is made on first use stays
    before = take_census(host)
    yield
    for _ in range(SETTLING_TRIES):
        if not (growth := (after := take_census(host)).growth_since(before)):
            break
    print(f"\nThe daemon's memory: {before.memory / MIB:.1f} MiB, then {after.memory / MIB:.1f}")
    assert growth == {}


@pytest.mark.parametrize(
    "count", [pytest.param(4, marks=short), pytest.param(None, marks=pytest.mark.slow, id="most")]
)
def test_kernels_that_run_at_once_leave_nothing_behind(host, tmp_path, count):
    with leaving_nothing(host, tmp_path), at_once(tmp_path, count or MOST_AT_ONCE[host.lane]):
        assert len(host.client.call("list")) == (count or MOST_AT_ONCE[host.lane])


@pytest.mark.lanes("process")
@pytest.mark.parametrize("count", [4, pytest.param(1000, marks=pytest.mark.slow)])
def test_kernels_that_run_in_turn_leave_nothing_behind(host, tmp_path, count):
    with leaving_nothing(host, tmp_path):
        in_turn(tmp_path, count)


@pytest.mark.slow
def test_a_kernel_costs_the_daemon_no_more_among_ten_times_as_many(host, tmp_path):
    def cost_among(count):
        with at_once(tmp_path, count):
            began = cpu_seconds(daemon_of(host))
            in_turn(tmp_path, 10)
            return (cpu_seconds(daemon_of(host)) - began) / 10

    most = MOST_AT_ONCE[host.lane]
    in_turn(tmp_path, 1)
    few, many = cost_among(most // 10), cost_among(most)

    print(f"\nCPU a kernel: {few * 1e3:.1f} ms among {most // 10}, {many * 1e3:.1f} among {most}")
    assert many < 1.5 * few


@pytest.mark.parametrize(
    "seconds", [pytest.param(1, marks=short), pytest.param(30, marks=pytest.mark.slow)]
)
def test_an_idle_daemon_does_not_wake(host, start, seconds):
    start("small").run("pass")
    host.leftovers()
    daemon = daemon_of(host)

    def wake_ups_in_a_while():
        before = wake_ups(daemon)
        time.sleep(seconds)
        return wake_ups(daemon) - before

    # The first while may hold the end of the work above. A timer would be in all of them.
    assert any(wake_ups_in_a_while() == 0 for _ in range(5))
