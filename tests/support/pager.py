"""Kills the page server of a VM that a test started."""

import contextlib
from pathlib import Path

import psutil

from tests.support.events import wait_for_exit


def _server_in(folder):
    """None once the VM in that folder has all of its memory."""
    for each in psutil.process_iter(["cwd", "cmdline"]):
        if "space_kernels.pager.main" in (each.info["cmdline"] or ()) and (
            Path(each.info["cwd"] or "/") == folder
        ):
            return each
    return None


def kill_server(folder):
    """False if there was none."""
    if server := _server_in(folder):
        with contextlib.suppress(psutil.NoSuchProcess):
            server.kill()
        wait_for_exit(server.pid)
    return bool(server)


def kill_servers(host):
    return sum(map(kill_server, host.paths.vms.iterdir()))
