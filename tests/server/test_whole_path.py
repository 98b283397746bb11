"""The server's main promise, short enough for every lane."""

import pytest

from tests.server.support import SMALL, until_the_daemon_reports
from tests.support.server import API


@pytest.mark.vm
def test_a_notebook_sleeps_through_a_server_restart_and_can_then_be_rolled_back(server, host):
    page = server.open("a.ipynb", SMALL)
    kernel = f"{API}kernels/{page.id}"
    page.run("x = 41")

    with until_the_daemon_reports(host, page.id, "suspended"):
        server.stop()
    page = server.start().open("a.ipynb")

    assert server.call("GET", kernel)["state"] == "suspended"
    assert page.value("x") == 41
    snapshot = server.call("POST", f"{kernel}/snapshots")
    page.run("x = 0")
    server.call("POST", f"{kernel}/rollback", {"snapshot": snapshot["id"]})
    assert page.value("x") == 41
