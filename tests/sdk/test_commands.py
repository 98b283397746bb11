"""`exec` and `spawn`."""

import asyncio
import concurrent.futures
import hashlib
import os
import signal
import threading

import pytest

import space_kernels
from space_kernels import BadInput, SpaceKernelsError
from space_kernels.base import files
from tests.support.events import poll_until
from tests.support.host import SMALL

not_on_firecracker = pytest.mark.slow("firecracker")
not_in_vms = pytest.mark.slow("qemu", "firecracker")
UNTIL_GO = "echo begun; until [ -e go ]; do sleep 0.1; done; echo ended"


def is_alive(kernel, pid):
    return kernel.exec(f"grep -qv ') Z' /proc/{pid}/stat").exit_code == 0


@pytest.fixture
def in_flight(tmp_path):
    """Runs a command in a thread, and returns once it has printed. `go` ends it."""
    with concurrent.futures.ThreadPoolExecutor() as pool:

        def in_flight(kernel):
            begun = threading.Event()
            done = pool.submit(kernel.exec, UNTIL_GO, on_output=lambda *_: begun.set())
            done.add_done_callback(lambda _: begun.set())
            begun.wait()
            return done

        yield in_flight
        (tmp_path / "go").touch()


def test_a_command_has_its_streams_apart_its_input_and_its_exit_code(shared):
    told = []
    done = shared.exec(
        'cat; echo "$A é" >&2; pwd; exit 3',
        input="in\n",
        env={"A": "b c"},
        cwd="/usr",
        on_output=lambda *each: told.append(each),
    )

    assert done == space_kernels.Completed(3, "in\n/usr\n", "b c é\n", False, False)
    for stream in ("stdout", "stderr"):
        assert "".join(text for name, text in told if name == stream) == getattr(done, stream)
    assert shared.exec(["echo", "$HOME; *"]).stdout == "$HOME; *\n"
    assert shared.exec("read line || printf 'no input\\xff'").stdout == "no input\ufffd"
    assert shared.exec("kill -TERM $$").exit_code == -signal.SIGTERM
    missing = shared.exec(["no-such-program"])
    assert (missing.exit_code, "no-such-program" in missing.stderr) == (127, True)
    with pytest.raises(FileNotFoundError, match="no-such-folder"):
        shared.exec("true", cwd="no-such-folder")


@not_on_firecracker
def test_large_input_and_output_arrive_whole_and_output_is_capped(shared):
    data = os.urandom(3 * 2**20)
    assert shared.exec(["md5sum"], input=data).stdout[:32] == hashlib.md5(data).hexdigest()
    assert shared.exec("seq 400000").stdout == "".join(f"{n}\n" for n in range(1, 400_001))

    capped = shared.exec("seq 400000; exit 4", max_output=6)

    assert (capped.stdout, capped.truncated, capped.exit_code) == ("1\n2\n3\n", True, 4)
    assert shared.exec("true", input=data).exit_code == 0


def test_a_timeout_ends_children_too_and_keeps_the_output(shared):
    done = shared.exec("set -m; sleep 999 & echo $!; wait", timeout=5)

    assert (done.timed_out, done.exit_code) == (True, -signal.SIGKILL)
    poll_until(lambda: not is_alive(shared, int(done.stdout)))


@not_on_firecracker
def test_a_child_in_the_background_does_not_hold_up_the_reply_and_lives_on(shared):
    pid = int(shared.exec("sleep 999 & echo $!").stdout)

    assert is_alive(shared, pid)
    shared.exec(f"kill {pid}")


@not_in_vms
def test_a_cancelled_command_is_ended(shared):
    async def cancelled():
        kernel, printed = await space_kernels.async_attach(shared.id), asyncio.Queue()
        running = kernel.exec("echo $$; sleep 999", on_output=lambda _, text: printed.put(text))
        task = asyncio.ensure_future(running)
        pid = await printed.get()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return int(pid)

    pid = asyncio.run(cancelled())

    poll_until(lambda: not is_alive(shared, pid))


@not_on_firecracker
def test_a_job_is_waited_for_and_killed(shared):
    job = shared.spawn("echo up; touch up; exec sleep 999")
    poll_until(lambda: shared.exec("test -e up").exit_code == 0)
    with pytest.raises(TimeoutError):
        job.wait(0.01)

    job.kill(signal.SIGTERM)

    assert (job.wait().exit_code, job.wait().stdout) == (-signal.SIGTERM, "up\n")


