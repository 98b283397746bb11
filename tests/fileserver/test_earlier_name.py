"""A Jupyter server can outlive an upgrade, and then starts its file server by the earlier name."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys

from space_kernels.client.daemon import SOCKET_VARIABLE
from tests.support.events import wait_for_exit
from tests.support.notebook import PATIENCE


def test_the_earlier_module_starts_a_file_server_that_greets_and_enlists(tmp_path):
    variables = {SOCKET_VARIABLE: str(tmp_path / "socket"), "SPACE_KERNELS_HOME": str(tmp_path)}
    with contextlib.ExitStack() as stack:
        daemon, own, holder = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(3))
        for listener, address in ((daemon, variables[SOCKET_VARIABLE]), (own, "")):
            listener.bind(address)
            listener.listen()
        daemon.settimeout(PATIENCE)
        command = [sys.executable, "-P", "-m", "space_kernels.porter.main", "/its-name"]
        subprocess.run(command, stdin=own, env=os.environ | variables, check=True)

        call = stack.enter_context(daemon.accept()[0])
        pid = struct.unpack("iII", call.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        stack.callback(wait_for_exit, pid)
        stack.callback(os.kill, pid, signal.SIGKILL)
        holder.connect(own.getsockname())

        assert holder.recv(1)
        request = call.recv(4096)
        assert request.startswith(b"POST /v1/porter ")
        assert b'"/its-name"' in request
