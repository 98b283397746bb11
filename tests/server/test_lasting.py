"""A notebook's variables outlast its server."""

import contextlib
import signal

import pytest

from tests.server.support import (
    HELD_UNTIL_GO,
    PROBE,
    SMALL,
    Events,
    kernel_ids,
    plant_kernelspec,
    until_the_daemon_reports,
)
from tests.support.events import wait_for_exit
from tests.support.host import SMALL as SMALL_SHAPE
from tests.support.server import API, Page

pytestmark = pytest.mark.slow("firecracker")
OWN_MANAGERS = """
from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from jupyter_server.services.sessions.sessionmanager import SessionManager

class Kernels(AsyncMappingKernelManager):
    def kernel_model(self, kernel_id):
        return super().kernel_model(kernel_id) | {"site": "ours"}

class Sessions(SessionManager):
    def get_kernel_env(self, path, name=None):
        return super().get_kernel_env(path, name) | {"WANTED": "ours"}

c.ServerApp.kernel_manager_class = Kernels
c.ServerApp.session_manager_class = Sessions
c.AsyncMappingKernelManager.use_pending_kernels = True
c.SessionManager.database_filepath = "sessions.db"
"""


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def rename(server, old, new):
    server.call("PATCH", f"api/contents/{old}", {"path": new})


def test_variables_and_sessions_outlast_a_server_that_is_killed(server):
    page = server.open("a.ipynb", SMALL)
    page.run("x = 41")
    console = {"path": "console-1", "name": "Console 1", "type": "console"}
    server.call("POST", "api/sessions", console | {"kernel": {"id": page.id}})

    def sessions():
        return [s | {"kernel": s["kernel"]["id"]} for s in server.sessions().values()]

    before = sessions()
    server.kill()
    server.start()

    assert sessions() == before
    assert server.open("a.ipynb").value("x") == 41
    assert "Traceback" not in server.log


@pytest.mark.slow("qemu", "firecracker")
def test_restart_and_shut_down_mean_what_they_say_after_a_server_restart(server, host):
    server.open("a.ipynb", SMALL).run("x = 41")
    server.restart()
    page = server.open("a.ipynb")

    server.call("POST", f"api/kernels/{page.id}/restart")
    assert page.attempt("x").error == "NameError"
    page.run("y = 1")
    server.restart()
    assert server.open("a.ipynb").value("y, 'x' in dir()") == (1, False)

    server.call("DELETE", f"api/sessions/{page.session_id}")
    assert page.id not in kernel_ids(host)
    assert not server.sessions()


@pytest.mark.slow("qemu")
def test_a_kernel_follows_its_notebook_and_its_folder_through_renames(server):
    server.open("old/a.ipynb", SMALL).run("x = 41")

    rename(server, "old/a.ipynb", "old/b ü.ipynb")
    rename(server, "old", "new")
    server.restart()

    assert [(path, s["name"]) for path, s in server.sessions().items()] == [
        ("new/b ü.ipynb", "b ü.ipynb")
    ]
    assert server.open("new/b ü.ipynb").value("x") == 41


@pytest.mark.vm
def test_files_are_written_to_the_renamed_folder_even_after_restarts(server, tmp_path):
    page = server.open("old/a.ipynb", SMALL)

    rename(server, "old", "new")
    page.run("open('first', 'w').close()")
    server.restart()
    page = server.open("new/a.ipynb")
    server.call("POST", f"api/kernels/{page.id}/restart")
    page.run("open('second', 'w').close()")

    assert {"first", "second"} <= {each.name for each in (tmp_path / "new").iterdir()}


@pytest.mark.slow("qemu")
def test_two_servers_on_one_folder_keep_their_own_kernels_until_one_leaves(serve):
    first, second = serve(), serve()
    first.open("a.ipynb", SMALL).run("x = 'a'")
    first.open("both.ipynb", SMALL).run("x = 'first'")
    second.open("both.ipynb", SMALL).run("x = 'second'")
    assert set(second.sessions()) == {"both.ipynb"}

    first.stop()
    assert second.open("a.ipynb").value("x") == "a"
    assert second.open("both.ipynb").value("x") == "second"
    second.call("DELETE", f"api/sessions/{second.sessions()['both.ipynb']['id']}")
    assert set(second.sessions()) == {"a.ipynb"}

    first.start()
    assert set(first.sessions()) == {"both.ipynb"}
    assert first.open("both.ipynb").value("x") == "first"


@pytest.mark.slow("qemu")
def test_another_folder_or_another_named_server_leaves_a_kernel_alone(serve, tmp_path):
    server = serve()
    server.open("sub/a.ipynb", SMALL)
    server.stop()

    assert not serve(root=tmp_path / "sub").sessions()
    assert not serve(env={"JUPYTERHUB_SERVER_NAME": "other"}).sessions()
    assert set(serve().sessions()) == {"sub/a.ipynb"}


