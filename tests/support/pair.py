"""Fixtures for two kernels in one workspace. A module that uses them defines `pair`."""

import contextlib

import pytest

from tests.support.notebook import Notebook

IMPORTS = "import fcntl, os, sqlite3, subprocess; from pathlib import Path"


@contextlib.contextmanager
def two_kernels(profile, root, setup=""):
    """Gives the value of `pair`."""
    with contextlib.ExitStack() as stack:
        kernels = [
            stack.enter_context(contextlib.closing(Notebook(profile, cwd=str(root)))) for _ in "ab"
        ]
        for each in kernels:
            each.run(f"{IMPORTS}; {setup}")
        yield root, kernels


@pytest.fixture
def here(pair, request):
    """An empty folder, which the kernels `a` and `b` are in."""
    root, kernels = pair
    (folder := root / request.node.name).mkdir()
    for each in kernels:
        each.run(f"os.chdir({str(folder)!r})")
    return folder


@pytest.fixture
def a(pair, here):
    return pair[1][0]


@pytest.fixture
def b(pair, here):
    return pair[1][1]
