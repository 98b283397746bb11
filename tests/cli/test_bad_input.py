"""Each mistake gets one message, with no traceback."""

import contextlib
import json

import pytest

from tests.support.cli import refusal, write_notebook
from tests.support.host import Host


@pytest.fixture
def bare():
    with contextlib.closing(Host("process")) as host:
        write_notebook(host.home / "a.ipynb", "1")
        yield host


@pytest.mark.parametrize("command", [["setup"], ["run", "a.ipynb"]], ids=" ".join)
def test_a_misspelt_key(bare, command):
    bare.paths.config_file.write_text('[profiles.a]\nmemroy = "2g"')

    assert "Did you mean 'memory'?" in refusal(bare.cli(*command))


def test_an_unknown_profile(bare):
    assert "Did you mean 'python'?" in refusal(bare.cli("run", "a.ipynb", "--profile", "pyton"))


def test_a_notebook_that_names_an_unknown_kernel_of_ours(bare):
    write_notebook(bare.home / "a.ipynb", "1", kernel="space-pyton")

    said = refusal(bare.cli("run", "a.ipynb"))

    assert all(part in said for part in ("names the kernel space-pyton", "'python'?", "--profile"))


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"cells": [',
        "[]",
        "{}",
        '{"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [{}]}',
    ],
)
def test_a_broken_notebook(bare, text):
    (bare.home / "a.ipynb").write_text(text)

    assert "a.ipynb is not a valid notebook" in refusal(bare.cli("run", "a.ipynb"))


def test_a_missing_notebook_or_output_folder(bare):
    assert "Cannot read b.ipynb" in refusal(bare.cli("run", "b.ipynb"))
    assert "Cannot write" in refusal(bare.cli("run", "a.ipynb", "--output", "nowhere/b.ipynb"))


def test_running_before_setup(bare):
    assert "Run: space-kernels setup" in refusal(bare.cli("run", "a.ipynb"))


def test_a_missing_program(bare):
    bare.paths.config_file.write_text('vmm = "qemu"')

    done = bare.cli("setup", env=bare.env | {"PATH": str(bare.home)})

    assert "apt-get install qemu-system-x86" in refusal(done)


def test_an_unknown_kernel_is_shown_as_text(bare):
    assert "'\\x1b]0;x'" in refusal(bare.cli("stop", "\x1b]0;x"))


def test_doctor_reports_each_failure_with_its_fix(bare):
    done = bare.cli("doctor", "--json")

    findings = {each["check"]: each for each in json.loads(done.stdout)}
    assert done.returncode == 1
    assert findings["config"]["status"] == "ok"
    assert findings["profile python"]["status"] == "failed"
    assert findings["profile python"]["fix"] == "Run: space-kernels setup"
