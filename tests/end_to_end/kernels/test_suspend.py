"""Pausing, suspending and snapshots, none of which a client notices."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
import zmq

from space_kernels import SpaceKernelsError
from tests.support.cli import refusal
from tests.support.events import wait_for_exit, wait_in_folder
from tests.support.host import SMALL
from tests.support.notebook import PATIENCE, Frontend, attach

pytestmark = pytest.mark.vm


@pytest.fixture
def notebook(start):
    return start("small")


def names(host, notebook):
    return [each["name"] for each in host.client.call("snapshots") if each["kernel"] == notebook.id]


def test_a_cell_prints_each_line_once_through_ten_snapshots_and_a_suspend(host, notebook, tmp_path):
    # Each batch waits for the host's leave, so that every snapshot falls inside the cell.
    code = (
        "import os\n"
        "for n in range(2000):\n"
        "    print(n, flush=n % 10 == 0)\n"
        "    while n % 180 == 170 and not os.path.exists(f'go{n // 180}'): pass"
    )
    request, printed = notebook.submit(code), ""
    for batch in range(11):
        while printed.count("\n") <= batch * 180:
            printed += notebook.next_output()["content"].get("text", "")
        if batch == 5:
            host.do("suspend", notebook)
            host.do("resume", notebook)
        else:
            host.do("checkpoint", notebook)
        (tmp_path / f"go{batch}").touch()

    result = notebook.finish(request)

    assert (printed + result.stdout).split() == [str(n) for n in range(2000)]
    assert result.reply["content"]["status"] == "ok"
    assert len(names(host, notebook)) == 11


def test_everything_is_as_it_was_after_five_suspends_and_no_secret_lies_in_the_clear(
    host, notebook, tmp_path
):
    notebook.run(
        "import os, queue, random, subprocess, threading, time\n"
        "secret = 'marker-' + 'f00dfeed' * 4\n"
        "shared, own = open('shared', 'a', buffering=1), open('/var/own', 'a', buffering=1)\n"
        "own.write(secret + '\\n')\n"
        "inbox, outbox = queue.Queue(), queue.Queue()\n"
        "threading.Thread(target=lambda: [outbox.put(-n) for n in iter(inbox.get, None)]).start()\n"
        "cat = subprocess.Popen('cat', stdin=-1, stdout=-1, bufsize=0)\n"
        "seeded = random.getstate()"
    )
    for turn in range(5):
        vm = host.describe(notebook.id)["pid"]
        host.do("suspend", notebook)
        wait_for_exit(vm)
        assert host.describe(notebook.id)["pid"] is None
        if turn == 0:
            folders = [host.paths.state, host.home / "store"]
            search = ["grep", "-rlD", "skip", "marker-f00dfeed", *folders]
            assert subprocess.run(search, check=False).returncode == 1
        step = (
            f"print({turn}, file=shared); print({turn}, file=own)\n"
            f"inbox.put({turn}); cat.stdin.write(b'x')"
        )
        before = time.time()
        echoes, now = notebook.value("((outbox.get(), cat.stdout.read(1)), time.time())", step)
        assert echoes == (-turn, b"x")
        assert before - 1 < now < time.time() + 1

    assert (tmp_path / "shared").read_text() == "0\n1\n2\n3\n4\n"
    assert notebook.value("open('/var/own').read().split() == [secret, *'01234']")
    assert notebook.value("random.getstate() == seeded")


@pytest.mark.parametrize(("command", "state"), [("pause", "paused"), ("suspend", "suspended")])
@pytest.mark.slow("firecracker")
def test_a_sleeping_kernel_looks_alive_and_only_a_cell_wakes_it(host, notebook, command, state):
    session = notebook.run("x = 41").reply["header"]["session"]
    assert host.cli(command, notebook.id[:8]).returncode == 0

    with notebook.manager.connect_hb() as heart:
        heart.send(b"ping")
        assert heart.poll(PATIENCE * 1000, zmq.POLLIN)
    with contextlib.closing(Frontend(notebook.manager.get_connection_info())) as late:
        info = late.finish(late.client.kernel_info()).reply
    notebook.manager.interrupt_kernel()

    assert (info["content"]["language_info"]["name"], info["header"]["session"]) == (
        "python",
        session,
    )
    assert notebook.manager.is_alive()
    assert host.state(notebook) == state
    woken = notebook.run("print(x + 1)")
    assert (woken.stdout, woken.stderr, host.state(notebook)) == ("42\n", "", "running")


@pytest.mark.slow("firecracker")
def test_a_shutdown_wakes_nothing_and_leaves_only_named_snapshots_which_can_be_forked(
    host, notebook
):
    notebook.run("x = 41")
    host.do("suspend", notebook)
    host.do("checkpoint", notebook, name="keep me")
    host.client.call("prepare", profile="python")
    untouched = host.paths.vms.stat().st_mtime_ns

    notebook.manager.shutdown_kernel()

    assert host.paths.vms.stat().st_mtime_ns == untouched
    assert names(host, notebook) == ["keep me"]
    assert host.leftovers() == []
    with attach(
        host, host.cli("fork", notebook.id, "--snapshot", "keep me").stdout.strip()
    ) as fork:
        assert fork.value("x + 1") == 42


@pytest.mark.slow("firecracker")
def test_a_restart_of_a_suspended_kernel_keeps_its_disk_and_not_its_variables(host, notebook):
    notebook.run("x = 1; open('/var/kept', 'w').write('yes')")
    host.do("suspend", notebook)

    notebook.manager.restart_kernel()

    assert notebook.value("('x' in globals(), open('/var/kept').read())") == (False, "yes")


def test_a_rollback_rewinds_memory_and_disk_but_not_the_workspace_and_can_be_undone(
    host, notebook, tmp_path
):
    write = "x = {0}; open('/var/x', 'w').write('{0}'); open('x', 'w').write('{0}')"
    read = "(x, open('/var/x').read(), open('x').read())"
    notebook.run(write.format(1))
    snapshot = host.cli("checkpoint", notebook.id, "--name", "one").stdout.strip()
    notebook.run(write.format(2))
    waiting = notebook.submit(
        "import os\nprint('started', flush=True)\nwhile not os.path.exists('go'): pass"
    )
    notebook.wait_for_output("started")

    undo = host.do("rollback", notebook, snapshot="one")

    assert notebook.finish(waiting).error == "KernelRewound"
    assert "back where it was at" in notebook.run("pass").stderr
    assert notebook.value(read) == (1, "1", "2")
    assert [each["id"] for each in host.cli_json("snapshots", notebook.id)] == [snapshot, undo]
    (tmp_path / "go").touch()
    host.do("rollback", notebook, snapshot=undo)
    assert notebook.value(read) == (2, "2", "2")


def test_forks_start_alike_and_then_part(host, notebook, tmp_path):
    notebook.run("import os, random; x = [41]; log = open('log', 'a', buffering=1)")

    first, second = host.do("fork", notebook, count=2)

    with attach(host, first) as one, attach(host, second) as two:
        one.run("x.append(1); open('/var/one', 'w'); log.write('one\\n')")
        kernels = (notebook, one, two)
        seen = [each.value("(x, os.path.exists('/var/one'), random.random())") for each in kernels]
        assert [each[:2] for each in seen] == [([41], False), ([41, 1], True), ([41], False)]
        assert len({each[2] for each in seen}) == 3
        assert len({each.run("").reply["header"]["session"] for each in kernels}) == 3
        notebook.manager.shutdown_kernel(now=True)
        host.client.call("suspend", kernel=second)
        assert two.value("x") == [41]
    assert (tmp_path / "log").read_text() == "one\n"


@pytest.mark.slow("firecracker")
def test_each_fork_in_a_row_has_its_own_moment_whether_or_not_the_last_still_runs(host, start):
    notebook = start("small")

    def fork_holding(byte):
        notebook.run(f"x = bytes([{byte}]) * 2**22")
        return attach(host, *host.do("fork", notebook))

    with fork_holding(1) as first:
        with fork_holding(2) as second:
            assert [each.value("set(x)") for each in (first, second)] == [{1}, {2}]
        with fork_holding(0) as third:
            assert [each.value("set(x)") for each in (first, third)] == [{1}, {0}]


@pytest.mark.slow("firecracker")
def test_a_long_cell_is_saved_as_it_runs_and_not_suspended_and_an_idle_kernel_is(
    host, start, tmp_path
):
    with host.also(
        f'[profiles.brisk]\n{SMALL}pool = 0\ncheckpoint_every = "2s"\nidle_suspend = "1s"'
    ):
        notebook = start("brisk")
    request = notebook.submit("import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)")
    (stored := host.home / "store/snapshots").mkdir(parents=True, exist_ok=True)
    notebook.wait_for("execute_input")
    vm, earlier = host.describe(notebook.id)["pid"], len(names(host, notebook))

    wait_in_folder(stored, lambda: len(names(host, notebook)) >= earlier + 2)
    assert host.describe(notebook.id)["pid"] == vm
    (tmp_path / "go").touch()

    assert notebook.finish(request).error is None
    wait_for_exit(vm)
    assert notebook.run("print(os.getpid() > 0)").stderr == ""


@pytest.mark.slow("firecracker")
def test_a_background_job_finishes_before_its_kernel_suspends(host, start, tmp_path):
    with host.also(f'[profiles.lazy]\n{SMALL}pool = 0\nidle_suspend = "2s"'):
        notebook = start("lazy")
    job = "timeout 8 sh -c 'while :; do :; done'; touch done"
    notebook.run(f"import subprocess; job = subprocess.Popen({job!r}, shell=True)")

    wait_for_exit(host.describe(notebook.id)["pid"])

    assert (tmp_path / "done").exists()
    assert notebook.value("job.wait()") == 0


@pytest.mark.slow("firecracker")
def test_a_kernel_whose_vm_dies_comes_back_from_its_last_snapshot_and_says_so(host, notebook):
    notebook.run("x = 'saved'")
    taken = host.do("checkpoint", notebook)["created"]
    request = notebook.submit(
        "x = 'lost'; print('started', flush=True); import time; time.sleep(999)"
    )
    notebook.wait_for_output("started")

    os.kill(host.describe(notebook.id)["pid"], signal.SIGKILL)

    assert notebook.finish(request).error == "KernelRewound"
    assert notebook.manager.is_alive()
    after = notebook.run("print(x)")
    assert after.stdout == "saved\n"
    assert time.strftime("%F %T", time.localtime(taken)) in after.stderr


@pytest.mark.slow("firecracker")
def test_a_withdrawn_key_or_a_damaged_chunk_is_refused_and_destroys_nothing(host, notebook):
    host.do("checkpoint", notebook)
    notebook.run("x = 41")
    chunks = set((host.home / "store/chunks").iterdir())
    host.do("suspend", notebook)
    key = host.home / "snapshot.key"
    # The smallest holds its record, without which no resume begins.
    new_chunk = min(set((host.home / "store/chunks").iterdir()) - chunks, key=os.path.getsize)

    old_key = key.read_bytes()
    assert host.cli("key", "rotate").returncode == 0
    for file, bad in ((key, old_key), (new_chunk, new_chunk.read_bytes()[:-1])):
        good = file.read_bytes()
        file.write_bytes(bad)
        try:
            assert notebook.attempt("x").error == "KernelUnavailable"
            assert ("key" if file == key else "damaged") in refusal(host.cli("resume", notebook.id))
        finally:
            file.write_bytes(good)

    assert notebook.value("x + 1") == 42


@pytest.mark.slow("firecracker")
def test_a_store_that_cannot_be_written_leaves_the_kernel_running_and_the_chain_whole(
    host, notebook
):
    notebook.run("x = 1")
    first = host.do("checkpoint", notebook)["id"]
    notebook.run("y = list(range(10_000))")

    host.client.call("fill_disk", full=True)
    try:
        with pytest.raises(SpaceKernelsError, match="full"):
            host.do("suspend", notebook)
    finally:
        host.client.call("fill_disk", full=False)

    assert host.state(notebook) == "running"
    host.do("suspend", notebook)
    assert notebook.value("(x, sum(y))") == (1, 49_995_000)
    host.do("rollback", notebook, snapshot=first)
    assert notebook.value("(x, 'y' in globals())") == (1, False)
