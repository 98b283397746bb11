"""Every answer in this file is also held to openapi.yaml."""

import contextlib
import json
import re
from pathlib import Path

import nbformat
import pytest
import yaml
from openapi_core import OpenAPI
from openapi_core.contrib.requests import RequestsOpenAPIRequest, RequestsOpenAPIResponse

from space_kernels.egress.secret_store import SecretStore
from space_kernels.server import handlers
from space_kernels.snapshots.keys import open_key
from tests.server.support import SMALL, Events, kernel_ids, metric, stop_kernels_of
from tests.support.events import poll_until
from tests.support.host import SMALL as SMALL_SHAPE
from tests.support.notebook import Frontend
from tests.support.server import API, Server

pytestmark = pytest.mark.slow("firecracker")
DESCRIPTION = yaml.safe_load(Path(handlers.__file__).with_name("openapi.yaml").read_text())
OPERATIONS = [
    (method.upper(), path[1:])
    for path, item in DESCRIPTION["paths"].items()
    for method in sorted(item.keys() - {"parameters"})
]
AUTHORIZER = """
from jupyter_server.auth import Authorizer

class RefusesWhatTheTestNames(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return handler.request.headers.get("Refuse") != f"{action} {resource}"

c.ServerApp.authorizer_class = RefusesWhatTheTestNames
"""


def closed(node):
    """The description lets answers gain fields. Here a field that it lacks is a fault."""
    if not isinstance(node, dict):
        return node
    strict = {"additionalProperties": False} if "properties" in node else {}
    return {key: closed(value) for key, value in node.items()} | strict


@pytest.fixture(scope="module")
def server(host, tmp_path_factory):
    root = tmp_path_factory.mktemp("rest")
    with Server(host.env, root, AUTHORIZER, base_url="/user/a/") as server:
        yield server
        assert "Traceback" not in server.log
    stop_kernels_of(host, root)


@pytest.fixture(scope="module")
def api(server):
    description = closed(DESCRIPTION) | {"servers": [{"url": server.url + API.rstrip("/")}]}
    description["components"]["schemas"]["Error"]["properties"]["reason"] = {}  # Jupyter's own
    openapi = OpenAPI.from_dict(description)

    def api(method, path, body=None, status=200, **options):
        response = server.request(method, API + path, body, **options)
        assert response.status_code == status, response.text
        request = RequestsOpenAPIRequest(response.request)
        if response.ok:
            openapi.validate_request(request)
        openapi.validate_response(request, RequestsOpenAPIResponse(response))
        return (
            yaml.safe_load(response.text)
            if path.endswith("yaml")
            else json.loads(response.text or "0")
        )

    return api


@pytest.fixture(scope="module")
def page(server):
    return server.open("work/a.ipynb", SMALL)


@pytest.fixture
def kernel(page):
    return f"kernels/{page.id}"


def test_the_description_is_served_and_has_exactly_the_routes_that_exist(api):
    routes = {
        (method, pattern.replace("([^/]+)", "{}").replace("\\", ""))
        for pattern, route in handlers.ROUTES.items()
        for method in route.SUPPORTED_METHODS
        if method.lower() in vars(route)
    }
    spelled_out = {
        (method, re.sub(r"\(.*\)", choice, path))
        for method, path in routes
        for choice in "".join(re.findall(r"\((.*)\)", path)).split("|")
    }

    assert spelled_out == {(method, re.sub(r"{\w+}", "{}", path)) for method, path in OPERATIONS}
    assert api("GET", "openapi.yaml") == DESCRIPTION


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_every_route_refuses_a_caller_with_no_token_or_no_right(api, page, method, path):
    path = path.format(id=page.id, name="TOKEN", snapshot="any", run="any")
    # With a matching pair, it is authentication that refuses and not the check for forgery.
    no_forgery = {"Cookie": "_xsrf=ab", "X-XSRFToken": "ab"}
    action = "read" if method == "GET" else "write"

    for headers in (no_forgery, no_forgery | {"Authorization": "token wrong"}):
        assert api(method, path, status=403, token=False, headers=headers)["message"] == "Forbidden"
    refusal = api(method, path, status=403, headers={"Refuse": f"{action} kernels"})
    assert f"not authorized to {action}" in refusal["message"]


