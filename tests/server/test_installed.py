"""What a server gets with no set-up of its own."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.end_to_end.test_install import REPOSITORY, build_wheel
from tests.server.support import SMALL, environment_under
from tests.support.server import API, Server
from tests.support.system import running_system


@pytest.mark.native
def test_installing_the_wheel_enables_the_extension(tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-qq"]
    subprocess.run(
        [*pip, "--no-deps", "--no-compile", build_wheel(REPOSITORY, tmp_path)], check=True
    )
    # The dependencies come from this environment, without its config.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    env = environment_under(tmp_path)
    with Server(env, tmp_path, python=venv / "bin/python", enable=False) as server:
        assert server.call("GET", API + "kernels") == []
        assert "openapi:" in server.request("GET", API + "openapi.yaml").text


def test_a_system_daemons_profiles_are_on_offer_from_the_first_request(tmp_path):
    config = "c.SpaceKernels.compulsory = True\n"
    # As with JupyterHub's `disable_user_config`, the user's own folder is not searched.
    config += "import jupyter_client.kernelspec as specs; specs.jupyter_path = lambda *_: []\n"
    config += f"c.MappingKernelManager.default_kernel_name = {SMALL!r}"
    with running_system("process") as system:
        env = environment_under(tmp_path) | system.user("root").variables
        with Server(env, tmp_path, config) as server:
            specs = server.call("GET", "api/kernelspecs")
            assert set(specs["kernelspecs"]) == {"space-python", "space-python-pip", SMALL}
            assert specs["default"] == SMALL

            server.open("a.ipynb", SMALL).run("x = 41")
            server.restart()
            assert server.open("a.ipynb").value("x") == 41
