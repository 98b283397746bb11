"""The extension does no harm to a server that has no use for it, or whose daemon is broken."""

import socket

from space_kernels.base.paths import Paths
from tests.server.support import environment_under
from tests.support.server import API, Server

REPORTS_NODELAY = """
import socket
from jupyter_server.services.kernels.connection.channels import ZMQChannelsWebsocketConnection

class Connection(ZMQChannelsWebsocketConnection):
    def handle_incoming_message(self, message):
        tcp = self.websocket_handler.ws_connection.stream.socket
        self.log.warning("nodelay=%d", tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
        super().handle_incoming_message(message)

c.ServerApp.kernel_websocket_connection_class = Connection
"""
IMPATIENT = "import space_kernels.base.tasks as tasks; tasks.PATIENCE_SECONDS = 0.1"


def test_an_unused_extension_starts_no_daemon_and_only_makes_websockets_prompt(tmp_path):
    home = tmp_path / "home"
    with Server(environment_under(home), tmp_path, REPORTS_NODELAY) as server:
        assert server.open("old/a.ipynb", "python3").value("1 + 1") == 2
        server.call("PATCH", "api/contents/old", {"path": "new"})

        assert server.call("GET", API + "kernels") == []
        assert server.call("GET", "api/terminals") == []
        assert server.call("GET", "api/kernelspecs")["default"] == "python3"
        server.stop()
        assert "nodelay=1" in server.log and "Traceback" not in server.log
    assert [each.name for each in home.iterdir()] == ["jupyter"]
    assert not list(home.rglob("space-*"))


def test_a_daemon_that_never_answers_does_not_hold_the_server_up(tmp_path):
    paths = Paths.under(tmp_path)
    paths.sockets.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(paths.api_socket))
        silent.listen()
        with Server(environment_under(tmp_path), tmp_path, IMPATIENT) as server:
            assert server.open("a.ipynb", "python3").value("1 + 1") == 2
            server.stop()
        with silent.accept()[0] as probed, silent.accept()[0] as asked:
            assert b"/v1/list" in probed.recv(99) + asked.recv(99)


def test_a_system_daemon_that_is_down_is_reported_once(tmp_path):
    env = environment_under(tmp_path) | {"SPACE_KERNELS_SOCKET": str(tmp_path / "absent")}
    with Server(env, tmp_path) as server:
        for _ in range(3):
            assert "python3" in server.call("GET", "api/kernelspecs")["kernelspecs"]
            assert not server.sessions()

        assert server.log.count("Offering the microVM kernels failed") == 1
        assert "Traceback" not in server.log


def test_a_server_with_a_gateway_is_left_as_it_is(tmp_path):
    config = "c.GatewayClient.url = 'http://127.0.0.1:1'"
    with Server(environment_under(tmp_path), tmp_path, config) as server:
        assert server.request("GET", API + "kernels").status_code == 404
        assert "space_kernels.server | extension was successfully loaded" in server.log
