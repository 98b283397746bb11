"""What people do in their first hour with a notebook."""

import base64
import contextlib
import shutil
import zipfile
from pathlib import Path

import cloudpickle
import joblib
import pytest
import tqdm

from tests.support.notebook import Notebook

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def guest(host, tmp_path_factory):
    root = tmp_path_factory.mktemp("environment")
    for package in (cloudpickle, joblib, tqdm):
        shutil.copytree(Path(package.__file__).parent, root / package.__name__)
    with contextlib.closing(Notebook("python", cwd=str(root))) as notebook:
        notebook.root = root
        yield notebook


@pytest.mark.slow("firecracker")
def test_a_plot_shows_inline(guest):
    (shown,) = guest.run("import matplotlib.pyplot as plt; plt.plot([1, 3]);").of_type(
        "display_data"
    )

    assert base64.b64decode(shown["content"]["data"]["image/png"]).startswith(b"\x89PNG")


@pytest.mark.slow("firecracker")
def test_a_slider_moves(guest):
    comm = guest.value("slider.model_id", "import ipywidgets; slider = ipywidgets.IntSlider()")
    update = {"method": "update", "state": {"value": 7}, "buffer_paths": []}

    guest.client.shell_channel.send(
        guest.client.session.msg("comm_msg", {"comm_id": comm, "data": update})
    )

    assert guest.value("slider.value") == 7


@pytest.mark.slow("firecracker")
def test_tqdm(guest):
    assert "3/3" in guest.run("from tqdm import tqdm\nfor _ in tqdm(range(3)): pass").stderr


def test_shell_commands_and_magics(guest):
    assert guest.run("!pwd").stdout.strip() == str(guest.root)
    assert guest.run("%%bash\necho $((6 * 7))").stdout == "42\n"
    assert (
        guest.run("!command -v pip").stdout.strip()
        == guest.value("sys.prefix", "import sys") + "/bin/pip"
    )


def test_an_interrupt_ends_a_shell_command(guest):
    request = guest.submit("!echo started; sleep 1000")
    guest.wait_for_output("started")

    guest.manager.interrupt_kernel()

    assert guest.finish(request).error is None
    assert guest.value("_exit_code") != 0


@pytest.mark.slow("firecracker")
def test_multiprocessing_and_joblib(guest):
    setup = "import multiprocessing, joblib\nforked = multiprocessing.Pool(2).map(abs, [-1, -2])"

    parallel = "joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(3))"
    assert guest.value(f"(forked, {parallel})", setup) == ([1, 2], [0, 1, 2])


@pytest.mark.slow("firecracker")
def test_a_subshell_answers_while_the_main_one_is_busy(guest):
    subshell = guest.control("create_subshell_request", {})["subshell_id"]
    guest.run("import threading; released = threading.Event()")
    waiting = guest.submit("released.wait()")

    request = guest.client.session.msg(
        "execute_request", {"code": "released.set()", "silent": False}
    )
    request["header"]["subshell_id"] = subshell
    guest.client.shell_channel.send(request)

    assert guest.finish(waiting).error is None


@pytest.mark.slow("firecracker")
def test_a_large_output_arrives_whole(guest):
    assert len(guest.run("print('x' * 10_000_000)").stdout) == 10_000_001


def test_a_cell_that_takes_every_cpu_can_be_interrupted(guest):
    code = (
        "import subprocess\n"
        "hogs = [subprocess.Popen(['sh', '-c', 'while :; do :; done']) for _ in range(6)]\n"
        "print('started', flush=True)\nwhile True: pass"
    )
    request = guest.submit(code)
    guest.wait_for_output("started")

    guest.manager.interrupt_kernel()

    assert guest.finish(request).error == "KeyboardInterrupt"
    assert guest.value("{hog.wait() for hog in hogs}") == {-2}


@pytest.mark.slow("firecracker")
def test_the_debugger_stops_at_a_breakpoint_in_a_workspace_file(start, tmp_path):
    (tmp_path / "lib.py").write_text("def double(x):\n    return 2 * x\n")
    notebook = start("small")

    def debug(command, **arguments):
        request = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
        reply = notebook.control("debug_request", request)
        assert reply["success"], reply
        return reply.get("body")

    debug("initialize", clientID="test", adapterID="test", pathFormat="path", linesStartAt1=True)
    debug("attach")
    debug("setBreakpoints", source={"path": str(tmp_path / "lib.py")}, breakpoints=[{"line": 2}])
    debug("configurationDone")
    request = notebook.submit("import lib; print(lib.double(21))")
    while (event := notebook.next_output()["content"]).get("event") != "stopped":
        pass

    thread = event["body"]["threadId"]
    assert debug("stackTrace", threadId=thread)["stackFrames"][0]["name"] == "double"
    debug("continue", threadId=thread)
    assert notebook.finish(request).stdout == "42\n"


def write_wheel(folder, name, version):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return path.name


@pytest.mark.slow("firecracker")
def test_pip_installs_survive_a_restart_replace_preloaded_packages_and_stay_in_one_kernel(
    start, tmp_path
):
    notebook = start()
    old = notebook.value("sys.modules['cycler'].__version__", "import sys")  # matplotlib brought it
    versions = {"cycler": "99.0", "kiwisolver": "98.0", "novel": "1.0"}
    wheels = [write_wheel(tmp_path, *each) for each in versions.items()]

    notebook.run(f"%pip install --no-index --no-deps {' '.join(wheels)}")
    assert notebook.value("novel.__version__", "import novel") == "1.0"
    assert notebook.value("cycler.__version__", "import cycler") == "99.0"
    for compiled in ("kiwisolver", "matplotlib.pyplot"):
        assert "`preload`" in notebook.attempt(f"import {compiled}").reply["content"]["evalue"]
    notebook.manager.restart_kernel(now=True)

    assert notebook.value(f"{{n: __import__(n).__version__ for n in {versions}}}") == versions
    other = start()
    assert other.attempt("import novel").error == "ModuleNotFoundError"
    assert other.value("cycler.__version__", "import cycler") == old


@pytest.mark.slow("firecracker")
def test_running_out_of_disk_or_memory_names_the_setting_and_leaves_a_kernel_that_restarts(start):
    notebook = start("small")

    full = notebook.attempt(
        "with open('/var/big', 'wb', 0) as f:\n    while True: f.write(bytes(2**22))"
    )
    assert "profiles.small.disk (now 128MiB)" in full.stderr
    assert "profiles.small.memory" in notebook.attempt("bytearray(2**40)").stderr
    killed = notebook.attempt("hoard = []\nwhile True: hoard.append(b'x' * 2**24)")
    assert killed.error == "KernelDied"
    assert "profiles.small.memory (now 384MiB)" in killed.stderr

    notebook.manager.restart_kernel(now=True)
    assert notebook.value("os.path.getsize('/var/big') > 2**26", "import os")
    notebook.run("os.remove('/var/big'); open('/var/small', 'w').write('x')")
