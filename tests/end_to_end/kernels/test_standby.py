"""A restart forks a process that has only imported, and the result is a new Python all the same."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.events import wait_for_exit

in_process = pytest.mark.lanes("process")
PROFILE = '[profiles.standby]\npool = 0\npreload = ["{}"]\n[profiles.standby.env]\n{}\n'
# A stand-in, so that its files can be changed.
PANDAS = {
    "pandas/__init__.py": "import os; from .core import VERSION; MODE = os.environ.get('MODE')",
    "pandas/core.py": "VERSION = 1",
    "plain.pth": "",
}
FINGERPRINT = (
    "os.getpid(), random.random(), numpy.random.rand(), tempfile.mktemp(), ssl.RAND_bytes(8)"
)
STANDBY = "/sys/fs/cgroup/kernel/standby/cgroup.procs"
TOUCHED_PAGES = 7  # MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT


def restarted(notebook):
    """Whether the new kernel is a fork. Only a fork begins with objects that are frozen."""
    notebook.manager.restart_kernel(now=True)
    return notebook.value("gc.get_freeze_count() > 10_000", "import gc, os, sys")


@pytest.fixture
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "pandas").mkdir()
    for name, text in PANDAS.items():
        (site / name).write_text(text)
    return site


@pytest.fixture
def variables(site):
    return f'PYTHONPATH = "{site}"\nPYTHONDONTWRITEBYTECODE = "1"'


@pytest.fixture
def standing_by(host, start, variables):
    with host.also(PROFILE.format("pandas", variables)):
        yield start("standby")


@in_process
def test_a_fork_has_fresh_randomness_and_the_settings_of_a_first_kernel(host, start):
    settings = (
        "[pandas.get_option(f'display.{n}') for n in ('max_columns', 'width')], "
        "plt._backend_mod, matplotlib.rcParams._get('backend'), sys.path, sorted(os.environ)"
    )
    imports = (
        "import matplotlib.pyplot as plt, matplotlib, numpy, os, pandas, random, ssl, sys, tempfile"
    )
    with host.also("[profiles.standby]\npool = 0"):
        notebook = start("standby")
        first, seen = notebook.value(settings, imports), []
        for _ in range(2):
            notebook.run("x = pandas.mine = os.environ['MINE'] = '1'; numpy.random.seed(1)")
            assert restarted(notebook)
            assert notebook.value("'pandas' in sys.modules, 'x' in dir()") == (True, False)
            assert notebook.run(imports).stderr == ""
            assert notebook.value(f"({settings}), hasattr(pandas, 'mine')") == (first, False)
            seen.append(notebook.value(FINGERPRINT))

    assert first[0] == [20, 80]  # a notebook's, where a terminal has [0, 80]
    assert [a for a, b in zip(*seen, strict=True) if a == b] == []
    shown = notebook.run("pandas.Series([1, 2]).plot();").of_type("display_data")
    assert "image/png" in shown[0]["content"]["data"]


@in_process
@pytest.mark.parametrize(
    ("file", "text", "expression"),
    [
        ("{site}/pandas/core.py", "VERSION = 22", "pandas.VERSION == 22"),
        ("{site}/pandas/core/__init__.py", "VERSION = 3", "pandas.VERSION == 3"),
        ("{site}/usercustomize.py", "", "True"),
        ("{site}/plain.pth", "# edited", "True"),
        (
            "{home}/.ipython/profile_default/startup/mine.py",
            "import os; os.environ['MODE'] = 'early'; import pandas",
            "pandas.MODE == 'early'",
        ),
    ],
    ids=["edited", "shadowed", "installed", "pth", "startup file"],
)
def test_after_a_change_a_restart_starts_a_new_python(standing_by, site, file, text, expression):
    assert restarted(standing_by)
    path = Path(file.format(site=site, home=standing_by.value("os.environ['HOME']")))
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)

    assert not restarted(standing_by)
    assert standing_by.value(expression, "import pandas")


@in_process
def test_a_restart_that_a_notice_advised_preloads_nothing(standing_by):
    late = "os.environ['MODE'] = 'late'; import pandas"
    assert restarted(standing_by)
    assert "has not seen MODE" in standing_by.run(late).stderr

    assert not restarted(standing_by)
    assert standing_by.value("pandas.MODE", late) == "late"


@in_process
@pytest.mark.parametrize(("preload", "more"), [("json", ""), ("pandas", '\nMODE = "new"')])
def test_a_changed_profile_gets_a_new_python(host, standing_by, variables, preload, more):
    host.configure(PROFILE.format(preload, variables + more))

    assert not restarted(standing_by)
    assert standing_by.value("pandas.MODE", "import pandas") == ("new" if more else None)


@in_process
def test_a_profile_can_ask_for_a_new_hash_seed_at_each_restart(host, start, variables):
    with host.also(PROFILE.format("pandas", variables + '\nPYTHONHASHSEED = "random"')):
        notebook = start("standby")
        before = notebook.value("hash('a')")

        assert not restarted(notebook)
        assert notebook.value("hash('a')") != before


@in_process
def test_a_stopped_standby_still_forks_and_a_dead_one_is_done_without(host, standing_by):
    kernel = standing_by.value("os.getpid()", "import os")
    (standby,) = (p for p in psutil.Process(kernel).parent().children() if p.pid != kernel)

    standby.send_signal(signal.SIGSTOP)
    assert restarted(standing_by)
    standby.kill()
    assert not restarted(standing_by)

    wait_for_exit(standby.pid)


@in_process
def test_a_fork_ends_with_its_agent(standing_by):
    assert restarted(standing_by)
    kernel, agent = standing_by.value("os.getpid(), os.getppid()")

    os.kill(agent, signal.SIGKILL)

    wait_for_exit(kernel)


@pytest.mark.vm
def test_a_forked_kernel_is_interrupted_limited_and_ended_like_any_other(start):
    notebook = start("small")
    assert restarted(notebook)
    stray = "subprocess.Popen(['sleep', '1000'], start_new_session=True).pid"
    stray, standby = notebook.value(f"{stray}, open({STANDBY!r}).read()", "import subprocess")
    request = notebook.submit("import time; print('started', flush=True); time.sleep(1000)")
    notebook.wait_for_output("started")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(request).error == "KeyboardInterrupt"
    assert "status 7" in notebook.attempt("os._exit(7)").reply["content"]["evalue"]

    assert restarted(notebook)
    assert notebook.value(f"os.path.exists('/proc/{stray}'), open({STANDBY!r}).read()") == (
        False,
        standby,
    )
    # Near the limit Linux would evict Python's code and read it again, for minutes if emulated.
    assert notebook.value(f"ctypes.CDLL(None).mlockall({TOUCHED_PAGES})", "import ctypes") == 0
    # The standby gives its memory up first, and that is nothing to tell the user.
    fill = f"hoard = []\nwhile open({STANDBY!r}).read(): hoard.append(b'x' * 2**20)\ndel hoard"
    assert notebook.run(fill).stderr + notebook.run("pass").stderr == ""
    killed = notebook.attempt("hoard = []\nwhile True: hoard.append(b'x' * 2**24)")
    assert killed.error == "KernelDied"
    assert "profiles.small.memory" in killed.stderr
