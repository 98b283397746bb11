"""Lanes. Tests that use the `host` fixture run in every lane, and the rest in `process` alone."""

import contextlib

import pytest
from hypothesis import settings

from space_kernels.base.text import file_tail
from tests.support.host import ALL_SMALL, PROFILES, Host, running_host
from tests.support.notebook import Notebook

pytest.register_assert_rewrite("tests.simulation")
pytest_plugins = ["tests.support.buckets", "tests.support.pair"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--lane", choices=["process", "qemu", "firecracker"], default="process")
    parser.addoption("--slow", choices=["skip", "also", "only"], default="skip")


def lanes_of(test):
    if mark := test.get_closest_marker("lanes"):
        return set(mark.args)
    if test.get_closest_marker("native"):
        return {"qemu"}
    if test.get_closest_marker("vm"):
        return {"qemu", "firecracker"}
    parameters = test.callspec.params if hasattr(test, "callspec") else {}
    uses_host = "host" in test.fixturenames and "host" not in parameters
    return {"process", "qemu", "firecracker"} if uses_host else {"process"}


def is_wanted(test, lane, slow):
    is_slow = any(lane in (mark.args or [lane]) for mark in test.iter_markers("slow"))
    return lane in lanes_of(test) and slow != ("skip" if is_slow else "only")


def pytest_ignore_collect(collection_path, config):
    """These are slow to import, and all of their tests are the QEMU lane's."""
    is_frameworks = collection_path.name in ("integrations", "mcp")
    return (is_frameworks and config.getoption("lane") != "qemu") or None


def pytest_collection_modifyitems(config, items):
    choice = config.getoption("lane"), config.getoption("slow")
    config.hook.pytest_deselected(items=[test for test in items if not is_wanted(test, *choice)])
    items[:] = [test for test in items if is_wanted(test, *choice)]


@pytest.fixture(scope="session")
def host(request):
    lane, slow = map(request.config.getoption, ("lane", "slow"))
    profiles = ALL_SMALL if (lane, slow) == ("firecracker", "skip") else PROFILES
    with running_host(lane, profiles) as host:
        yield host
        assert "Traceback" not in host.paths.log.read_text(), host.paths.log.read_text()


@pytest.fixture
def start(host, tmp_path):
    """Starts kernels in the test's folder, and ends them with the test."""
    with contextlib.ExitStack() as stack:

        def start(profile="python", **options):
            notebook = Notebook(profile, **{"cwd": str(tmp_path), **options})
            return stack.enter_context(contextlib.closing(notebook))

        yield start


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def notebook(start):
    return start()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    host = item.funcargs.get("host")
    if report.failed and isinstance(host, Host) and host.paths.log.exists():  # until its teardown
        report.sections.append(("the daemon's log", file_tail(host.paths.log)))
    return report
