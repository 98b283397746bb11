"""Hub tokens, metrics, the health route and the audit log."""

import contextlib
import http.server
import json
import socket
import threading

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from space_kernels.errors import NotPermitted, SpaceKernelsError
from tests.support.system import PROFILES, running_system

TOKENS = {
    "hers": {"kind": "user", "name": "ada@example.org", "groups": ["staff"]},
    "hers-again": {"kind": "user", "name": "ada@example.org"},
    "his": {"kind": "user", "name": "../bob"},
    "cullers": {"kind": "service", "name": "ada@example.org"},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        found = TOKENS.get(self.headers["Authorization"].removeprefix("token "))
        self.send_response(404 if self.path != "/hub/api/user" else 200 if found else 403)
        self.end_headers()
        self.wfile.write(json.dumps(found).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def running_hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        yield f'[system]\nhub = "http://127.0.0.1:{hub.server_port}/hub/api/"\n'
        hub.shutdown()


@pytest.mark.usefixtures("ada")
def test_with_a_hub_the_token_says_who_calls_and_the_uid_does_not(system):
    with running_hub() as setting, system.also(setting):
        kernel = system.user(1000, "hers").start()

        assert [each["id"] for each in system.user(1001, "hers-again").call("list")] == [kernel.id]
        assert system.user(1000, "his").call("list") == []
        for token in ("", "wrong", "cullers", "two words"):
            with pytest.raises(NotPermitted, match="The Hub does not know"):
                system.user("daemon", token).call("list")


def test_nobody_is_let_in_because_the_hub_is_down(system):
    with running_hub() as setting:
        pass
    with system.also(setting), pytest.raises(SpaceKernelsError, match="could not be asked"):
        system.user("daemon", "hers").call("list")


def test_the_audit_log_says_who_did_what_and_holds_no_secret(system, ada):
    kernel = ada.start()
    ada.call("secret_set", name="TOKEN", value=b"hunter2".hex())
    with pytest.raises(NotPermitted):
        kernel.do("egress_rule", rule="a.test", allow=True)
    system.client.call("stop", kernel=kernel.id)

    entries = system.audit_log()
    about = [each for each in entries if each.get("kernel") == kernel.id and "call" in each]
    assert [(each["user"], each["call"], each["outcome"]) for each in about] == [
        ("daemon", "start", "done"),
        ("daemon", "egress_rule", "refused"),
        (None, "stop", "done"),
    ]
    assert about[1]["rule"] == "a.test" and about[2]["admin"]
    assert any(each.get("name") == "TOKEN" for each in entries)
    assert b"hunter2".hex() not in str(entries) and kernel.connection["key"] not in str(entries)


def test_metrics_and_health_follow_the_daemon():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        running_system("process", PROFILES + f'[system]\nmonitor = "{address}"') as system,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as web,
    ):
        system.user("daemon").start()

        text = web.get("/metrics").text
        samples = {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
        assert samples["space_kernels_kernels", "running"] == 1
        assert samples["space_kernels_memory_bytes",] == 384 * 2**20
        assert samples["space_kernels_call_seconds_count", "start", "done"] == 1
        assert web.get("/health").status_code == 200

        working = system.paths.config_file.read_text()
        system.paths.config_file.write_text("vmm = 3")
        answer = web.get("/health")
        system.paths.config_file.write_text(working)
        assert answer.status_code == 503 and "vmm" in answer.json()["problems"][0]
