"""The process that makes network namespaces, and sockets inside them, for the daemon.

A threaded process cannot enter a user namespace, so the daemon cannot do this itself. Its standard
input is a packet socket: each request gets one reply, and it exits when the daemon's end closes. A
child serves each request, so the helper itself is in no kernel's namespace, and can enter any.
"""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from space_kernels.base import libc
from space_kernels.netns import apparmor, layout, tap

CAPABILITY_VERSION, CAP_NET_ADMIN, PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE = 0x20080522, 12, 47, 2

# Everything is redirected, since only a packet that arrives here can be rejected at once.
_FIREWALL = f"""
table ip capture {{
    chain prerouting {{
        type nat hook prerouting priority -100;
        meta l4proto tcp redirect to :{layout.PROXY_PORT}
        redirect
    }}
}}
table ip guard {{
    chain input {{
        type filter hook input priority 0; policy drop;
        ct state established,related accept
        tcp dport {layout.PROXY_PORT} accept
        udp dport {layout.DNS_PORT} accept
        meta l4proto tcp reject with tcp reset
        reject
    }}
    chain forward {{
        type filter hook forward priority 0; policy drop;
    }}
}}
"""


class Failure(Exception):
    """Holds the step that failed, and why."""


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(name, error.strerror) from error


def enter_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", libc.CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def enter_new_namespace() -> bool:
    """Returns whether that took a user namespace as well."""
    with contextlib.suppress(OSError):
        libc.call("unshare", libc.CLONE_NEWNET)
        return False
    # The user is not mapped to root, so a VMM that enters here has no capabilities.
    apparmor.enter_user_namespace() if apparmor.has_helper() else enter_user_namespace()
    # That goes for nft too, unless the one that it needs is made ambient.
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    libc.call("capget", header, sets)
    sets[2] |= 1 << CAP_NET_ADMIN
    libc.call("capset", header, sets)
    arguments = map(ctypes.c_ulong, (PR_CAP_AMBIENT_RAISE, CAP_NET_ADMIN, 0, 0))
    libc.call("prctl", PR_CAP_AMBIENT, *arguments)
    libc.call("unshare", libc.CLONE_NEWNET)
    return True


def listen() -> list[int]:
    with step("sockets"), socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        # The connections of a killed daemon linger on this port.
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tcp.bind((layout.GATEWAY_ADDRESS, layout.PROXY_PORT))
        tcp.listen(1024)
        udp.bind((layout.GATEWAY_ADDRESS, layout.DNS_PORT))
        return [tcp.detach(), udp.detach()]


def create(nft: str) -> list[int]:
    """The TCP listener, the DNS socket, the network namespace, and any user namespace."""
    with step("namespace"):
        kinds = ("net", "user") if enter_new_namespace() else ("net",)
        handles = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds]
    with step("tap"):
        tap.give_to(os.geteuid())
        tap.bring_up()
    with step("firewall"):
        done = subprocess.run([nft, "-f", "-"], input=_FIREWALL, capture_output=True, text=True)
    if done.returncode:
        raise Failure("firewall", done.stderr[-2000:])
    return [*listen(), *handles]


def carry_out(request: dict[str, str], namespaces: list[int]) -> list[int]:
    if request["op"] == "create":
        return create(request["nft"])
    with step("sockets"):
        for handle in reversed(namespaces):  # the user namespace gives the right to the other
            libc.call("setns", handle, 0)
        return listen() if request["op"] == "listen" else [socket.socket().detach()]


def answer(daemon: socket.socket, message: bytes, given: list[int]) -> None:
    """The reply is empty, or else the step that failed and why."""
    try:
        socket.send_fds(daemon, [b"[]"], carry_out(json.loads(message), given))
    except Failure as error:
        daemon.send(json.dumps(error.args).encode())


def serve(daemon: socket.socket) -> None:
    while True:
        message, given, _, _ = socket.recv_fds(daemon, 65536, 2)
        if not message:
            return
        if not (child := os.fork()):
            answer(daemon, message, given)
            os._exit(0)
        for fd in given:
            os.close(fd)
        if os.waitpid(child, 0)[1]:
            return  # it may not have answered


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        serve(socket.socket(fileno=sys.stdin.fileno()))
