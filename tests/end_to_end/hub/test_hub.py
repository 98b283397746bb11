"""A real JupyterHub with its idle culler, two users and the system daemon, set up from deploy/."""

import json
import tomllib
from urllib.parse import urljoin

import pytest
import yaml

from tests.deploy import units
from tests.deploy.chart import HUB_VALUES
from tests.deploy.node import Cluster, Pod
from tests.end_to_end.browser import hostile_page
from tests.end_to_end.hub.hub import Hub, Login
from tests.support.machine import SMALL_PROFILES, Machine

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
    pages, logins = {}, {}
    for name, kernel in kernels.items():
        login = logins[name] = Login(hub, name)
        page = pages[name] = login.open("a.ipynb")
        assert (page.id, page.value("owner, open('mine').read()")) == (kernel, (name, name))
        assert kernels_of(login) == [kernel]
    return pages, logins


def open_a_port(alice, bob, kernel):
    kernel.run(hostile_page.SERVE)
    opened = alice.call("POST", f"space-kernels/api/kernels/{kernel.id}/ports", {"port": 8050})
    assert bob._send("GET", opened["page"]).status_code in (403, 404)
    with alice.browser() as lab:
        tab = lab.context.new_page()
        tab.goto(urljoin(alice.url, opened["page"]))
        frame = hostile_page.guest_frame(tab)
        hostile_page.check_confined(frame, alice.url, lambda: kernel.value("str(heard)"))


def keep_a_secret(machine, alice, bob):
    def stored(login):
        return [each["name"] for each in login.call("GET", "space-kernels/api/secrets")]

    alice.call("PUT", "space-kernels/api/secrets/HERS", {"value": "s3cr3t"})
    assert (stored(alice), stored(bob)) == (["HERS"], [])
    assert bob.request("DELETE", "space-kernels/api/secrets/HERS").status_code == 404
    alice.call("DELETE", "space-kernels/api/secrets/HERS")
    assert stored(alice) == []
    logs = [*machine.folder.glob("*.log"), *machine.folder.glob("*/state/*.log")]
    assert "audit.log" in [log.name for log in logs]
    for form in ("s3cr3t", b"s3cr3t".hex()):
        assert not [log for log in logs if form in log.read_text()]


def test_on_one_host_users_find_their_variables_after_being_culled():
    with Machine() as machine:
        service = units.Service(machine)
        hub = Hub(machine, {"alice": 1001, "bob": 1002}, START_HUB)

        kernels = work_and_be_culled(hub)

        wait_until_suspended(machine, service.state / "state/audit.log", service.process, kernels)
        as_bob = {"user": "bob", "env": {"SPACE_KERNELS_SOCKET": "/run/space-kernels/daemon.sock"}}
        listed = json.loads(machine.run("space-kernels", "ps", "--json", **as_bob).stdout)
        assert [(each["id"], each["state"]) for each in listed] == [(kernels["bob"], "suspended")]
        pages, logins = find_variables_again(hub, kernels)
        open_a_port(logins["alice"], logins["bob"], pages["alice"])
        keep_a_secret(machine, logins["alice"], logins["bob"])

        service.stop()  # as for an upgrade, with the notebooks open
        service.start()
        assert pages["alice"].value("owner, open('mine').read()") == ("alice", "alice")
        assert "Traceback" not in machine.log("daemon").read_text()


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_known_by_their_hub_tokens_users_find_their_variables_on_another_node():
    """As in pods, they have one uid, and the daemon sees neither their files nor processes."""
    values = yaml.safe_load(HUB_VALUES.read_text())
    config = f"""
c.Spawner.args, c.Spawner.cmd = [], {values["singleuser"]["cmd"]}
c.Spawner.environment = {values["singleuser"]["extraEnv"]} | dict(JUPYTERHUB_ACTIVITY_INTERVAL="1")
c.JupyterHub.load_groups = dict(staff=dict(users=["alice"]))
"""
    read_only = 'mount --bind -o ro /run/space-kernels /run/space-kernels && exec "$@"'
    with Machine() as machine:
        profiles = tomllib.loads(SMALL_PROFILES)["profiles"]
        profiles["python-pip"]["groups"] = ["staff"]
        cluster = Cluster(machine, profiles=profiles)
        pod = Pod(cluster, "node-a")
        start_hub = ["unshare", "--mount", "sh", "-c", read_only, "sh", *START_HUB]
        hub = Hub(machine, {"alice": 1000, "bob": 1000}, start_hub, config)

        kernels = work_and_be_culled(hub)

        wait_until_suspended(machine, pod.log, pod.process, kernels)
        assert pod.terminate() == 0
        Pod(cluster, "node-b")
        find_variables_again(hub, kernels)
        for name, offered in (("alice", True), ("bob", False)):
            specs = Login(hub, name).call("GET", "api/kernelspecs")["kernelspecs"]
            assert ("space-python-pip" in specs) == offered
