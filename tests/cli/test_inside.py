"""`exec`, `shell`, `cp`, `restart` and `stop`."""

import contextlib
import os
import re
import select
import subprocess
import sys
import termios

import pytest

import space_kernels
from tests.support.cli import refusal
from tests.support.notebook import PATIENCE

pytestmark = pytest.mark.slow("qemu", "firecracker")
CLI = [sys.executable, "-m", "space_kernels"]


@pytest.fixture
def kernel(host, tmp_path):
    with space_kernels.start("small", name="job", cwd=tmp_path) as kernel:
        yield kernel


def test_exec_passes_on_bytes_and_the_exit_code(host, kernel):
    script = 'cat; printf "$A" >&2; exit 3'
    command = [*CLI, "exec", "--env", "A=a=b", "job", "--", "sh", "-c", script]

    done = subprocess.run(command, input=(data := os.urandom(2**21)), capture_output=True)

    assert (done.returncode, done.stdout == data, done.stderr) == (3, True, b"a=b")
    assert host.cli("exec", "--timeout=0.1", "job", "--", "sleep", "99", input="").returncode == 124
    assert "NAME=VALUE" in refusal(host.cli("exec", "--env=A", "job", "true"))
    assert "no terminal" in refusal(host.cli("shell", "job", input=""))


def test_cp_copies_both_ways_and_into_folders(host, kernel, tmp_path_factory):
    (here := tmp_path_factory.mktemp("here")).joinpath("a:b").write_text("data")

    assert host.cli("cp", "./a:b", "job:~/in/", cwd=here).returncode == 0
    assert host.cli("cp", "job:~/in", ".", cwd=here).returncode == 0

    assert (here / "in/a:b").read_text() == "data"
    assert "No such file" in refusal(host.cli("cp", "job:missing", ".", cwd=here))
    assert "KERNEL:PATH" in refusal(host.cli("cp", "a", "b"))


def test_ps_shows_what_picks_a_kernel_and_stop_ends_all_that_it_can(host, kernel, start):
    other = start("small")

    rows = [line.split() for line in host.cli("ps").stdout.splitlines()]

    assert rows[0][:7] == ["ID", "NAME", "NOTEBOOK", "PROFILE", "STATE", "AGE", "MEMORY"]
    pattern = rf"{kernel.id[:8]} job - small running \d+[sm] \d+MiB"
    assert [row for row in rows if re.match(pattern, " ".join(row))]
    assert host.cli("stop").returncode == host.cli("stop", "--all", "job").returncode == 2
    assert "'nobody'" in refusal(host.cli("stop", "nobody", "job"))
    assert [each.id for each in space_kernels.kernels()] == [other.id]
    assert host.cli("stop", "--all").returncode == 0
    assert space_kernels.kernels() == []


def test_a_restart_keeps_another_clients_kernel_its_own(host, start, tmp_path):
    (below := tmp_path / "below").mkdir()
    notebook = start("small", cwd=str(below), env=os.environ | {"WANTED": "the client's"})
    request = notebook.submit("x = 1; print('begun', flush=True); import time; time.sleep(999)")
    notebook.wait_for_output("begun")

    done = host.cli("restart", notebook.id, env=host.env | {"WANTED": "another's"})

    assert (done.returncode, notebook.finish(request).error) == (0, "KernelDied")
    notebook.run("import os")
    assert notebook.value("os.getcwd(), os.environ['WANTED'], 'x' in dir()") == (
        (str(below), "the client's", False)
    )
    assert notebook.manager.is_alive()
    notebook.manager.shutdown_kernel()
    assert space_kernels.kernels() == []


@contextlib.contextmanager
def on_a_terminal(*command):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    with subprocess.Popen(command, preexec_fn=lambda: os.login_tty(theirs)) as process:

        def type_and_await(keys, wanted):
            os.write(ours, keys)
            seen = b""
            while wanted not in seen:
                assert select.select([ours], [], [], PATIENCE)[0], seen
                seen += os.read(ours, 2**16)
            return seen

        try:
            yield process, ours, type_and_await
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_exec_shows_a_guests_escape_codes_as_text_on_a_terminal(kernel):
    with on_a_terminal(*CLI, "exec", "job", "printf", "\\033]0;a\\007end") as (_, _, expect):
        assert expect(b"", b"end") == b"\\x1b]0;a\\x07end"