@pytest.mark.parametrize("right", ["read contents", "write contents", "write sessions"])
def test_a_fork_needs_the_rights_to_files_and_sessions_too(api, kernel, right):
    api("POST", f"{kernel}/fork", status=403, headers={"Refuse": right})


def test_sharing_needs_the_rights_to_files_and_starts_from_the_servers_root(api, server, kernel):
    (data := server.root / "data").mkdir()
    for right in ("read contents", "write contents"):
        api("POST", f"{kernel}/folders", {"folder": "data"}, 403, headers={"Refuse": right})

    assert api("POST", f"{kernel}/folders", {"folder": "data"}) == {"path": str(data)}
    assert [(each["path"], each["write"]) for each in api("GET", f"{kernel}/folders")] == [
        (str(server.root / "work"), True),
        (str(data), False),
    ]


def test_a_command_runs_in_the_kernels_folder(api, server, kernel):
    command = {"command": "cat; pwd >&2; exit 3", "input": "é"}
    api("POST", f"{kernel}/exec", command, 403, headers={"Refuse": "execute kernels"})

    done = api("POST", f"{kernel}/exec", command)

    assert (done["exit_code"], done["stdout"], done["stderr"]) == (3, "é", f"{server.root}/work\n")
    for wrong in ({"command": []}, {"command": "true", "cwd": "missing"}, {}):
        api("POST", f"{kernel}/exec", wrong, 400)


def test_a_terminal_needs_a_login_the_right_to_run_code_and_a_kernel_of_this_server(server, page):
    path = f"space-kernels/terminals/{page.id}"

    assert server.request("GET", path, token=False, headers={"Cookie": "a=b"}).status_code == 403
    assert server.request("GET", path, headers={"Refuse": "execute kernels"}).status_code == 403
    assert server.request("GET", path[:-1]).status_code == 404


def test_a_kernel_is_called_by_its_notebook(host, server, page):
    poll_until(lambda: "work/a.ipynb" in host.cli("ps", cwd=server.root).stdout.split())

    for folder, path in ((server.root / "work", "./a.ipynb"), (host.home, "work/a.ipynb")):
        done = host.cli("exec", path, "pwd", cwd=folder, input="")
        assert done.stdout == f"{server.root}/work\n", done.stderr


def test_routes_reach_only_this_servers_microvm_kernels(api, server, page, start):
    local = server.open("local.ipynb", "python3")
    bodies = {"rollback": {"snapshot": "a"}, "egress": {"deny": "a.test"}}
    bodies |= {"folders": {"folder": "work"}, "ports": {"port": 80}}
    bodies |= {"exec": {"command": "true"}, "saved": {"runs": []}}

    for other in (local.id, start("small").id, page.id[:8], "100%25"):
        for method, path in (each for each in OPERATIONS if "{id}" in each[1]):
            body = bodies.get(path.rpartition("/")[2]) if method == "POST" else None
            answer = api(method, path.format(id=other, run="any"), body, status=404)
            assert "This server has no microVM kernel" in answer["message"]
    assert [each["id"] for each in api("GET", "kernels")] == [page.id]
    server.call("DELETE", f"api/sessions/{local.session_id}")


@pytest.mark.parametrize(
    ("route", "body", "status", "said"),
    [
        ("snapshots", b"{", 400, "truncated"),
        ("snapshots", b"[]", 400, "Expected `object`"),
        ("snapshots", b'{"name": "\xff"}', 400, "body is wrong"),
        ("snapshots", b'{"nmae": "a"}', 400, "nmae"),
        ("snapshots", b'{"name": "100%\\n"}', 400, "'100%\\n' cannot name"),
        ("rollback", b"", 400, "`snapshot`"),
        ("rollback", b'{"snapshot": "absent"}', 404, "absent"),
        ("fork", b'{"snapshot": "absent"}', 404, "absent"),
        ("fork", b'{"path": "work/a.ipynb"}', 409, "exists already"),
        ("fork", b'{"path": "work/../../b.ipynb"}', 400, "below the server's root"),
        ("fork", b'{"path": "work"}', 400, ".ipynb"),
        ("fork", b'{"path": "absent/b.ipynb"}', 404, "no folder 'absent'"),
        ("folders", b"{}", 400, "`folder`"),
        ("folders", b'{"folder": ""}', 400, "folder"),
        ("folders", b'{"folder": "work", "write": "no"}', 400, "Expected `bool`"),
        ("egress", b"{}", 400, "either"),
        ("egress", b'{"allow": "a.test", "deny": "a.test"}', 400, "either"),
        ("egress", b'{"allow": "a.test:port"}', 400, "port"),
    ],
)
def test_bad_input_is_refused_with_its_cause(api, kernel, route, body, status, said):
    assert said in api("POST", f"{kernel}/{route}", data=body, status=status)["message"]


