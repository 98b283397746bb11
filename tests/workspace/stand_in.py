"""For stack.py: a child process in place of one kernel's agent, link and daemon.

It adds a byte to FOLDER/calls for each call, and a line to FOLDER/notices for each notice.
"""

import ctypes
import json
import os
import select
import socket
import sys
from collections import deque
from pathlib import Path

from guest.mount.session import FuseSession
from space_kernels.workspace.calls import repeated
from space_kernels.workspace.host.shares import Share
from space_kernels.workspace.host.view import View

FOLDER = Path(sys.argv[1])
HOST, OTHER = FOLDER / "host", FOLDER / "other"
_controls = {}


def notices():
    """Those since the last look, as reasons and relative paths."""
    lines = (FOLDER / "notices").read_text().splitlines()
    os.truncate(FOLDER / "notices", 0)
    return list(dict.fromkeys(tuple(json.loads(line)) for line in lines))


def order(word):
    """suspend, resume or rewind the first kernel."""
    _controls["mount"].send(word.encode())
    assert _controls["mount"].recv(1)


def start(name, device, **options):
    _controls[name], control = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        for each in _controls.values():
            each.close()
        _drop_capabilities()
        _serve(name, device, control, **options)
        os._exit(0)
    os.close(device)
    control.close()


def _drop_capabilities():
    """The daemon is an ordinary user, whom file modes bind."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, none):
        raise OSError(ctypes.get_errno(), "Cannot drop capabilities")


def _serve(name, device, control, *, shares=None, show=(), replay=False, draft=False):
    shares = shares or {"": not draft}
    shares = [Share(str(HOST / path), write, tuple(show), ()) for path, write in shares.items()]
    link = deque()
    session = FuseSession(link.append, FOLDER / f"{name}-spare")
    session.point(device, bytes(HOST))
    session.show((os.fsencode(share.root) for share in shares), bytes(HOST) * draft)
    server = View(shares)
    appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    calls, told = (os.open(FOLDER / each, appending) for each in ("calls", "notices"))
    while True:
        seconds = session.tend()
        ready = select.select([device, control], [], [], 0 if link and server else seconds)[0]
        if control in ready:
            if not (word := control.recv(16)):
                return
            if server:
                server.close()
            server = None if word == b"suspend" else View(shares)
            if word == b"rewind":
                link.clear()
                session.begin_epoch()
            control.send(b".")
        elif ready:  # Requests go first, so that they pile up behind calls as on a slow link.
            session.on_readable(device)
        elif link and server:
            call = link.popleft()
            if replay:  # The call takes effect, its reply is lost, and a new server takes over.
                server.handle(call)
                server.close()
                server, call = View(shares), repeated(call)
            os.write(calls, call[0][:1])
            reply, said = server.handle(call)
            for notice in said:
                line = json.dumps([notice.reason, os.path.relpath(notice.path, HOST)])
                os.write(told, f"{line}\n".encode())
            session.on_reply(reply)
