"""The commands, against real kernels."""

import asyncio
import codecs
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest

from space_kernels.vmm.choice import EMULATED
from tests.support.cli import refusal, write_notebook
from tests.support.notebook import PATIENCE, Frontend


@pytest.mark.slow("firecracker")
def test_run_uses_a_vm_whatever_the_notebook_names_and_saves_even_a_failure(host, tmp_path):
    cells = "import os; print(os.environ['MODE'], '\\x1b]0;title')", "1 / 0", "print('never')"
    path = write_notebook(tmp_path / "a b.ipynb", *cells, kernel="python3")
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())

    done = host.cli("run", path, "--profile", "small", "--output", tmp_path / "out.ipynb")

    assert "Code cell 2 of" in refusal(done)
    assert done.stdout.startswith("dev \\x1b]0;title\n")
    saved = nbformat.read(tmp_path / "out.ipynb", 4).cells
    assert [[o.output_type for o in cell.outputs] for cell in saved] == [["stream"], ["error"], []]
    assert host.leftovers() == []


@pytest.mark.slow("firecracker")
def test_run_uses_the_kernel_that_the_notebook_names_unless_given_a_profile(host, tmp_path):
    cell = "import os; print(os.getenv('MODE'))"
    path = write_notebook(tmp_path / "a.ipynb", cell, kernel="space-Small")

    done = host.cli("run", path)

    assert (done.stdout, "the profile 'small'" in done.stderr) == ("dev\n", True)
    assert host.cli("run", path, "--profile", "python").stdout == "None\n"


@pytest.mark.slow("firecracker")
@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)], ids=str
)
def test_an_interrupted_run_says_so_and_saves_in_place_with_the_files_mode(host, tmp_path, number):
    cells = "import time; print('asleep', flush=True); time.sleep(600)", "print('never')"
    (path := write_notebook(tmp_path / "a.ipynb", *cells)).chmod(0o600)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    host.client.call("prepare", profile="python")  # or the run would report that it boots one

    with host.python("-m", "space_kernels", "run", path, "--output", path, **pipes) as run:
        assert run.stdout.readline() == "asleep\n"
        run.send_signal(number)
        printed, said = run.communicate(timeout=PATIENCE)

    assert (run.returncode, printed) == (128 + number, "")
    about_the_vmm = (EMULATED, "Firecracker 1.")
    lines = [line for line in said.splitlines() if not line.startswith(about_the_vmm)]
    assert lines == [f"Interrupted at code cell 1 of {path}."]
    assert path.stat().st_mode & 0o777 == 0o600
    assert [len(cell.outputs) for cell in nbformat.read(path, 4).cells] == [1, 0]
    assert host.leftovers() == []


@pytest.mark.slow("firecracker")
def test_ps_connect_and_stop(host, notebook):
    notebook.run("x = 41")

    (listed,) = host.cli_json("ps")
    file = Path(host.cli("connect", notebook.id[:6]).stdout.strip())
    with contextlib.closing(Frontend(json.loads(file.read_text()))) as console:
        assert console.value("x + 1") == 42
    assert host.cli("stop", notebook.id[:6]).returncode == 0

    assert (listed["id"], listed["profile"], listed["state"]) == (notebook.id, "python", "running")
    assert asyncio.run(notebook.manager.provisioner.wait()) == -9
    assert host.leftovers() == []


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_setup_then_doctor_agree_that_the_host_works(host):
    before = host.paths.config_file.read_text()
    named = f'firecracker = "{shutil.which("firecracker")}"\n'  # or it would download another
    try:
        host.paths.config_file.write_text(named * (host.lane == "firecracker") + before)
        done = host.cli("setup")
    finally:
        host.paths.config_file.write_text(before)

    assert done.returncode == 0, done.stderr
    assert "Building" not in done.stderr
    spec = json.loads((host.home / "jupyter/kernels/space-small/kernel.json").read_text())
    assert ("[emulated]" in spec["display_name"]) == (host.lane == "qemu")
    assert "failed" not in {finding["status"] for finding in host.cli_json("doctor")}


@pytest.mark.vm
@pytest.mark.slow("firecracker")
@pytest.mark.timeout(1800)
def test_the_full_doctor_tries_each_feature_and_leaves_nothing(host, tmp_path):
    before = set(os.listdir(host.paths.data)) | {"kvm-trial.json"}
    command = [sys.executable, "-m", "space_kernels", "doctor", "--full", "--json"]

    done = host.world.host.call(host.run, *command, env=host.env | {"TMPDIR": str(tmp_path)})

    tried = {each["check"]: each for each in json.loads(done.stdout) if "try " in each["check"]}
    print(*(each["detail"] for each in tried.values()), sep="\n")
    features = "cells files exec network secrets suspend rollback fork undo clock speed"
    assert {name: each["status"] for name, each in tried.items()} == {
        f"try {name}": "ok" for name in features.split()
    }
    assert "2 vCPUs" in tried["try clock"]["detail"]
    assert "for a local kernel" in tried["try speed"]["detail"]
    assert set(os.listdir(host.paths.data)) <= before and os.listdir(tmp_path) == []
    inside = str(host.paths.data / "tmp")
    environments = (each.info["environ"] or {} for each in psutil.process_iter(["environ"]))
    assert not [each for each in environments if inside in each.get("SPACE_KERNELS_HOME", "")]


@pytest.mark.lanes("process")
def test_a_command_prints_the_daemons_warning_of_a_bad_edit_and_still_works(host):
    good = host.paths.config_file.read_text()
    try:
        host.paths.config_file.write_text(f'memroy = "2g"\n{good}')
        done = host.cli("ps", "--json")
    finally:
        host.paths.config_file.write_text(good)

    assert (done.returncode, json.loads(done.stdout)) == (0, [])
    assert done.stderr.startswith("Warning: ")
    assert done.stderr.count("Unknown key 'memroy'") == 1