def test_a_port_needs_the_right_to_execute_and_keeps_its_key(api, page, kernel):
    api("POST", f"{kernel}/ports", {"port": 80}, 403, headers={"Refuse": "execute kernels"})
    for port in (0, 65536, "80"):
        api("POST", f"{kernel}/ports", {"port": port}, 400)
    first, again, other = (api("POST", f"{kernel}/ports", {"port": p}) for p in (80, 80, 81))

    assert first == again and first["path"] != other["path"]
    assert first["page"] == f"/user/a/space-kernels/ports/{page.id}/80"


def test_a_secret_is_set_and_removed_and_its_value_never_comes_back(api, server, host):
    value, hosts = "s3cr3t-välue", '{ hosts = ["a.test", "b.test:8443"] }'
    others = 'secrets.FROM_A_FILE = { hosts = ["a.test"], file = "token" }'
    uses = [{"profile": "keyed", "hosts": ["a.test", "b.test:8443"]}]

    def listed():
        found = {each.pop("name"): each for each in api("GET", "secrets")}
        assert "s3cr3t" not in str(found) and "FROM_A_FILE" not in found
        return found["WANTED_KEY"], found.get("SPARE")

    with host.also(
        f"[profiles.keyed]\n{SMALL_SHAPE}pool = 0\nsecrets.WANTED_KEY = {hosts}\n{others}\n"
    ):
        assert listed() == ({"stored": False, "uses": uses}, None)
        for name in ("WANTED_KEY", "SPARE"):
            api("PUT", f"secrets/{name}", {"value": f" {value}\n"}, 204)
        assert listed() == ({"stored": True, "uses": uses}, {"stored": True, "uses": []})
        store = SecretStore(host.home / "store", open_key("file:snapshot.key", host.home))
        assert store.get("WANTED_KEY") == value.encode()
        assert server.request("GET", f"{API}secrets/WANTED_KEY").status_code == 405

        for name in ("WANTED_KEY", "SPARE"):
            api("DELETE", f"secrets/{name}", status=204)
        assert listed() == ({"stored": False, "uses": uses}, None)
    assert "no secret 'SPARE'" in api("DELETE", "secrets/SPARE", status=404)["message"]
    assert "s3cr3t" not in server.log + host.paths.log.read_text()


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("a-b", "s3cr3t", "variable name"),
        ("..%2Fkeyring", "s3cr3t", "variable name"),
        ("A", " ", "empty"),
        ("A", "s3cr3t\nmore", "more than one line"),
        ("A", "s3cr3t" * 3000, "16384"),
        ("A", ["s3cr3t"], "Expected `str`"),
    ],
    ids=range(6),
)
def test_a_bad_secret_is_refused_without_being_repeated(api, server, name, value, said):
    message = api("PUT", f"secrets/{name}", {"value": value}, 400)["message"]

    assert said in message
    assert "s3cr3t" not in message + server.log


def test_looking_is_not_activity(api, server, page):
    page.run("pass")
    server.sessions()
    before = server.call("GET", "api/status")["last_activity"]

    for method, path in OPERATIONS:
        if method == "GET":
            route = path.format(id=page.id, run="any", snapshot="any")
            assert server.request(method, API + route).status_code in (200, 400, 404)

    assert server.call("GET", "api/status")["last_activity"] == before


