"""The kernelspec's `argv`, run as VS Code and other clients without provisioners run it."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import zmq
from jupyter_client import KernelManager
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import NoSuchKernel
from jupyter_client.provisioning import KernelProvisionerFactory

from space_kernels.base import files
from space_kernels.base.paths import Paths
from space_kernels.client.daemon import SOCKET_VARIABLE
from space_kernels.config import kernelspecs
from space_kernels.config.settings import Profile
from tests.support.argv import ArgvNotebook, argv_manager
from tests.support.cli import refusal
from tests.support.events import wait_for_exit
from tests.support.host import Host, running_host
from tests.support.notebook import PATIENCE, Frontend
from tests.support.system import as_uid, running_system

SLEEP = "import time; print('asleep', flush=True); time.sleep(600)"
no_vm = pytest.mark.lanes("process")


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:

        def launch(profile="small", env=None, **traits):
            if traits.get("transport") == "ipc":
                traits.setdefault("ip", str(tmp_path / "k"))
            options = {"cwd": str(tmp_path), "env": os.environ | (env or {})}
            notebook = ArgvNotebook(argv_manager(profile, **traits), **options)
            return stack.enter_context(contextlib.closing(notebook))

        yield launch


@contextlib.contextmanager
def until_stopped(host):
    """The block ends the only kernel, and this waits for the daemon to have cleared it away."""
    (kernel,) = host.client.call("list")
    with contextlib.closing(host.client.open("watch")) as news:
        news.result()
        yield
        while (line := news.line()).get("action") != "stopped" or line["kernel"] != kernel["id"]:
            pass
    wait_for_exit(kernel["pid"])


def command(profile, file):
    argv = kernelspecs.installed()[profile]["argv"]
    return [word.replace("{connection_file}", str(file)) for word in argv]


@pytest.mark.slow("firecracker")
@pytest.mark.parametrize(
    ("transport", "mode"),
    [("tcp", "signal"), pytest.param("ipc", "message", marks=pytest.mark.slow("qemu"))],
)
def test_a_kernel_runs_in_a_vm_and_is_interrupted_restarted_and_shut_down(
    host, launch, tmp_path, transport, mode
):
    notebook = launch(transport=transport, interrupt_mode=mode, env={"WANTED": "1", "NOT": "1"})
    manager = notebook.manager
    (first,) = host.client.call("list")
    seen = notebook.value("os.getcwd(), [*map(os.getenv, ('MODE', 'WANTED', 'NOT'))]", "import os")
    assert seen == (str(tmp_path), ["dev", "1", None])

    asking = notebook.submit("x = input()", allow_stdin=True)
    notebook.client.get_stdin_msg(timeout=PATIENCE)
    notebook.client.input("41")
    notebook.finish(asking)
    with contextlib.closing(Frontend(manager.get_connection_info())) as second:
        assert second.value("int(x) + 1") == 42
    with contextlib.closing(manager.connect_hb()) as heart:
        heart.send(b"ping")
        assert heart.poll(PATIENCE * 1000) and heart.recv() == b"ping"

    sleeping = notebook.submit(SLEEP)
    notebook.wait_for_output("asleep")
    manager.interrupt_kernel()
    assert notebook.finish(sleeping).error == "KeyboardInterrupt"
    assert notebook.value("x") == "41"

    manager.restart_kernel()
    notebook.wait_for("iopub_welcome")
    assert notebook.attempt("x").error == "NameError"
    assert [each["id"] == first["id"] for each in host.client.call("list")] == [False]

    assert notebook.control("shutdown_request", {"restart": False})["status"] == "ok"
    assert notebook.process.wait(PATIENCE) == 0
    assert host.leftovers() == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_it_has_the_clients_time_zone_and_wakes_from_a_suspend(host, launch):
    notebook = launch("python-pip", env={"TZ": "Asia/Tokyo"})
    notebook.run("import time; x = 42")
    (kernel,) = host.client.call("list")

    host.client.call("suspend", kernel=kernel["id"])

    assert notebook.value("x, time.strftime('%z')") == (42, "+0900")


@no_vm
def test_its_exit_is_the_kernels_and_the_cell_is_told(host, launch):
    notebook = launch()

    assert notebook.attempt("import os; os._exit(7)").error == "KernelDied"
    assert notebook.process.wait(PATIENCE) == 7
    assert host.leftovers() == []


@pytest.mark.slow("firecracker")
@pytest.mark.parametrize(
    "number",
    [pytest.param(signal.SIGTERM, marks=pytest.mark.slow("qemu")), signal.SIGKILL],
    ids=str,
)
def test_a_signal_that_ends_it_ends_a_busy_kernel_and_frees_the_addresses(host, launch, number):
    notebook = launch(transport="ipc")
    notebook.submit(SLEEP)
    notebook.wait_for_output("asleep")

    with until_stopped(host):
        notebook.process.send_signal(number)

    assert notebook.process.wait(PATIENCE) != 0
    assert launch(transport="ipc").value("6 * 7") == 42


@pytest.mark.slow("qemu", "firecracker")
def test_it_ends_with_a_parent_that_is_killed_and_takes_no_code_from_the_project(host, tmp_path):
    """As in VS Code: no JPY_PARENT_PID, none of the shell's variables, and a project's `.env`."""
    file, info = write_connection_file(str(tmp_path / "a b.json"), ip="127.0.0.1", key=b"key")
    for name in ("sitecustomize", "msgspec"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')")
    env = {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}
    editor = ["/bin/sh", "-c", '"$@" --debug & wait', "sh", *command("small", file)]

    with subprocess.Popen(editor, cwd=tmp_path, env=env) as parent:
        try:
            with contextlib.closing(Frontend(info)) as client:
                assert client.value("6 * 7") == 42
            (bridge,) = psutil.Process(parent.pid).children()
            with until_stopped(host):
                parent.kill()
        finally:
            parent.kill()

    wait_for_exit(bridge.pid)
    assert not (tmp_path / "ran").exists()


@no_vm
def test_a_client_that_reads_nothing_does_not_make_it_grow(host, launch):
    notebook = launch()
    bridge = psutil.Process(notebook.process.pid)
    before = bridge.memory_info().rss

    with zmq.Context() as context, context.socket(zmq.SUB) as deaf:
        deaf.rcvhwm, deaf.linger = 1, 0
        deaf.subscribe(b"")
        deaf.connect(f"tcp://127.0.0.1:{notebook.manager.iopub_port}")
        deaf.recv_multipart()
        flood = "for _ in range(14): display({'text/plain': 'x' * 2**20}, raw=True)"
        assert len(notebook.run(flood).of_type("display_data")) == 14

        assert bridge.memory_info().rss - before < 2**21


@no_vm
def test_an_install_is_told_that_a_restart_would_undo_it(host, launch, start):
    as_pip_does = "print('Successfully installed duckdb-1.1')"

    assert "a restart gives a new VM" in launch().run(as_pip_does).stderr
    assert start("small").run(as_pip_does).stderr == ""


@no_vm
@pytest.mark.parametrize(("transport", "ip"), [("tcp", "127.0.0.1"), ("ipc", "@space-test")])
def test_another_user_of_the_host_cannot_connect(host, launch, transport, ip):
    ip += str(os.getpid()) * (transport == "ipc")
    port = launch(transport=transport, ip=ip).manager.iopub_port
    family, address = socket.AF_INET, (ip, port)
    if transport == "ipc":
        family, address = socket.AF_UNIX, f"\0{ip[1:]}-{port}"

    def greeting():
        with socket.socket(family) as connection:
            connection.connect(address)
            return connection.recv(1)

    assert (greeting(), as_uid(1, greeting)) == (b"\xff", b"")


def test_a_cell_finishes_though_the_daemon_is_killed(launch, tmp_path):
    with running_host("process") as host:
        notebook = launch()
        cell = "print('in', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\nx = 42"
        running = notebook.submit("import os, time; " + cell)
        notebook.wait_for_output("in")

        with files.locked(host.paths.start_lock):  # or it would start a daemon with real VMs
            host.daemon.kill()
            host.daemon.wait()
            host.start_daemon()
        notebook.wait_for("iopub_welcome")
        (tmp_path / "go").touch()

        assert not notebook.finish(running).error
        assert notebook.value("x") == 42
        notebook.close()


def test_the_system_daemon_that_setup_used_is_used_and_no_other_in_its_place(launch, tmp_path):
    with running_system("process") as system:
        variables = system.user("root").variables
        assert system.cli("setup", env=system.env | variables).returncode == 0
        del variables[SOCKET_VARIABLE]

        with contextlib.closing(launch("python", env=variables)) as notebook:
            assert notebook.value("6 * 7") == 42
            assert [each["user"] for each in system.client.call("list")] == ["root"]

        system.stop_daemon()
        file, _ = write_connection_file(str(tmp_path / "k.json"), ip="127.0.0.1", key=b"key")
        done = system.run(*command("python", file), env=system.env | variables)
        assert "No system daemon answers" in refusal(done)


@no_vm
def test_an_unknown_profile_and_a_port_in_use_are_refused(host, tmp_path):
    file, info = write_connection_file(str(tmp_path / "k.json"), ip="127.0.0.1", key=b"key")

    done = host.run(sys.executable, "-m", "space_kernels.bridge.main", "smal", file)
    assert "Did you mean 'small'?" in refusal(done)
    with socket.create_server(("127.0.0.1", info["hb_port"])):
        assert "Cannot listen on port" in refusal(host.run(*command("small", file)))
    assert host.leftovers() == []


def test_doctor_reports_a_released_kernelspec_until_it_is_installed_again():
    with contextlib.closing(Host("process")) as host, host.activated():
        host.configure()
        file = kernelspecs.folder() / "space-small/kernel.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"argv": []}))
        file.with_name("start").unlink()
        assert "VS Code cannot start them" in host.cli("doctor").stdout

        kernelspecs.install(kernelspecs.installed())

        assert "VS Code" not in host.cli("doctor").stdout
        assert "Cannot read the connection file" in refusal(host.run(*command("small", "absent")))


def test_it_finds_the_config_that_setup_used_without_the_shells_variables(monkeypatch, tmp_path):
    for name in ("SPACE_KERNELS_HOME", "JUPYTER_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    for kind in ("CONFIG", "DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / f"it's {kind}"))
    # In place of the bridge, a Python that prints what it would see.
    python = tmp_path / "python"
    show = "from space_kernels.base.paths import Paths; print(Paths.from_environment())"
    python.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-c', show])}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    kernelspecs.install({"p": kernelspecs.kernelspec(Profile("p", "P"), "python", emulated=False)})

    seen = subprocess.check_output(command("p", "file"), env={"HOME": str(tmp_path)}, text=True)

    assert seen == f"{Paths.from_environment()}\n"


def test_a_jupyter_without_the_provisioner_starts_nothing(monkeypatch):
    factory = KernelProvisionerFactory.instance()
    monkeypatch.setattr(factory, "_check_availability", lambda name: name == "local-provisioner")
    with contextlib.closing(Host("process")) as host, host.activated():
        host.configure()

        with pytest.raises(NoSuchKernel):
            KernelManager(kernel_name="space-small").start_kernel()
