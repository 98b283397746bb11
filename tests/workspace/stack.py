"""Runs one check on a real FUSE mount. Start it in a private mount namespace.

    stack.py FOLDER OPTIONS_AS_JSON MODULE FUNCTION [ARGUMENT_AS_JSON ...]

The check runs in FOLDER/mount, which shows FOLDER/host. A child process stands in for the guest's
agent, the link and the daemon, and adds a byte to FOLDER/calls for each call.
"""

import ctypes
import importlib
import json
import os
import select
import sys
from collections import deque
from pathlib import Path

from guest.mount.session import FuseSession, mount_options
from space_kernels.workspace.host.server import WorkspaceServer


def mount(kind, target, options):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"workspace", bytes(target), kind.encode(), 0, options.encode()):
        raise OSError(ctypes.get_errno(), f"Cannot mount {kind}")


def drop_capabilities():
    """The daemon is an ordinary user, whom file modes bind."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, none):
        raise OSError(ctypes.get_errno(), "Cannot drop capabilities")


def serve(fd, stop, folder, *, writable=True, show=(), replay=False):
    def new_server():
        return WorkspaceServer(folder / "host", writable=writable, show=show, conceal=[])

    link = deque()
    session = FuseSession(fd, link.append, folder / "private")
    server = new_server()
    log = os.open(folder / "calls", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    # Requests go first, so that they pile up behind unanswered calls as on a slow link.
    while stop not in (ready := select.select([fd, stop], [], [], 0 if link else None)[0]):
        if ready:
            session.on_readable()
            continue
        if replay:  # The call takes effect, its reply is lost, and a new server takes over.
            server.handle(link[0])
            server.close()
            server = new_server()
            link.clear()
            session.resend()
        os.write(log, link[0][0][:1])
        session.on_reply(server.handle(link.popleft()))


def main(folder, options, module, function, *arguments):
    folder, options = Path(folder), json.loads(options)
    if size := options.pop("host_size", None):
        mount("tmpfs", folder / "host", f"size={size}")
    fd = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    mount("fuse", folder / "mount", mount_options(fd))
    stop, alive = os.pipe()
    if os.fork() == 0:
        os.close(alive)
        drop_capabilities()
        serve(fd, stop, folder, **options)
        return
    os.close(fd)
    check = getattr(importlib.import_module(module), function)
    os.chdir(folder / "mount")
    check(*map(json.loads, arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
