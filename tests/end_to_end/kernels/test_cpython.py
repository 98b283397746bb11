"""Those of CPython's own tests that pass on the guest's disk also pass in the workspace."""

import contextlib
import json

import pytest

from tests.support import cpython
from tests.support.host import SMALL
from tests.support.notebook import Notebook

pytestmark = [pytest.mark.lanes("qemu"), pytest.mark.slow, pytest.mark.timeout(3600)]

# Prints a line for each test: its name, and why it was skipped or failed, if it was.
RUN = """
import json, sys, unittest

class Result(unittest.TestResult):
    def stopTest(self, test):
        reasons = [why for _, why in self.skipped + self.failures + self.errors]
        line = json.dumps([test.id(), "".join(reasons)])
        print("\\nresult", line, file=sys.__stdout__, flush=True)
        self.skipped, self.failures, self.errors = [], [], []

    def addError(self, test, error):
        super().addError(test, error)
        if not isinstance(test, unittest.TestCase):
            sys.exit(self.errors[-1][1])  # a whole class could not be set up

unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:]).run(Result())
"""
TIMED = "TimerfdTests"  # they touch no file, and fail on a busy host
# What may not pass. Each is under "Differences that remain" in docs/workspace.md.
DIFFERENT = {
    "test_fcntl": [],
    "test_tempfile": [],
    "test_shutil": [
        f"TestCopy.test_{each}" for each in ("copy2_xattr", "copyxattr", "copyxattr_symlinks")
    ],
    "test_os": [
        "ChownFileTests.test_chown_with_root",
        *(f"ExtendedAttributeTests.test_{each}" for each in ("fds", "lpath", "simple")),
        "MakedirTests.test_exist_ok_s_isgid_directory",
    ],
    # Its other classes repeat this one, or touch no file.
    "test_pathlib.test_pathlib.PosixPathTest": [
        "test_group_no_follow_symlinks",
        "test_owner_no_follow_symlinks",
    ],
}


@pytest.fixture(scope="module")
def guest(host, tmp_path_factory):
    root = tmp_path_factory.mktemp("w")
    shape = SMALL.replace("384 MB", "1 GB")  # test_shutil needs it
    profile = f'[profiles.cpython]\n{shape}pool = 0\nmounts = ["{cpython.install()}"]'
    with host.also(profile), contextlib.closing(Notebook("cpython", cwd=str(root))) as notebook:
        notebook.run("import os, subprocess, sys, tempfile")
        yield notebook


def results(guest, names, place):
    printed = guest.run(f"""
folder = tempfile.mkdtemp(dir=os.path.abspath({place!r}))
env = os.environ | dict(PYTHONPATH={str(cpython.install())!r}, TMPDIR=folder)
pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
command = [sys.executable, "-c", {RUN!r}, *{names}]
with subprocess.Popen(command, cwd=folder, env=env, **pipes) as run:
    for line in run.stdout:
        print(line, end="")
assert run.returncode == 0, line
""").stdout
    lines = (line.partition(" ") for line in printed.splitlines())
    return dict(json.loads(rest) for word, _, rest in lines if word == "result")


@pytest.mark.parametrize("suite", DIFFERENT)
def test_only_the_listed_tests_differ(guest, suite):
    in_workspace = results(guest, [f"test.{suite}"], ".")
    unpassed = {name: why for name, why in in_workspace.items() if why and TIMED not in name}
    on_disk = results(guest, list(unpassed), "/var/tmp")

    assert on_disk.keys() == unpassed.keys()
    assert len(in_workspace) > 2 * len(unpassed)
    different = {name: why for name, why in unpassed.items() if not on_disk[name]}
    assert sorted(different) == [f"test.{suite}.{name}" for name in DIFFERENT[suite]], different
