"""A real JupyterHub with its idle culler, two users and the system daemon, set up from deploy/."""

import json

import pytest

from tests.deploy import units
from tests.hub.hub import Hub, Login
from tests.support.machine import Machine

pytestmark = pytest.mark.native
START_HUB = units.command_of("jupyterhub.service")
# It prints nothing, so only being busy can count as activity.
WAIT_FOR_FILE = "import os, time\nprint('begun')\nwhile not os.path.exists('go'): time.sleep(0.5)"


def kernels_of(login):
    return [kernel["id"] for kernel in login.call("GET", "space-kernels/api/kernels")]


def work_and_be_culled(hub):
    """Returns each user's kernel."""
    bob, alice = Login(hub, "bob"), Login(hub, "alice")
    bobs, alices = bob.open("a.ipynb"), alice.open("a.ipynb")
    for login, page in ((alice, alices), (bob, bobs)):
        page.run(f"owner = {login.name!r}; open('mine', 'w').write(owner)")
        written = hub.machine.home(login.name) / "mine"
        assert (written.read_text(), written.stat().st_uid) == (
            login.name,
            written.parent.stat().st_uid,
        )
        assert kernels_of(login) == [page.id]
    assert bob.request("POST", f"space-kernels/api/kernels/{alices.id}/pause").status_code == 404
    assert alice.request("POST", "api/kernels", {"name": "python3"}).status_code == 403
    for route in ("api/terminals", "lsp/status"):
        assert alice.request("GET", route).status_code == 404

    bobs.submit(WAIT_FOR_FILE)
    bobs.wait_for_output("begun")
    bobs.close()
    alices.run("'Alice is active after Bob was last heard from.'")
    hub.start_culling()
    hub.wait_until_culled("alice")
    assert not hub.has_culled("bob")
    (hub.machine.home("bob") / "go").touch()
    hub.wait_until_culled("bob")
    hub.stop_culling()
    return {"alice": alices.id, "bob": bobs.id}


def wait_until_suspended(machine, audit_log, writer, kernels):
    for kernel in kernels.values():
        machine.wait_for(audit_log, f'"{kernel}", "event": "suspended"', writer=writer)


def find_variables_again(hub, kernels):
    for name, kernel in kernels.items():
        login = Login(hub, name)
        page = login.open("a.ipynb")
        assert (page.id, page.value("owner, open('mine').read()")) == (kernel, (name, name))
        assert kernels_of(login) == [kernel]


def test_on_one_host_users_find_their_variables_after_being_culled():
    with Machine() as machine:
        service = units.Service(machine)
        hub = Hub(machine, {"alice": 1001, "bob": 1002}, START_HUB)

        kernels = work_and_be_culled(hub)

        wait_until_suspended(machine, service.state / "state/audit.log", service.process, kernels)
        as_bob = {"user": "bob", "env": {"SPACE_KERNELS_SOCKET": "/run/space-kernels/daemon.sock"}}
        listed = json.loads(machine.run("space-kernels", "ps", "--json", **as_bob).stdout)
        assert [(each["id"], each["state"]) for each in listed] == [(kernels["bob"], "suspended")]
        find_variables_again(hub, kernels)
        assert "Traceback" not in machine.log("daemon").read_text()
