"""`space-kernels shell`, on a real terminal."""

import termios

import pytest

import space_kernels
from tests.cli.test_inside import CLI, on_a_terminal


@pytest.mark.slow("firecracker")
def test_a_shell_has_resize_and_job_control_and_sleeps_with_its_kernel(host, tmp_path):
    with (
        space_kernels.start("small", name="job", cwd=tmp_path) as kernel,
        on_a_terminal(*CLI, "shell", "job") as (process, terminal, expect),
    ):
        expect(b"stty size\n", b"30 100")
        termios.tcsetwinsize(terminal, (40, 120))
        expect(b"until stty size | grep ^40; do sleep 0.1; done\n", b" 120")
        expect(b"x=41; sh -c 'echo $((40 + 2)); exec sleep 999'\n", b"42")
        expect(b"\x1a", b"Stopped")
        if host.lane != "process":
            kernel.suspend()
            assert kernel.snapshots() and kernel.state() == "suspended"
        expect(b"kill -9 %1; wait; echo $((x + 2))\n", b"43")
        expect(b"exit 7\n", b"exit")

        assert process.wait() == 7
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