@not_on_firecracker
def test_a_command_runs_beside_a_busy_cell_with_its_folder_and_variables(begin, tmp_path):
    kernel = begin("small", env={"GIVEN": "at the start"})
    cell = "import os, time\nprint(os.environ['GIVEN'], flush=True)\n"
    cell += "while not os.path.exists('go'): time.sleep(0.05)"
    seen = []

    result = kernel.run(
        cell, on_output=lambda _: seen.append(kernel.exec('echo "$PWD $MODE $GIVEN"; touch go'))
    )

    assert result.stdout == "at the start\n"
    assert seen[0].stdout == f"{tmp_path} dev at the start\n"


@pytest.mark.vm
def test_a_command_in_flight_survives_snapshots_and_a_suspend(begin, in_flight, tmp_path):
    kernel = begin("small")
    before = kernel.checkpoint()
    done = in_flight(kernel)

    kernel.checkpoint()
    kernel.suspend()
    (tmp_path / "go").touch()

    assert (done.result().stdout, done.result().exit_code) == ("begun\nended\n", 0)
    (tmp_path / "go").unlink()
    done = in_flight(kernel)
    kernel.rollback(before)
    with pytest.raises(SpaceKernelsError, match="rewound"):
        done.result()


@pytest.mark.native
def test_a_command_in_flight_survives_its_daemon(host, begin, in_flight, tmp_path):
    done = in_flight(begin("small", lasting=True))

    with files.locked(host.paths.start_lock):  # or the caller would start one
        host.daemon.kill()
        host.daemon.wait()
        host.start_daemon()
    (tmp_path / "go").touch()

    assert done.result().stdout == "begun\nended\n"


@pytest.mark.native
def test_a_job_that_only_waits_is_work_and_an_idle_kernel_sleeps_after_it(host, begin):
    with host.also(f'[profiles.lazy]\n{SMALL}pool = 0\nidle_suspend = "2s"'):
        kernel = begin("lazy")
        job = kernel.spawn("sleep 999")
        control = begin("lazy")
        poll_until(lambda: control.state() == "suspended")

        assert kernel.state() == "running"
        job.kill()
        poll_until(lambda: kernel.state() == "suspended")
        assert job.wait().exit_code == -signal.SIGKILL


@pytest.mark.native
def test_a_command_and_a_write_are_each_undone_like_a_cell(begin, tmp_path):
    kernel = begin("small", undo=True)
    kernel.run("x = 1")
    kernel.files.write("a", "written")
    kernel.exec("sleep 1; rm a; touch /var/b")

    assert kernel.undo().cells == ["$ sleep 1; rm a; touch /var/b"]
    assert (tmp_path / "a").read_text() == "written"
    with pytest.raises(FileNotFoundError):
        kernel.files.stat("/var/b")
    assert kernel.undo().cells == ["write a"]
    assert ([*tmp_path.iterdir()], kernel.run("print(x)").stdout) == ([], "1\n")


@pytest.mark.native
def test_any_image_has_commands_and_files_and_a_user_has_only_their_rights(host, begin):
    with host.also(f'[profiles.shell]\nimage = "shell"\n{SMALL}pool = 0'):
        kernel = begin("shell", workspace="none")
    kernel.files.write("/etc/own", "root's")

    assert kernel.exec("pwd; cat /etc/own").stdout == "/root\nroot's"
    assert kernel.exec("id -un", user="nobody", cwd="/").stdout == "nobody\n"
    with pytest.raises(PermissionError):
        kernel.files.write("/etc/own", "", user="nobody")
    with pytest.raises(BadInput, match="no user 'ada'"):
        kernel.exec("true", user="ada")
    before = kernel.usage()
    kernel.exec("head -c 20M /dev/zero > /var/zeros; sync")
    assert 20 * 2**20 <= kernel.usage().disk - before.disk < 22 * 2**20
    assert 0 < before.memory < before.memory_limit < 384 * 2**20 and before.cpu_seconds > 0


@not_in_vms
@pytest.mark.parametrize(
    ("command", "options"),
    [
        *((each, {}) for each in ([], None, b"ls", 3, [3], "a\0", "a" * 2**18)),
        *(("true", {"env": each}) for each in ({"A": 1}, {"A=": ""}, {3: ""})),
        *(("true", each) for each in ({"timeout": -1}, {"input": 3}, {"max_output": "a"})),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_argument_is_refused(shared, command, options):
    with pytest.raises(BadInput):
        shared.exec(command, **options)
