"""A host that cannot give kernels a network."""

import contextlib
import sys

import pytest

from tests.support.cache import link_images
from tests.support.cli import refusal, write_notebook
from tests.support.host import SMALL, Host

pytestmark = pytest.mark.native


def test_without_a_tap_offline_profiles_run_and_the_others_say_what_is_missing(tmp_path):
    notebook = write_notebook(
        tmp_path / "a.ipynb", "import os; print(os.listdir('/sys/class/net'))"
    )
    hide_tun = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev/net && exec "$@"', "sh"]

    with contextlib.closing(Host("process")) as host:
        link_images(host.paths.images)
        profiles = (f"[profiles.{name}]\n{SMALL}pool = 0\n" for name in ("python", "python-pip"))
        host.paths.config_file.write_text('vmm = "qemu"\n' + "".join(profiles))
        setup = host.run(*hide_tun, sys.executable, "-m", "space_kernels", "setup")

        assert "Warning: The profile 'python-pip' cannot start here" in setup.stderr
        doctor = host.run(*hide_tun, sys.executable, "-m", "space_kernels", "doctor")
        assert "It needs the network, so it cannot start." in doctor.stdout
        assert host.cli("run", notebook).stdout == "['lo']\n"
        lookup = write_notebook(
            tmp_path / "b.ipynb", "import socket; socket.getaddrinfo('a.test', 1)"
        )
        assert "This kernel has no network" in host.cli("run", lookup).stderr
        assert "/dev/net/tun" in refusal(host.cli("run", notebook, "--profile", "python-pip"))
