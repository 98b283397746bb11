"""Interrupts, restarts and ends, and what each leaves behind."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest
from jupyter_client import AsyncKernelManager

from space_kernels import SpaceKernelsError
from tests.support.events import wait_for_exit, wait_in_folder
from tests.support.host import SMALL
from tests.support.notebook import PATIENCE


def test_an_interrupt_stops_the_cell_and_keeps_variables(notebook):
    notebook.run("import time; x = 41")
    for code in ("while True: pass", "time.sleep(1000)", "while True: print('flood' * 1000)"):
        request = notebook.submit(f"print('started', flush=True)\n{code}")
        notebook.wait_for_output("started")

        notebook.manager.interrupt_kernel()

        assert notebook.finish(request).error == "KeyboardInterrupt"
    assert notebook.value("x + 1") == 42


@pytest.mark.parametrize("now", [False, True])
@pytest.mark.slow("firecracker")
def test_a_restart_gives_a_new_python_and_keeps_the_disk_addresses_and_key(start, now):
    notebook = start("small")
    info = notebook.manager.get_connection_info()
    first = notebook.run("import os; x = 1; open(os.path.expanduser('~/kept'), 'w').write('yes')")

    notebook.manager.restart_kernel(now=now)

    second = notebook.run(
        "import os; print('x' in globals(), open(os.path.expanduser('~/kept')).read())"
    )
    assert (second.stdout, second.reply["content"]["execution_count"]) == ("False yes\n", 1)
    assert second.reply["header"]["session"] != first.reply["header"]["session"]
    assert notebook.manager.get_connection_info() == info
    assert all(os.path.exists(f"{info['ip']}-{port}") for port in range(1, 6))


def test_a_kernel_that_dies_answers_its_cell_and_reports_its_status(notebook):
    result = notebook.attempt("import os; os._exit(7)")

    assert result.error == "KernelDied"
    assert asyncio.run(notebook.manager.provisioner.wait()) == 7


@pytest.mark.vm
def test_a_kernel_whose_vm_is_killed_restarts_in_a_new_one(host, notebook):
    request = notebook.submit("print('started', flush=True); import time; time.sleep(1000)")
    notebook.wait_for_output("started")

    os.kill(host.describe(notebook.id)["pid"], signal.SIGKILL)

    assert "The VM stopped" in notebook.finish(request).reply["content"]["evalue"]
    notebook.manager.restart_kernel(now=True)
    assert notebook.value("1 + 1") == 2


@pytest.mark.parametrize("now", [False, True])
def test_a_shutdown_leaves_nothing(host, notebook, now):
    assert host.leftovers()

    notebook.manager.shutdown_kernel(now=now)

    assert host.leftovers() == []


@pytest.mark.slow("qemu", "firecracker")
def test_a_failed_launch_says_why_and_leaves_nothing(host, start):
    broken = SMALL.replace("preload = []", 'preload = ["no_such_module"]')
    with (
        host.also(f"[profiles.broken]\n{broken}pool = 0\n"),
        pytest.raises(SpaceKernelsError) as caught,
    ):
        start("broken")

    assert "No module named 'no_such_module'" in caught.value.cause
    assert "profiles.broken.preload" in caught.value.fix
    assert host.leftovers() == []


CLIENT = """
import os, sys
from jupyter_client import KernelManager
manager = KernelManager(kernel_name="space-python")
manager.start_kernel()
if os.fork():
    print(manager.kernel_id, flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.slow("firecracker")
def test_a_client_killed_with_sigkill_leaves_nothing_even_if_its_fork_lives(host, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", CLIENT], cwd=tmp_path, text=True, **pipes
    ) as client:
        vm = host.describe(client.stdout.readline().strip())["pid"]

        client.kill()

        wait_for_exit(vm)
        wait_in_folder(host.paths.sockets, lambda: not list(host.paths.sockets.glob("*/")))
        assert host.leftovers() == []


@pytest.mark.slow("qemu", "firecracker")
def test_async_managers_start_kernels_side_by_side(host, tmp_path):
    async def use(number):
        manager = AsyncKernelManager(kernel_name="space-python")
        await manager.start_kernel(cwd=str(tmp_path))
        client = manager.client()
        client.start_channels()
        reply = await client.execute(
            "", user_expressions={"n": f"{number} * 2"}, reply=True, timeout=PATIENCE
        )
        client.stop_channels()
        await manager.shutdown_kernel(now=True)
        return reply["content"]["user_expressions"]["n"]["data"]["text/plain"]

    async def all_three():
        return await asyncio.gather(*map(use, range(3)))

    assert asyncio.run(all_three()) == ["0", "2", "4"]
    assert host.leftovers() == []


def test_a_start_takes_from_the_pool_which_then_refills(host, start):
    host.client.call("prepare", profile="python")
    (pooled,) = host.client.call("status")["pools"]["python"]["pids"]
    folders = set(host.paths.vms.iterdir())

    notebook = start()

    assert host.describe(notebook.id)["pid"] == pooled
    wait_in_folder(host.paths.vms, lambda: set(host.paths.vms.iterdir()) - folders)


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_pool_miss_restores_and_does_not_boot(start):
    boot = "open('/proc/1/stat').read().split()[21], psutil.Process().pid, id(get_ipython())"

    assert start("small").value(f"({boot})", "import psutil") == start("small").value(
        f"({boot})", "import psutil"
    )
