"""How a client makes sure of a file server. It holds a connection to it for as long as it lives.

Any message to a sleeping kernel wakes it, with no call that could start a file server first.
"""

import contextlib
import hashlib
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping

from space_kernels.base.text import last_lines
from space_kernels.errors import SpaceKernelsError

_GREETING_SECONDS = 10
_START_SECONDS = 120
_RELEASE = 2  # so that a client never joins a file server from before an upgrade
_held: dict[str, socket.socket] = {}
_lock = threading.Lock()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    while _held:
        _held.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_in_child)


def peer_uid(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", peer)[1])


class Holder:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """`variables` tell the file server which daemon to call, and as whom."""
        self._variables = variables
        place = os.environ.get("JUPYTERHUB_SERVER_NAME", "")
        rights = os.geteuid(), os.getegid(), sorted(os.getgroups())
        view = os.readlink("/proc/self/ns/mnt"), os.environ.get("HOME"), sys.executable
        facts = ascii((_RELEASE, place, rights, view, sorted(variables.items())))
        self._digest = hashlib.sha256(facts.encode()).hexdigest()[:32]
        # A place has the same files at each login. A digest has the same rights too.
        self.name = f"{place}/{self._digest}"

    def is_held(self) -> bool:
        """Never blocks. It also tells a file server that has lost its daemon to try again now."""
        if not (connection := _held.get(self.name)):
            return False
        try:
            connection.send(b".", socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError:
            return False
        return True

    def hold(self) -> None:
        with _lock:
            if self.is_held():
                return
            if old := _held.pop(self.name, None):
                old.close()
            # An abstract address needs no folder or lock, and goes with its process.
            usual = f"\0space-kernels-porter-{self._digest}"
            # If a stranger or a hung file server has it, this client starts one of its own.
            connection = _join(usual) or self._start(usual) or _join(usual) or self._start("")
            if not connection:
                raise _did_not_start("")
            _held[self.name] = connection

    def _start(self, address: str) -> socket.socket | None:
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(address)
            except OSError:
                return None
            listener.listen()
            bound = listener.getsockname()
            try:
                subprocess.run(
                    [sys.executable, "-P", "-m", "space_kernels.fileserver.main", self.name],
                    env={**os.environ, **self._variables},
                    cwd="/",
                    stdin=listener.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,  # the file server closes it once it runs
                    start_new_session=True,
                    timeout=_START_SECONDS,
                    check=True,
                )
            except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                raise _did_not_start(last_lines(error.stderr or b"")) from None
        return _join(bound)


def _join(address: str | bytes) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_GREETING_SECONDS)
    with contextlib.suppress(OSError):
        connection.connect(address)
        if peer_uid(connection) == os.geteuid() and connection.recv(1):
            connection.setblocking(False)
            return connection
    connection.close()
    return None


def _did_not_start(output: str) -> SpaceKernelsError:
    return SpaceKernelsError(
        "The process that serves your files to your kernels did not start.",
        f"Check that {sys.executable} can import space_kernels, and your limit on processes.",
        output,
    )