@pytest.mark.vm
def test_changes_of_state_show_in_answers_events_and_metrics(api, server, host, page, kernel):
    events, suspensions = Events(server), {"action": "suspended"}
    before = metric(server, "space_kernels_server_actions_total", **suspensions)

    for action, event, state in [
        ("pause", "paused", "paused"),
        ("suspend", "suspended", "suspended"),
        ("resume", "resumed", "running"),
    ]:
        assert api("POST", f"{kernel}/{action}")["state"] == state
        assert events.next() == (page.id, event, state)
        api("GET", f"{kernel}/snapshots"), api("GET", f"{kernel}/egress")
        assert api("GET", kernel)["state"] == state
        assert metric(server, "space_kernels_server_kernels", state=state) == 1

    assert api("GET", kernel)["emulated"] == (host.lane == "qemu")
    assert metric(server, "space_kernels_server_actions_total", **suspensions) == before + 1
    assert metric(server, "space_kernels_server_start_seconds_count") == 1


@pytest.mark.vm
def test_a_rollback_can_be_undone(api, page, kernel):
    page.run("x = 'early'")
    snapshot = api("POST", f"{kernel}/snapshots", {"name": "<b>100%</b>"}, 201)
    page.run("x = 'late'")

    undo = api("POST", f"{kernel}/rollback", {"snapshot": "<b>100%</b>"})["undo"]

    assert page.value("x") == "early"
    *_, named, last = api("GET", f"{kernel}/snapshots")
    assert (named, last["id"]) == (snapshot, undo)
    api("POST", f"{kernel}/rollback", {"snapshot": undo})
    assert page.value("x") == "late"


@pytest.mark.vm
def test_a_fork_is_a_copy_of_the_notebook_with_a_kernel_of_its_own(api, server, host, page, kernel):
    saved = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("x")])
    nbformat.write(saved, server.root / "work/a.ipynb")
    (server.root / "work/a-fork1.ipynb").write_text("the user's own")
    page.run("x = 'early'")
    snapshot = api("POST", f"{kernel}/snapshots", status=201)["id"]
    page.run("x = 'late'")

    now = api("POST", f"{kernel}/fork", {}, 201)
    then = api("POST", f"{kernel}/fork", {"snapshot": snapshot, "path": "b.ipynb"}, 201)

    assert (now["path"], then["path"]) == ("work/a-fork2.ipynb", "b.ipynb")
    for fork, value in ((now, "late"), (then, "early")):
        copy = server.open(fork["path"])
        assert nbformat.read(server.root / fork["path"], 4).cells[0].source == "x"
        assert (copy.id, copy.value("x")) == (fork["kernel"]["id"], value)
        assert fork["path"] in str(host.describe(copy.id)["labels"])
        copy.run("x = None")
        server.call("DELETE", f"api/sessions/{copy.session_id}")
    assert page.value("x") == "late"


@pytest.mark.vm
def test_a_fork_whose_copy_fails_leaves_no_kernel(api, host, kernel):
    before = kernel_ids(host)

    api("POST", f"{kernel}/fork", {"path": ".hidden.ipynb"}, 404)

    assert kernel_ids(host) == before


def test_a_kernel_with_no_notebook_cannot_be_forked_into_one(api, server):
    bare = server.call("POST", "api/kernels", {"name": SMALL, "path": ""})["id"]

    assert "no saved notebook" in api("POST", f"kernels/{bare}/fork", status=409)["message"]
    server.call("DELETE", f"api/kernels/{bare}")


@pytest.mark.vm
def test_a_blocked_connection_is_listed_until_it_is_allowed(api, server, page, kernel):
    events = Events(server)
    reaches = "subprocess.run(['curl', '-sfo/dev/null', 'https://allowed.test/']).returncode == 0"
    assert not page.value(reaches, "import subprocess")
    events.wait_for(page.id, "blocked")

    [blocked] = api("GET", f"{kernel}/egress")["blocked"]
    assert (blocked["rule"], blocked["allowable"]) == ("allowed.test:*", True)
    api("POST", f"{kernel}/egress", {"allow": blocked["rule"]}, 204)

    assert page.value(reaches)
    assert api("GET", f"{kernel}/egress") == {"blocked": []}
    api("POST", f"{kernel}/egress", {"deny": "allowed.test"}, 204)
    assert not page.value(reaches)
    assert not api("GET", f"{kernel}/egress")["blocked"][0]["allowable"]


