"""Two daemons, real VMs and a real S3 server."""

import contextlib
import signal

import psutil
import pytest

from space_kernels import SpaceKernelsError
from space_kernels.base.units import MIB
from tests.daemon.cluster.fleet import Fleet, Member, SystemMember
from tests.support.events import wait_for_exit
from tests.support.seaweed import Seaweed
from tests.support.system import User

# In the KVM test host a lease lasts minutes, and so does moving the image.
pytestmark = [pytest.mark.vm, pytest.mark.slow("firecracker"), pytest.mark.timeout(3600)]

# Each run of the kernel, on whichever host, leaves its mark in the shared workspace.
TICKER = """
import os, threading, time
def tick():
    while True:
        with open("ticks", "a") as file:
            file.write(where + "\\n")
        time.sleep(0.2)
where = "a"
threading.Thread(target=tick, daemon=True).start()
"""


@pytest.fixture(scope="module")
def server(host, tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed"), host.world.host.call) as server:
        yield server


@pytest.fixture
def fleet(host, server):
    """All use one store, so that the image is uploaded once."""
    with contextlib.ExitStack() as stack:

        def fleet(lease=15, kind=Member, bare=False):
            lease *= 8 if host.lane == "firecracker" else 1
            both = stack.enter_context(Fleet(host, server, "fleet", lease, kind, bare))
            return both.a, both.b

        yield fleet


def checkpoint_seen_by(other, holder, notebook):
    holder.do("checkpoint", notebook)
    holder.gate.until(lambda: notebook.id in other.listed())


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_a_kernel_moves_to_a_host_without_its_image_and_back(fleet, host, tmp_path):
    a, b = fleet(bare=True)
    a.client.call("secret_set", name="TOKEN", value=b"s3cr3t".hex())
    with a.start(tmp_path) as notebook:
        notebook.run("x = 41; open('/var/mark', 'w').write('on disk')")
        a.do("mark", notebook, labels={"path": "a.ipynb"})
        checkpoint_seen_by(b, a, notebook)
        assert b.listed()[notebook.id]["host"] == "a"
        with pytest.raises(SpaceKernelsError, match=r"stays on the host a\. It has a client"):
            b.do("resume", notebook)
        notebook.run("x += 1")
        a.client.call("drain")

    assert b.listed()[notebook.id]["labels"] == {"path": "a.ipynb"}
    with b.attach(notebook.id) as moved:
        result = moved.run("print(x, open('/var/mark').read()); x += 1")
        assert (result.stdout, result.stderr) == ("42 on disk\n", "")
        curl = '!curl -sS -H "Authorization: $TOKEN" https://allowed.test/ | tee page'
        assert moved.run(curl).stdout == (tmp_path / "page").read_text() == "ok"
        assert host.world.allowed.requests[-1].headers["Authorization"] == "s3cr3t"
        assert not list(b.paths.images.glob("*/*.disk"))

    with a.attach(notebook.id) as back:
        assert back.value("x") == 43
        assert b.listed()[notebook.id]["pid"] is None
        a.do("stop", notebook)
    a.gate.until(lambda: notebook.id not in b.listed())


def test_a_kill_during_the_upload_or_the_download_loses_nothing(fleet, tmp_path):
    a, b = fleet(bare=True)
    with a.start(tmp_path) as notebook:
        digest = notebook.value("hash(x)", "import os; x = os.urandom(30 << 20)")
        a.gate.after(10 * MIB, a.daemon.kill)
        a.do("suspend", notebook)
        a.daemon.wait()
    assert notebook.id not in b.listed()
    a.start_daemon()
    a.client.call("drain")

    b.gate.after(10 * MIB, b.daemon.kill)
    with pytest.raises(SpaceKernelsError):
        b.do("resume", notebook)
    b.daemon.wait()
    b.start_daemon()
    with b.attach(notebook.id) as moved:
        assert moved.value("hash(x)") == digest


def test_a_kernel_with_no_client_is_handed_over_in_the_middle_of_a_cell(fleet, tmp_path):
    a, b = fleet()
    with a.start(tmp_path) as notebook:
        checkpoint_seen_by(b, a, notebook)
        notebook.submit(
            "import os, time; print('in')\nwhile not os.path.exists('go'): time.sleep(.1)\nx = 1"
        )
        notebook.wait_for_output("in")
    a.gate.until(lambda: not a.describe(notebook.id)["attached"])

    with b.attach(notebook.id) as moved:
        assert a.describe(notebook.id)["pid"] is None
        b.do("resume", notebook)
        assert b.describe(notebook.id)["busy"]
        (tmp_path / "go").touch()
        assert moved.value("x") == 1
        assert not a.describe(notebook.id)["busy"]


def test_a_host_that_is_cut_off_stops_first_and_keeps_its_work_for_a_fork(fleet, tmp_path):
    a, b = fleet(lease=30)
    with a.start(tmp_path) as notebook:
        notebook.run(TICKER + "x = 'saved'")
        checkpoint_seen_by(b, a, notebook)
        a.gate.cut()
        notebook.run("x = 'only on a'; where = 'cut off'")

        with b.attach(notebook.id) as moved:
            assert a.state(notebook) == "paused"
            ticks = (tmp_path / "ticks").read_text().count("cut off")
            result = moved.run("print(x)")
            assert result.stdout == "saved\n"
            assert "Its host a stopped or was cut off" in result.stderr
            assert notebook.attempt("x").error == "KernelUnavailable"

            pid = a.describe(notebook.id)["pid"]
            a.gate.mend()
            wait_for_exit(pid)
            assert (tmp_path / "ticks").read_text().count("cut off") == ticks
            assert "stays on the host b" in notebook.attempt("x").reply["content"]["evalue"]

    a.gate.until(lambda: "left-on-a" in [each["name"] for each in b.do("snapshots", notebook)])
    [fork] = b.do("fork", notebook, snapshot="left-on-a")
    with b.connect(fork) as rescued:
        assert rescued.value("x") == "only on a"


def test_an_outage_pauses_a_kernel_and_loses_nothing(fleet, tmp_path):
    a, b = fleet(lease=30)
    with a.start(tmp_path) as notebook:
        checkpoint_seen_by(b, a, notebook)
        a.gate.cut(), b.gate.cut()
        cell = notebook.submit("import os, time\nwhile not os.path.exists('go'): time.sleep(.1)")
        notebook.wait_for_output("cannot reach the snapshot store")
        a.do("checkpoint", notebook, name="during")
        with a.start(tmp_path) as newcomer:
            newcomer.run("y = 2")
            a.do("suspend", newcomer)
        (tmp_path / "go").touch()

        a.gate.mend()
        assert not notebook.finish(cell).error
        notebook.run("x = 1")
        a.gate.cut()
        with pytest.raises(SpaceKernelsError, match="saved on this host, but others cannot"):
            a.client.call("drain")
    a.gate.mend(), b.gate.mend()

    with b.attach(notebook.id) as moved:
        assert moved.value("x") == 1
    assert "during" in [each["name"] for each in b.do("snapshots", notebook)]
    a.gate.until(lambda: newcomer.id in b.listed())
    with b.connect(newcomer.id) as moved:
        assert moved.value("y") == 2


def test_a_killed_daemons_vm_goes_on_only_once_its_lease_is_regained(fleet, tmp_path):
    a, b = fleet()
    with a.start(tmp_path) as notebook:
        checkpoint_seen_by(b, a, notebook)
        notebook.run("x = 'only in memory'")
        pid = a.describe(notebook.id)["pid"]
        a.kill()
        a.gate.cut()
        a.start_daemon()
        assert is_stopped(pid)
        a.gate.mend()
        assert notebook.value("x") == "only in memory"
        assert a.describe(notebook.id)["pid"] == pid

        a.gate.cut()
        a.do("checkpoint", notebook)
        a.kill()
        a.gate.mend()
        with b.attach(notebook.id) as moved:
            assert is_stopped(pid)
            assert moved.attempt("x").error == "NameError"
            a.start_daemon()
            wait_for_exit(pid)
            a.gate.until(lambda: a.describe(notebook.id).get("host") == "b")
    [fork] = a.do("fork", notebook, snapshot="left-on-a")
    with a.connect(fork) as rescued:
        assert rescued.value("x") == "only in memory"


def test_a_hung_daemons_vm_is_stopped_before_another_host_takes_over(fleet, tmp_path):
    a, b = fleet()
    with a.start(tmp_path) as notebook:
        notebook.run("x = 1")
        checkpoint_seen_by(b, a, notebook)
        pid = a.describe(notebook.id)["pid"]
        a.daemon.send_signal(signal.SIGSTOP)
        with contextlib.ExitStack() as stack:
            try:
                moved = stack.enter_context(b.attach(notebook.id))
                assert is_stopped(pid)
            finally:
                a.daemon.send_signal(signal.SIGCONT)
            wait_for_exit(pid)
            assert moved.value("x") == 1


def test_a_daemon_that_is_told_to_end_hands_its_kernels_back(fleet, tmp_path):
    a, b = fleet(lease=3600)
    with a.start(tmp_path) as notebook:
        notebook.run("x = 1")
        a.daemon.terminate()
        assert a.daemon.wait() == 0

    with b.attach(notebook.id) as moved:
        result = moved.run("print(x)")
        assert (result.stdout, result.stderr) == ("1\n", "")


def test_system_daemons_hand_over_each_users_own_kernels_and_share_the_image(fleet):
    a, b = fleet(kind=SystemMember, bare=True)
    kernels, uploaded = {}, {}
    for account in ("daemon", "bin"):
        before = a.gate.carried
        kernels[account] = User(a, account).start(lasting=True)
        kernels[account].run(f"owner = {account!r}")
        a.client.call("drain")
        uploaded[account] = a.gate.carried - before
    image = max(disk.stat().st_size for disk in a.paths.images.glob("*/root.disk"))
    assert uploaded["bin"] < image / 2

    for account, kernel in kernels.items():
        user = User(b, account)
        assert [each["id"] for each in user.call("list")] == [kernel.id]
        assert user.attach(kernel.id).value("owner") == account
    pinned = list(b.paths.data.glob("users/*/pinned/*/root.disk"))
    assert len(pinned) == 2
    assert pinned[0].samefile(pinned[1])
