"""Helpers for the tests of the server extension."""

import contextlib
import json
import os

from prometheus_client.parser import text_string_to_metric_families

from space_kernels.errors import NotFound
from tests.support.notebook import PATIENCE

SMALL = "space-small"
HELD_UNTIL_GO = """
import os, time
print("begun", flush=True)
while "go" not in os.listdir():
    time.sleep(0.05)
x = "finished"
"""
# Lets a test bring on the checks that a server makes by the clock.
PROBE = """
from jupyter_server.base.handlers import APIHandler
from jupyter_server.serverapp import ServerApp

class Probe(APIHandler):
    _track_activity = False

    async def post(self, check):
        if check == "cull":
            await self.kernel_manager.cull_kernels()
        else:
            stops = []
            self.serverapp.stop = lambda: stops.append(True)
            self.serverapp.shutdown_no_activity()
            del self.serverapp.stop
            self.finish({"stops": bool(stops)})

server = ServerApp.instance()
def init_webapp(server=server):
    ServerApp.init_webapp(server)
    server.web_app.add_handlers(".*", [("/probe/(.*)", Probe)])
server.init_webapp = init_webapp
"""


def kernel_ids(host):
    return {kernel["id"] for kernel in host.client.call("list")}


def stop_kernels_of(host, folder):
    for kernel in host.client.call("list"):
        if any(str(folder) in label for label in kernel["labels"].values()):
            with contextlib.suppress(NotFound):
                host.client.call("stop", kernel=kernel["id"])


@contextlib.contextmanager
def until_the_daemon_reports(host, kernel_id, action):
    with contextlib.closing(host.client.open("watch")) as watch:
        watch.result()
        yield
        lines = iter(watch.line, None)
        assert any((line["kernel"], line["action"]) == (kernel_id, action) for line in lines)


class Events:
    def __init__(self, server):
        self._socket = server.websocket("api/events/subscribe")
        server.call("GET", "api")  # by its answer, the subscription holds

    def next(self):
        while True:
            event = json.loads(self._socket.recv(PATIENCE))
            if event["schema_id"] == "https://space-kernels.invalid/events/kernel/v1":
                return event["kernel_id"], event["action"], event["state"]

    def wait_for(self, kernel_id, action):
        while self.next()[:2] != (kernel_id, action):
            pass


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.request("GET", "metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(each.value for each in samples if (each.name, each.labels) == (name, labels))


def environment_under(home):
    """For a server with no daemon and no kernelspecs."""
    return os.environ | {"SPACE_KERNELS_HOME": str(home), "JUPYTER_DATA_DIR": str(home / "jupyter")}


def plant_kernelspec(data_folder, name, **spec):
    folder = data_folder / "kernels" / name
    folder.mkdir(parents=True)
    spec = {"argv": [], "display_name": name, "language": "python"} | spec
    (folder / "kernel.json").write_text(json.dumps(spec))
