"""Kernels that the released commit started carry on under today's code."""

import ast
import contextlib
import subprocess

import pytest

import space_kernels
from tests.support.cache import CACHE
from tests.support.host import SMALL, Host, running_host
from tests.support.notebook import Frontend
from tests.upgrade import released

# Left to `make test-all`, since a shallow clone or a source archive lacks that commit.
pytestmark = [pytest.mark.vm, pytest.mark.slow]

PROFILE = f"""
[profiles.online]
{SMALL}
pool = 0
checkpoint_every = "off"
allow = ["allowed.test"]
secrets.TOKEN = {{ hosts = ["allowed.test"] }}
"""
RELEASED_DAEMON = """
from space_kernels.daemon.main import run_daemon
from space_kernels.paths import Paths
run_daemon(Paths.from_environment(), ready=lambda: print("ready", flush=True))
"""
RELEASED_CLIENT = """
import sys, jupyter_client, space_kernels
from space_kernels.client import Client
for expression in sys.stdin:
    print(repr(eval(expression)), flush=True)
"""
WRITE = "x = {0}; open('/var/x', 'w').write('{0}'); print({0}, file=log)"
READ = "print(x, open('/var/x').read())"
CURL = '!curl -sS -H "Authorization: $TOKEN" https://allowed.test/'
WAITING_CELL = """
import os, time
print('a', flush=True)
while not os.path.exists('go'): time.sleep(0.05)
print('b')
"""


class UpgradedHost(Host):
    """Its daemon is the release's until `upgrade`."""

    is_upgraded = False

    def cached_data(self):
        """Today's daemon would sweep away the release's template at its first start."""
        return CACHE / f"{self.lane}-released"

    def released_python(self, code, **options):
        return self.python("-Pc", code, variables={"PYTHONPATH": released.install()}, **options)

    def spawn_daemon(self, **pipes):
        if self.is_upgraded:
            return super().spawn_daemon(**pipes)
        return self.released_python(RELEASED_DAEMON, **pipes)

    def upgrade(self, end_daemon):
        before = self.client.call("status")["revision"]
        end_daemon()
        self.daemon.wait()
        self.is_upgraded = True
        self.start_daemon()
        assert self.client.call("status")["revision"] != before


@pytest.fixture
def upgraded(request):
    with running_host(request.config.getoption("lane"), PROFILE, UpgradedHost) as host:
        try:
            yield host
        finally:
            print(log := host.paths.log.read_text())
        assert "Traceback" not in log


@pytest.fixture
def old(upgraded):
    """Gives the value of an expression, in a client process that has the release's code."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with upgraded.released_python(RELEASED_CLIENT, **pipes) as client:

        def evaluate(expression):
            print(expression, file=client.stdin, flush=True)
            answer = client.stdout.readline()
            assert answer, f"The old client failed at {expression}"
            return ast.literal_eval(answer)

        assert evaluate("space_kernels.__file__").startswith(str(released.SITE))
        try:
            yield evaluate
        finally:
            client.kill()


def test_a_kernel_that_the_release_suspended_is_resumed_forked_and_rolled_back(
    upgraded, old, tmp_path
):
    old(f"Client().call('secret_set', name='TOKEN', value={b'stored-token'.hex()!r})")
    kernel_id = old(f"(k := space_kernels.start('online', cwd={str(tmp_path)!r}, lasting=True)).id")
    first = "log = open('log', 'a', buffering=1); " + WRITE.format(1)
    assert old(f"k.run({first!r}).error") is None
    old("k.checkpoint('baseline').id")
    assert old(f"k.run({WRITE.format(2)!r}).error") is None
    old("k.suspend(), k.detach()")

    upgraded.upgrade(lambda: old("Client().stop_daemon()"))

    with space_kernels.attach(kernel_id) as kernel:
        assert kernel.state() == "suspended"
        (before_waking,) = kernel.fork()
        with before_waking:
            assert before_waking.run(READ).text == "2 2\n"
        assert kernel.run(READ).text == "2 2\n"
        assert kernel.run(CURL).text == "ok"
        assert upgraded.world.allowed.requests[-1].headers["Authorization"] == "stored-token"

        for name, call in {
            "exec": lambda: kernel.exec("true"),
            "files": lambda: kernel.files.list(),
            "restart": kernel.restart,
            "draft": lambda: kernel.fork(draft=True),
        }.items():
            with pytest.raises(space_kernels.NotPermitted, match=f"earlier release.*{name}"):
                call()

        assert not kernel.run(WRITE.format(3)).error
        assert (tmp_path / "log").read_text() == "1\n2\n3\n"
        undo = kernel.rollback("baseline")
        assert kernel.run(READ).text.endswith("1 1\n")
        kernel.rollback(undo)
        assert kernel.run(READ).text.endswith("3 3\n")


@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_a_running_cell_and_its_old_client_outlast_the_upgrade_of_the_daemon(
    upgraded, old, tmp_path, how
):
    manager = "(manager := jupyter_client.KernelManager(kernel_name='space-online'))"
    old(f"{manager}.start_kernel(cwd={str(tmp_path)!r})")
    kernel_id = old("manager.kernel_id")
    with contextlib.closing(Frontend(old("manager.get_connection_info()"))) as notebook:
        notebook.run("x = 41")
        vm = upgraded.describe(kernel_id)["pid"]
        request = notebook.submit(WAITING_CELL)
        notebook.wait_for_output("a")

        ends = {"killed": upgraded.daemon.kill, "stopped": lambda: old("Client().stop_daemon()")}
        upgraded.upgrade(ends[how])

        assert old("manager.is_alive()")
        described = upgraded.describe(kernel_id)
        assert (described["pid"] == vm, described["attached"]) == (how == "killed", True)
        notebook.wait_for("iopub_welcome")
        (tmp_path / "go").touch()
        result = notebook.finish(request)
        assert (result.stdout, result.error) == ("b\n", None)

        old("Client().call('suspend', kernel=manager.kernel_id)")
        assert upgraded.describe(kernel_id)["state"] == "suspended"
        assert notebook.value("x + 1") == 42

        request = notebook.submit("print('asleep', flush=True); time.sleep(999)")
        notebook.wait_for_output("asleep")
        old("manager.interrupt_kernel()")
        assert notebook.finish(request).error == "KeyboardInterrupt"

        old("manager.restart_kernel()")
        assert notebook.value("'x' in dir()") is False

    old("manager.shutdown_kernel()")
    assert upgraded.client.call("list") == []