@pytest.mark.slow("qemu")
def test_local_kernels_and_kernels_with_no_session_end_with_the_server(server, host):
    pid = server.open("local.ipynb", "python3").value("os.getpid()", "import os")
    bare = server.call("POST", "api/kernels", {"name": SMALL, "path": ""})["id"]
    assert [each["id"] for each in server.call("GET", API + "kernels")] == [bare]

    with until_the_daemon_reports(host, bare, "stopped"):
        server.restart()

    wait_for_exit(pid)
    assert server.call("GET", "api/kernels") == []


@pytest.mark.slow("qemu")
def test_a_kernel_that_jupyter_starts_afresh_lasts_too(server, host):
    page = server.open("a.ipynb", SMALL)
    server.restart()
    server.sessions()
    events = Events(server)

    host.do("stop", page)
    events.wait_for(page.id, "started")
    Page(server, page.id).run("x = 41")
    server.restart()

    assert server.open("a.ipynb").value("x") == 41


@pytest.mark.slow("qemu")
def test_a_kernel_whose_kernelspec_is_gone_is_kept_and_named_in_the_log(serve, host):
    with host.also(f"[profiles.brief]\n{SMALL_SHAPE}pool = 0\n"):
        server = serve()
        page = server.open("a.ipynb", "space-brief")
        server.stop()
    server.start()

    assert not server.sessions()
    assert page.id in kernel_ids(host)
    assert f"Kernel {page.id} is left where it is. The kernelspec 'space-brief'" in server.log


@pytest.mark.slow("qemu")
def test_a_start_that_fails_says_why_and_the_server_can_still_stop(serve, tmp_path):
    stanza = {"provisioner_name": "space-provisioner", "config": {"profile": "absent"}}
    plant_kernelspec(tmp_path, "absent", metadata={"kernel_provisioner": stanza})
    server = serve(env={"JUPYTER_PATH": str(tmp_path)})

    model = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": "absent"}}
    answer = server.request("POST", "api/sessions", model)

    assert answer.status_code == 500 and "absent" in answer.json()["message"]
    server.stop()


@pytest.mark.slow("qemu")
def test_the_administrators_own_managers_still_serve(serve):
    server = serve(OWN_MANAGERS)
    server.open("a.ipynb", SMALL).run("import os; x = os.environ['WANTED']")

    server.restart()

    assert [each["kernel"]["site"] for each in server.call("GET", "api/sessions")] == ["ours"]
    assert server.open("a.ipynb").value("x") == "ours"


@pytest.mark.slow("qemu")
def test_a_new_server_joins_a_cell_that_still_runs_and_counts_it_as_activity(server, tmp_path):
    page = server.open("a.ipynb", SMALL)
    page.submit(HELD_UNTIL_GO + "print(x)")
    page.wait_for_output("begun")

    server.restart()
    page = server.open("a.ipynb")

    def last_activity():
        return server.call("GET", "api/status")["last_activity"]

    assert server.sessions()["a.ipynb"]["kernel"]["execution_state"] == "busy"
    assert last_activity() < last_activity()
    (tmp_path / "go").touch()
    page.wait_for_output("finished")
    assert page.value("x") == "finished"


@pytest.mark.vm
def test_a_cell_runs_to_its_end_without_a_server_and_the_kernel_then_suspends(
    server, host, tmp_path
):
    page = server.open("a.ipynb", SMALL)
    page.submit(HELD_UNTIL_GO)
    page.wait_for_output("begun")

    server.stop()
    assert host.state(page) == "running"
    with until_the_daemon_reports(host, page.id, "suspended"):
        (tmp_path / "go").touch()

    assert server.start().open("a.ipynb").value("x") == "finished"


@pytest.mark.vm
def test_a_server_keeps_its_kernel_when_the_daemon_restarts_beside_another_server(serve, host):
    first, second = serve(), serve()
    page = first.open("a.ipynb", SMALL)
    page.run("x = 41")

    with frozen(first):  # or its provisioner would start a daemon of its own
        host.stop_daemon()
        host.start_daemon()
        assert not host.describe(page.id)["attached"]
        assert not second.sessions()

    assert page.value("x") == 41
    first.sessions()
    events = Events(first)
    host.do("pause", page)
    events.wait_for(page.id, "paused")


@pytest.mark.vm
def test_culling_suspends_and_a_suspended_kernel_lets_an_idle_server_stop(serve, host):
    server = serve(PROBE + "c.MappingKernelManager.cull_connected = True")
    page, events = server.open("a.ipynb", SMALL), Events(server)
    page.run("x = 41")
    server.open("local.ipynb", "python3").run("pass")
    server.call("POST", "probe/cull")
    events.wait_for(page.id, "suspended")

    assert set(server.sessions()) == {"a.ipynb"}
    assert server.call("POST", "probe/idle") == {"stops": True}
    assert page.value("x") == 41
    events.wait_for(page.id, "resumed")
    assert server.call("POST", "probe/idle") == {"stops": False}
