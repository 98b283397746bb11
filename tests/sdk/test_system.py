"""The Python interface as a user of a system daemon."""

import sys

import pytest

import space_kernels
from space_kernels.base.paths import SYSTEM_VARIABLE
from space_kernels.client.daemon import SOCKET_VARIABLE
from space_kernels.errors import Unreachable
from space_kernels.sdk import execution
from tests.support.system import running_system

CODE = """
import space_kernels
with space_kernels.start() as kernel:
    kernel.run("x = 41")
    print(space_kernels.attach(kernel.id).run("x + 1").text)
    print(kernel.exec("echo a secret").stdout, end="")
try:
    space_kernels.start(space_kernels.Profile(allow=["*"]))
except space_kernels.NotPermitted as error:
    print(error.cause)
"""


def test_kernels_are_started_and_attached_to_through_a_system_daemon(tmp_path):
    with running_system("process") as system:
        variables = {
            SOCKET_VARIABLE: str(system.paths.public_socket),
            SYSTEM_VARIABLE: "",
            "SPACE_KERNELS_HOME": str(system.home / "user"),
        }
        done = system.run(sys.executable, "-c", CODE, env=system.env | variables, cwd=tmp_path)

        refusal = "A system daemon takes no profile that is made in code."
        assert done.stdout.splitlines() == ["42", "a secret", refusal], done.stderr
        (command,) = [each for each in system.audit_log() if "work" in each.values()]
        assert "secret" not in str(command)
        assert [each for each in system.audit_log() if "start" in each.values()]


def test_a_cell_whose_daemon_stays_away_raises_and_does_not_hang(monkeypatch):
    def lose_the_daemon(output):
        system.daemon.kill()
        system.daemon.wait()

    monkeypatch.setattr(execution, "_OUTAGE_SECONDS", 0)
    with running_system("process") as system, space_kernels.start("small") as kernel:
        code = "import signal; print(flush=True); signal.pause()"
        with pytest.raises(Unreachable, match="No system daemon answers"):
            kernel.run(code, on_output=lose_the_daemon)
        system.start_daemon()
