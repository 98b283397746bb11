"""A real JupyterHub on a Machine, and people who use it as a browser does."""

import contextlib
import socket
import subprocess
from pathlib import Path

import requests
from nbformat.v4 import new_notebook
from websockets.sync.client import connect

from tests.end_to_end.browser.lab import browser_page
from tests.support.cache import REPOSITORY
from tests.support.notebook import PATIENCE
from tests.support.server import Page
from tests.support.tools import tool

ADDRESS = ("127.0.0.1", 8000)
PASSWORD = "for-this-test"
TEST_CONFIG = f"""
# The culler waits at a gate, so that no test races it.
culler = c.JupyterHub.services[0]
culler["command"] = [
    *("sh", "-c", 'echo $$ > /run/culler; read go < /run/gate; exec "$@"', "sh"),
    *(word for word in culler["command"] if not word.startswith("--timeout")),
    *("--timeout=10", "--cull-every=1"),
]
c.Spawner.environment["JUPYTERHUB_ACTIVITY_INTERVAL"] = "1"
c.Spawner.start_timeout = c.Spawner.http_timeout = {PATIENCE}
# The Hub would give a proxy of its own only ten seconds to start.
c.ConfigurableHTTPProxy.should_start = False
c.ConfigurableHTTPProxy.auth_token = {PASSWORD!r}
"""


def _start_proxy(machine):
    proxy = tool("configurable-http-proxy")
    nodes = (folder / "bin/node" for folder in proxy.parents)
    node = next(filter(Path.exists, nodes), None) or tool("node")
    options = ("--ip=127.0.0.1", "--api-ip=127.0.0.1", "--log-level=info")
    env = {"CONFIGPROXY_AUTH_TOKEN": PASSWORD}
    process = machine.start("proxy", node, proxy, *options, env=env)
    machine.wait_for(machine.log("proxy"), "Proxy API at", writer=process)


class Hub:
    def __init__(self, machine, uids, command, config=""):
        """The shipped config, and then `config`. `uids` are those of the Hub's users, by name."""
        self.machine = machine
        salted = ["openssl", "passwd", "-6", PASSWORD]
        for name, uid in uids.items():
            machine.add_user(name, uid)
            digest = subprocess.check_output(salted, text=True).strip()
            machine.append("/etc/shadow", f"{name}:{digest}:20000::::::", 0o600)
        machine.append("/etc/group", f"jupyter:x:900:{','.join(uids)}")
        shipped = (REPOSITORY / "deploy/jupyterhub/jupyterhub_config.py").read_text()
        machine.write("/etc/jupyterhub/jupyterhub_config.py", shipped + TEST_CONFIG + config)
        _start_proxy(machine)
        machine.run("mkfifo", "/run/gate")
        machine.run("mkdir", "-m", "700", "/var/lib/jupyterhub")
        self._process = machine.start("hub", "env", "-C", "/var/lib/jupyterhub", *command)
        self._wait_for("JupyterHub is now running")

    def _wait_for(self, pattern):
        return self.machine.wait_for(self.machine.log("hub"), pattern, writer=self._process)

    def start_culling(self):
        self.machine.run("sh", "-c", "echo > /run/gate")

    def stop_culling(self):
        self.machine.run("sh", "-c", "kill $(cat /run/culler)")

    def wait_until_culled(self, name):
        self._wait_for(rf"User {name} server took .* to stop")

    def has_culled(self, name):
        return f"Culling server {name} " in self.machine.log("hub").read_text()


class Login:
    """Logs in with a password, which starts the user's server."""

    def __init__(self, hub, name):
        self.name, self._machine, self._http = name, hub.machine, requests.Session()
        self._http.trust_env = False
        self.url = f"http://{ADDRESS[0]}:{ADDRESS[1]}/user/{name}/"
        self._send("GET", "/hub/login")
        form = {"username": name, "password": PASSWORD, "_xsrf": self._xsrf("/hub/")}
        self._send("POST", "/hub/login", data=form, allow_redirects=False)
        headers = {"X-XSRFToken": self._xsrf("/hub/")}
        self._send("GET", f"/hub/spawn/{name}", headers=headers)
        progress = self._send("GET", f"/hub/api/users/{name}/server/progress", headers=headers)
        assert '"ready": true' in progress.text, progress.text
        landed = self._send("GET", f"/user/{name}/lab")
        assert landed.url.split("?")[0].endswith(f"/user/{name}/lab"), landed.url

    def _xsrf(self, path):
        return self._http.cookies.get("_xsrf", path=path)

    def _send(self, method, path, **options):
        url = f"http://{ADDRESS[0]}:{ADDRESS[1]}{path}"
        return self._machine.call(self._http.request, method, url, timeout=PATIENCE, **options)

    def request(self, method, path, body=None):
        base = f"/user/{self.name}/"
        return self._send(method, base + path, json=body, headers={"X-XSRFToken": self._xsrf(base)})

    def call(self, method, path, body=None):
        response = self.request(method, path, body)
        assert response.ok, f"{response.status_code} {response.text}"
        return response.json() if response.content else None

    def websocket(self, path):
        url = f"://{ADDRESS[0]}:{ADDRESS[1]}/user/{self.name}/{path}"
        cookies = self._http.prepare_request(requests.Request("GET", f"http{url}")).headers[
            "Cookie"
        ]
        connection = self._machine.call(socket.create_connection, ADDRESS)
        options = {"open_timeout": PATIENCE, "ping_interval": None, "close_timeout": 0}
        opened = connect(
            f"ws{url}", sock=connection, additional_headers={"Cookie": cookies}, **options
        )
        return self._machine.enter_context(opened)

    @contextlib.contextmanager
    def browser(self):
        """A page of a real browser on the Hub's network, logged in by the form."""
        program = self._machine.folder / "chromium"
        enter = f"nsenter --net=/proc/{self._machine.pid}/ns/net"
        program.write_text(f'#!/bin/sh\nexec {enter} chromium "$@"\n')
        program.chmod(0o755)
        with browser_page(program) as page:
            page.goto(f"{self.url}lab")
            page.get_by_label("Username").fill(self.name)
            page.get_by_label("Password").fill(PASSWORD)
            page.get_by_label("Password").press("Enter")
            page.wait_for_url(f"{self.url}lab**")
            yield page

    def open(self, path, kernel="space-python"):
        """Open a notebook: join its session, or else make the file and a session."""
        sessions = {session["path"]: session for session in self.call("GET", "api/sessions")}
        if not (session := sessions.get(path)):
            self.call(
                "PUT", f"api/contents/{path}", {"type": "notebook", "content": new_notebook()}
            )
            model = {"path": path, "name": path, "type": "notebook", "kernel": {"name": kernel}}
            session = self.call("POST", "api/sessions", model)
        return Page(self, session["kernel"]["id"], session["id"])
