"""With `compulsory`, nothing that a client asks for runs on the host."""

import json
import sys

import pytest

from tests.server.support import SMALL, environment_under, plant_kernelspec
from tests.support.server import API, DidNotStart, Server

pytestmark = pytest.mark.slow("firecracker")
COMPULSORY = "c.SpaceKernels.compulsory = True\n"
OURS = {
    "kernel_provisioner": {"provisioner_name": "space-provisioner", "config": {"profile": "small"}}
}


@pytest.mark.slow("qemu")
def test_no_host_kernel_or_terminal_can_be_started(serve, tmp_path):
    server = serve(
        COMPULSORY + "c.ServerApp.terminals_enabled = True", env={"JUPYTER_PATH": str(tmp_path)}
    )
    argv = [sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'w')"]
    local = {"kernel_provisioner": {"provisioner_name": "local-provisioner"}}
    plant_kernelspec(tmp_path, "space-planted", argv=argv)
    plant_kernelspec(tmp_path, "local", argv=argv, metadata=local)
    plant_kernelspec(tmp_path, "posing", argv=argv, metadata=OURS)
    page = server.open("a.ipynb", "posing")

    for name in ("python3", "PYTHON3", "python", "space-planted", "local"):
        kernel = {"kernel": {"name": name}}
        for method, path, body in [
            ("POST", "api/kernels", {"name": name}),
            ("POST", "api/sessions", {"path": "b.ipynb", "type": "notebook"} | kernel),
            ("PATCH", f"api/sessions/{page.session_id}", kernel),
        ]:
            assert "only in microVMs" in server.request(method, path, body).json()["message"]
    assert server.request("POST", "api/kernels", {"name": ""}).status_code == 403
    assert server.request("POST", "api/terminals").status_code == 404
    assert not {"python3", "space-planted", "local"} & set(
        server.call("GET", "api/kernelspecs")["kernelspecs"]
    )
    assert len(server.call("GET", "api/kernels")) == len(server.call("GET", API + "kernels"))
    assert page.value("1") == 1 and not (tmp_path / "ran").exists()


@pytest.mark.slow("qemu")
def test_the_default_kernel_is_in_a_microvm(serve):
    assert serve(COMPULSORY).call("GET", "api/kernelspecs")["default"] == "space-python"
    server = serve(COMPULSORY + f"c.MappingKernelManager.default_kernel_name = {SMALL!r}")

    session = server.call("POST", "api/sessions", {"path": "a.ipynb", "type": "notebook"})

    assert server.call("GET", f"{API}kernels/{session['kernel']['id']}")["profile"] == "small"


def test_jupyterlab_cannot_install_packages_on_the_host(tmp_path):
    with Server(environment_under(tmp_path), tmp_path, COMPULSORY, lab=True) as server:
        page = server.request("GET", "lab").text

    assert '"can_install": false' in page and '"terminalsAvailable": false' in page


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("c.GatewayClient.url = 'http://127.0.0.1:1'", "GatewayClient.url"),
        ("c.ServerApp.allow_external_kernels = True", "allow_external_kernels"),
        ("c.SpaceKernels.compulsory = 'yes'", "compulsory"),
        ("sys.modules['msgspec'] = None", "msgspec"),
    ],
)
def test_the_server_does_not_start_if_the_sandbox_cannot_be_enforced(tmp_path, config, cause):
    server = Server(environment_under(tmp_path), tmp_path, COMPULSORY + config)

    with pytest.raises(DidNotStart, match=cause), server:
        pass


def test_a_terminal_opens_inside_a_kernels_vm_all_the_same(serve, tmp_path):
    server = serve(COMPULSORY)
    terminal = server.websocket(
        f"space-kernels/terminals/{server.open('a.ipynb', 'space-small').id}"
    )
    keys = "echo $MODE $(stty size); exit\n"
    for message in ("[", [], ["stdin", 3], ["set_size", 33, 99, 0, 0], ["stdin", keys]):
        terminal.send(json.dumps(message))

    *printed, last = map(json.loads, terminal)

    assert "dev 33 99" in "".join(text for _, text in printed) and last[0] == "disconnect"
    assert "Traceback" not in server.log
