"""The built extension reaches JupyterLab by each way of installing, with no Node."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from jupyterlab_server.config import get_federated_extensions

from tests.support.cache import REPOSITORY

pytestmark = pytest.mark.native


@pytest.mark.parametrize(
    "how", [[], pytest.param(["--editable"], marks=pytest.mark.slow)], ids=["wheel", "editable"]
)
def test_installing_the_package_installs_the_extension(how, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--ignore-installed", "--prefix", tmp_path, *how, REPOSITORY], check=True)

    found = get_federated_extensions([str(tmp_path / "share/jupyter/labextensions")])

    folder = Path(found["space-kernels"]["ext_path"])
    assert (folder / found["space-kernels"]["jupyterlab"]["_build"]["load"]).is_file()
    assert json.loads((folder / "schemas/space-kernels/plugin.json").read_text())[
        "jupyter.lab.menus"
    ]
