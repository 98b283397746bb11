"""The process that makes network namespaces, and sockets inside them, for the daemon.

A threaded process cannot enter a user namespace, so the daemon cannot do this itself. It runs as a
script with the standard library alone, to start quickly. Its standard input is a packet socket:
each request gets one reply, and it exits when the daemon's end closes. A child serves each
request, so the helper itself is in no kernel's namespace, and can enter any of them.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
TUNSETIFF, TUNSETPERSIST, TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFNETMASK, SIOCSIFHWADDR = 0x8914, 0x8916, 0x891C, 0x8924
IFF_UP, IFF_TAP, IFF_NO_PI, ARPHRD_ETHER = 0x1, 0x2, 0x1000, 1
CAPABILITY_VERSION, CAP_NET_ADMIN, PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE = 0x20080522, 12, 47, 2

libc = ctypes.CDLL(None, use_errno=True)


class Failure(Exception):
    """Holds the step that failed, and why."""


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(name, error.strerror) from error


def check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def enter_new_namespace() -> bool:
    """Returns whether that took a user namespace as well."""
    if libc.unshare(CLONE_NEWNET) == 0:
        return False
    user, group = os.geteuid(), os.getegid()
    check(libc.unshare(CLONE_NEWUSER))
    # The user is not mapped to root, so a VMM that enters here has no capabilities.
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{user} {user} 1")
    write("/proc/self/gid_map", f"{group} {group} 1")
    # That goes for nft too, unless the one that it needs is made ambient.
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    check(libc.capget(header, sets))
    sets[2] |= 1 << CAP_NET_ADMIN
    check(libc.capset(header, sets))
    arguments = map(ctypes.c_ulong, (PR_CAP_AMBIENT_RAISE, CAP_NET_ADMIN, 0, 0))
    check(libc.prctl(PR_CAP_AMBIENT, *arguments))
    check(libc.unshare(CLONE_NEWNET))
    return True


def make_tap(plan: dict[str, Any]) -> None:
    def request(data: bytes, name: str = plan["tap"]) -> bytes:
        return struct.pack("16s24s", name.encode(), data)

    def address(text: str) -> bytes:
        return request(struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(text)))

    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, TUNSETIFF, request(struct.pack("H", IFF_TAP | IFF_NO_PI)))
        fcntl.ioctl(tun, TUNSETOWNER, os.geteuid())
        fcntl.ioctl(tun, TUNSETPERSIST, 1)
    # The firewall holds without these; a container may not let them be set.
    for setting, value in ((f"ipv6/conf/{plan['tap']}/disable_ipv6", 1), ("ipv4/icmp_ratemask", 0)):
        with contextlib.suppress(OSError):
            write(f"/proc/sys/net/{setting}", str(value))
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        mac = bytes.fromhex(plan["mac"].replace(":", ""))
        fcntl.ioctl(control, SIOCSIFHWADDR, request(struct.pack("H6s", ARPHRD_ETHER, mac)))
        fcntl.ioctl(control, SIOCSIFADDR, address(plan["address"]))
        fcntl.ioctl(control, SIOCSIFNETMASK, address(plan["netmask"]))
        fcntl.ioctl(control, SIOCSIFFLAGS, request(struct.pack("H", IFF_UP)))


def listen(plan: dict[str, Any]) -> list[int]:
    with step("sockets"), socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        # The connections of a killed daemon linger on this port.
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tcp.bind((plan["address"], plan["proxy_port"]))
        tcp.listen(1024)
        udp.bind((plan["address"], plan["dns_port"]))
        return [tcp.detach(), udp.detach()]


def create(plan: dict[str, Any]) -> list[int]:
    """The TCP listener, the DNS socket, the network namespace, and any user namespace."""
    with step("namespace"):
        kinds = ("net", "user") if enter_new_namespace() else ("net",)
        handles = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds]
    with step("tap"):
        make_tap(plan)
    with step("firewall"):
        command = [plan["nft"], "-f", "-"]
        done = subprocess.run(command, input=plan["firewall"], capture_output=True, text=True)
    if done.returncode:
        raise Failure("firewall", done.stderr[-2000:])
    return [*listen(plan), *handles]


def carry_out(request: dict[str, Any], namespaces: list[int]) -> list[int]:
    if request["op"] == "create":
        return create(request)
    with step("sockets"):
        for handle in reversed(namespaces):  # the user namespace gives the right to the other
            check(libc.setns(handle, 0))
        return listen(request) if request["op"] == "listen" else [socket.socket().detach()]


def answer(daemon: socket.socket, message: bytes, given: list[int]) -> None:
    made: list[int] = []
    failure: tuple[str, ...] = ()
    try:
        made = carry_out(json.loads(message), given)
    except Failure as error:
        failure = error.args
    socket.send_fds(daemon, [json.dumps(failure).encode()], made)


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