@pytest.mark.vm
def test_a_rule_that_the_profile_does_not_permit_is_refused(api, server, host):
    with host.also(f'[profiles.strict]\n{SMALL_SHAPE}pool = 0\nmay_allow = ["a.test"]\n'):
        page = server.open("strict.ipynb", "space-strict")

        api("POST", f"kernels/{page.id}/egress", {"allow": "b.test"}, 403)
        api("POST", f"kernels/{page.id}/egress", {"allow": "a.test"}, 204)
        server.call("DELETE", f"api/sessions/{page.session_id}")


@pytest.fixture
def undoing(api, server, host):
    profile = f'[profiles.undoing]\n{SMALL_SHAPE}pool = 0\nworkspace = "draft"'
    with host.also(profile):
        page = server.open("undoing.ipynb", "space-undoing")
        yield page
        page.close()


@pytest.mark.vm
def test_a_notebook_has_undo_and_its_draft_and_snapshots_can_be_managed(api, server, host, undoing):
    kernel, ended = f"kernels/{undoing.id}", "snapshots"
    assert [api("GET", kernel)[flag] for flag in ("undo", "draft")] == [True, True]
    host.do("point", undoing)
    undoing.run("open('file', 'w').write('text')")
    for route in ("undo", "redo", "apply"):
        api("POST", f"{kernel}/{route}", status=403, headers={"Refuse": "write contents"})
    body = {"snapshot": api("GET", f"{kernel}/timeline")["steps"][0]["snapshot"], "files": True}
    api("POST", f"{kernel}/rollback", body, 403, headers={"Refuse": "write contents"})

    assert api("POST", f"{kernel}/undo")["cells"][0]["line"].startswith("open(")
    assert (api("GET", f"{kernel}/changes"), api("GET", f"{kernel}/timeline")["can_redo"]) == (
        [],
        True,
    )
    api("POST", f"{kernel}/redo")
    assert api("GET", f"{kernel}/changes")[0]["kind"] == "added"
    assert api("POST", f"{kernel}/apply") == {"paths": ["file"], "refused": {}, "kept": []}

    taken = api("POST", f"{kernel}/snapshots", {"name": "old"}, 201)
    renamed = api("PATCH", f"snapshots/{taken['id']}", {"name": "new"})
    assert renamed["created"] == taken["created"]
    api("GET", f"snapshots/{taken['id']}", status=404)
    one = f"snapshots/{renamed['id']}"
    assert api("GET", one) == {"busy": False}
    server.request("DELETE", f"api/sessions/{server.sessions()['undoing.ipynb']['id']}")
    assert [(each["name"], each["path"]) for each in api("GET", ended)] == [
        ("new", "undoing.ipynb")
    ]
    assert api("POST", f"{one}/open", status=201)["path"] == "undoing-fork1.ipynb"
    api("DELETE", one, status=204)
    assert api("GET", ended) == []


def test_a_cells_output_is_kept_until_its_notebook_has_saved_it(api, host, page, kernel):
    poll_until(lambda: host.describe(page.id)["lasting"])
    with contextlib.closing(Frontend(host.do("connection", page))) as client:
        content = {"code": "print('kept' * 10**6); 1 / 0", "silent": False}
        request = client.client.session.msg("execute_request", content, metadata={"cellId": "c"})
        client.client.shell_channel.send(request)
        count = client.finish(request["msg_id"]).reply["content"]["execution_count"]

    (run,) = api("GET", f"{kernel}/runs")
    assert (run["cell"], run["state"], run["count"]) == ("c", "ended", count)
    route, messages, first = f"{kernel}/runs/{run['id']}", [], 0
    while first < run["end"]:
        output = api("GET", f"{route}?first={first}")
        messages, first = messages + output["messages"], output["next"]
    assert "".join(each["content"]["text"] for each in messages[:-1]) == "kept" * 10**6 + "\n"
    assert messages[-1]["content"]["ename"] == "ZeroDivisionError"
    api("GET", f"{route}?first=x", status=400)
    api("GET", route, status=403, headers={"Refuse": "execute kernels"})
    api("POST", f"{kernel}/saved", {"runs": [run["id"]]}, 204)
    api("GET", route, status=404)
