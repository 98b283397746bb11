"""A user's files on a system daemon, from a client that has its own uid and mount namespace."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from space_kernels.client.daemon import SOCKET_VARIABLE
from tests.support.cache import REPOSITORY
from tests.support.events import wait_in_folder
from tests.support.system import file_servers, kill_file_servers

UID = 1  # `daemon`, which is also `ada`


class Visitor:
    def __init__(self, system, home):
        self.home, self._system = home, system
        socket = str(system.paths.public_socket)
        installed = {"PYTHONPATH": os.getenv("PYTHONPATH", "")}  # as in the KVM test host
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.end_to_end.system.visitor", str(UID), self.home],
            cwd=REPOSITORY,
            env={"HOME": str(self.home), "PATH": os.defpath, SOCKET_VARIABLE: socket, **installed},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, expression):
        print(json.dumps(expression), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def kill(self):
        with self.process:
            self.process.kill()

    def close(self):
        self.kill()
        kill_file_servers(self._system)


@pytest.fixture
def visit(system, ada):
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield lambda: stack.enter_context(contextlib.closing(Visitor(system, home)))


@pytest.mark.lanes("process")
def test_a_client_keeps_one_file_server_with_its_own_uid_which_outlives_it(system, visit):
    visitor = visit()
    visitor("(first := Notebook('python'), Notebook('python'))")
    (file_server,) = file_servers(system)
    assert file_server.uids().real == UID

    kill_file_servers(system)
    assert visitor("first.manager.is_alive()")
    (file_server,) = file_servers(system)

    system.daemon.kill()  # the plain agent cannot be suspended
    system.daemon.wait()
    system.start_daemon()
    assert visitor("Notebook('python').value('6 * 7')") == 42
    visitor.kill()
    assert file_servers(system) == [file_server]


@pytest.mark.lanes("process")
def test_a_kernel_follows_a_rename_in_its_own_server_only(visit):
    visitor = visit()
    (visitor.home / "old/sub").mkdir(parents=True)  # the plain agent has no mount
    visitor("os.makedirs('old/sub'), (kernel := Notebook('python', cwd='old'))")
    moved = (
        "Client().call('moved', old=os.path.abspath('old'), new=os.path.abspath('new'), porter={})"
    )

    visitor(moved.format("'another server/digest'"))  # which has no `new` to serve
    visitor("os.rename('old', 'new')")
    visitor(moved.format("Client().file_server_name"))

    visitor("kernel.manager.restart_kernel(now=True, cwd='new/sub')")
    assert visitor("kernel.value('os.getcwd()', 'import os')") == f"{visitor.home}/old/sub"


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_cell_has_the_users_files_and_rights_and_outlasts_the_server_and_its_container(
    system, ada, visit
):
    visitor = visit()
    kernel = visitor("(kernel := Notebook('python', space={'lasting': True})).id")
    (file_server,) = file_servers(system)
    inside = Path(f"/proc/{file_server.pid}/root{visitor.home}")

    assert visitor("kernel.attempt('open(\"roots\").read()').error") == "PermissionError"
    (locked := visitor.home.with_name(visitor.home.name + "-locked")).mkdir(0o700)
    try:
        assert "ermission denied" in visitor(f"refusal_to_share(kernel, {str(locked)!r})")
    finally:
        locked.rmdir()
    cell = (
        "import os, time\n"
        "for step in ('second', 'third'):\n"
        "    print(step, flush=True)\n"
        "    while not os.path.exists(step): time.sleep(0.05)\n"
        "    open(f'after {step}', 'w').close()"
    )
    visitor(f"kernel.submit({cell!r}), kernel.wait_for_output('second')")
    visitor.kill()
    (inside / "second").touch()
    wait_in_folder(inside, (inside / "after second").exists)
    assert (inside / "after second").stat().st_uid == UID
    assert list(visitor.home.iterdir()) == []

    with contextlib.closing(ada.open("watch")) as news:
        news.result()
        kill_file_servers(system)
        while (line := news.poll()) is None or line["action"] != "suspended":
            assert not news.ended
            if line is None:
                asyncio.run(news.readable())

    visitor = visit()
    visitor("Path('third').touch()")
    visitor(f"(kernel := Notebook('python', kernel_id={kernel!r}, space={{'attach': True}}))")
    assert visitor("kernel.value('os.path.exists(\"after third\")')")
