"""A real Jupyter server in a process of its own, and clients that use it as JupyterLab does."""

import contextlib
import json
import os
import posixpath
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import nbformat
import requests
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session
from websockets.sync.client import connect

from tests.support.notebook import PATIENCE, Frontend, Result

API = "space-kernels/api/"
# Jupyter starts its extensions once it listens.
ANNOUNCER = """
import os
# Jupyter hangs at its exit if it stops during a request for contents, whose thread then stays.
import anyio._backends._asyncio as backend
backend.WorkerThread.daemon = True
def _jupyter_server_extension_points(): return [{"module": __name__}]
def _load_jupyter_server_extension(server): pass
async def _start_jupyter_server_extension(server):
    os.write(int(os.environ["ANNOUNCE_TO"]), b"%d" % server.port)
"""
CONFIG = """
import sys
sys.path.append({folder!r})
c.ServerApp.jpserver_extensions = {extensions!r}
c.ServerApp.update(dict(
    ip="127.0.0.1", port={port}, port_retries=0, allow_root=True, open_browser=False,
    root_dir={root!r}, base_url={base_url!r},
))
c.IdentityProvider.token = {token!r}
c.FileContentsManager.delete_to_trash = False
"""


class DidNotStart(Exception):
    pass


class Server:
    """Use it in a `with`. After `stop` or `kill`, `start` brings it back at the same address.

    `config` is more of jupyter_server_config.py. With `lab`, it serves JupyterLab too. Without
    `enable`, it is left to the installation to enable the extension.
    """

    def __init__(
        self, env, root, config="", *, lab=False, base_url="/", python=sys.executable, enable=True
    ):
        self.env, self.root, self.config, self.base_url = dict(env), Path(root), config, base_url
        self.token, self.port, self.process = secrets.token_hex(16), 0, None
        # Unbuffered, or Jupyter's handler of SIGTERM fails if the signal comes while it logs.
        self._command = [python, "-Pu", "-m", "jupyterlab" if lab else "jupyter_server"]
        self._extensions = {
            "announcer": True,
            "jupyter_lsp": False,
            "voila.server_extension": False,
        }
        self._extensions |= {"space_kernels.server": True} if enable else {}
        self._extensions |= {} if lab else {"jupyterlab": False, "notebook_shim": False}
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._http = self._stack.enter_context(requests.Session())
        self._http.trust_env = False

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, kind, error, traceback):
        self.close()

    def close(self):
        """Its lasting kernels stay with the daemon."""
        if self.process:
            self.kill()
            print(self.log)  # pytest shows it if the test failed
        self._stack.close()

    def start(self):
        (self.folder / "announcer.py").write_text(ANNOUNCER)
        settings = {"port": self.port, "base_url": self.base_url, "token": self.token}
        config = CONFIG.format(
            folder=str(self.folder), root=str(self.root), extensions=self._extensions, **settings
        )
        (self.folder / "jupyter_server_config.py").write_text(config + self.config)
        heard, announced = os.pipe()
        env = self.env | {"JUPYTER_CONFIG_DIR": str(self.folder), "ANNOUNCE_TO": str(announced)}
        with open(heard, "rb", buffering=0) as port, (self.folder / "log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            with open(announced, "wb"):
                self.process = subprocess.Popen(
                    self._command, env=env, cwd=self.root, pass_fds=[announced], **streams
                )
            if not (select.select([port], [], [], PATIENCE)[0] and (number := port.read(5))):
                raise DidNotStart(self.log)
        self.port = int(number)
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(PATIENCE) == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}{self.base_url}"

    def request(self, method, path, body=None, *, token=True, **options):
        headers = {"Connection": "close"} | options.pop("headers", {})
        headers |= {"Authorization": f"token {self.token}"} if token else {}
        return self._http.request(
            method, self.url + path, json=body, headers=headers, timeout=PATIENCE, **options
        )

    def call(self, method, path, body=None):
        """The JSON of a request that must succeed."""
        response = self.request(method, path, body)
        assert response.ok, f"{response.status_code} {response.text}"
        return response.json() if response.content else None

    def websocket(self, path):
        headers = {"Authorization": f"token {self.token}"}
        url = self.url.replace("http", "ws", 1) + path
        options = {"open_timeout": PATIENCE, "ping_interval": None, "max_size": None}
        socket = connect(url, additional_headers=headers, proxy=None, close_timeout=0, **options)
        return self._stack.enter_context(socket)

    def sessions(self):
        return {session["path"]: session for session in self.call("GET", "api/sessions")}

    def open(self, path, kernel="space-python"):
        """Open a notebook: join its session, or else make the file and a session."""
        if not (session := self.sessions().get(path)):
            if not (file := self.root / path).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                nbformat.write(nbformat.v4.new_notebook(), file)
            folder, name = posixpath.split(path)
            # JupyterLab starts a session under a random path, and then corrects it.
            model = {"path": posixpath.join(folder, str(uuid.uuid4())), "name": name}
            model |= {"type": "notebook", "kernel": {"name": kernel}}
            session = self.call("POST", "api/sessions", model)
            session = self.call("PATCH", f"api/sessions/{session['id']}", {"path": path})
        return Page(self, session["kernel"]["id"], session["id"])


class Page:
    """A websocket to a kernel. `id` is the kernel's."""

    run, value, attempt = Frontend.run, Frontend.value, Frontend.attempt

    def __init__(self, server, kernel_id, session_id=None):
        self.id, self.session_id, self._session = kernel_id, session_id, Session()
        self.socket = server.websocket(
            f"api/kernels/{kernel_id}/channels?session_id={self._session.session}"
        )

    def close(self):
        self.socket.close()

    def submit(self, code):
        content = {"code": code, "silent": False, "stop_on_error": False}
        request = self._session.msg("execute_request", content) | {"channel": "shell"}
        self.socket.send(json.dumps(request, default=json_default))
        return request["msg_id"]

    def next_message(self):
        return json.loads(self.socket.recv(PATIENCE))

    def wait_for_output(self, text):
        while text not in self.next_message()["content"].get("text", ""):
            pass

    def finish(self, request_id):
        reply, idle, messages = None, False, []
        while not (reply and idle):
            message = self.next_message()
            if message["parent_header"].get("msg_id") != request_id:
                continue
            if message["channel"] == "shell":
                reply = message
            else:
                messages.append(message)
                idle = idle or message["content"].get("execution_state") == "idle"
        return Result(reply, messages)
