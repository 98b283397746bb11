"""The Python interface as a user of a system daemon."""

import sys

from space_kernels.base.paths import SYSTEM_VARIABLE
from space_kernels.client.daemon import SOCKET_VARIABLE
from tests.support.system import running_system

CODE = """
import space_kernels
with space_kernels.start() as kernel:
    kernel.run("x = 41")
    print(space_kernels.attach(kernel.id).run("x + 1").text)
"""


def test_kernels_are_started_and_attached_to_through_a_system_daemon(tmp_path):
    with running_system("process") as system:
        variables = {
            SOCKET_VARIABLE: str(system.paths.public_socket),
            SYSTEM_VARIABLE: "",
            "SPACE_KERNELS_HOME": str(system.home / "user"),
        }
        done = system.run(sys.executable, "-c", CODE, env=system.env | variables, cwd=tmp_path)

        assert done.stdout == "42\n", done.stderr
        assert [each for each in system.audit_log() if "start" in each.values()]
