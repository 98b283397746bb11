"""The process that makes network namespaces, and sockets inside them, for the daemon.

A threaded process cannot enter a user namespace, so the daemon cannot do this itself. It runs as a
script with the standard library alone, to start quickly. Its standard input is a packet socket:
each request gets one reply, and it exits when the daemon's end closes.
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


def gain_rights() -> bool:
    """Returns whether that took a user namespace."""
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


def create(plan: dict[str, Any], in_user_namespace: bool) -> list[int]:
    """The TCP listener, the DNS socket, the network namespace, and any user namespace."""
    with step("namespace"):
        check(libc.unshare(CLONE_NEWNET))
    with step("tap"):
        make_tap(plan)
    with step("firewall"):
        command = [plan["nft"], "-f", "-"]
        done = subprocess.run(command, input=plan["firewall"], capture_output=True, text=True)
    if done.returncode:
        raise Failure("firewall", done.stderr[-2000:])
    with step("sockets"), socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        tcp.bind((plan["address"], plan["proxy_port"]))
        tcp.listen(1024)
        udp.bind((plan["address"], plan["dns_port"]))
        kinds = ("net", "user") if in_user_namespace else ("net",)
        handles = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds]
        return [tcp.detach(), udp.detach(), *handles]


def socket_in(namespace: int) -> list[int]:
    with step("sockets"):
        check(libc.setns(namespace, CLONE_NEWNET))
        return [socket.socket().detach()]


def serve(daemon: socket.socket) -> None:
    home = None
    in_user_namespace = False
    while True:
        message, given, _, _ = socket.recv_fds(daemon, 65536, 1)
        if not message:
            return
        made: list[int] = []
        failure: tuple[str, ...] = ()
        try:
            if home is None:
                with step("namespace"):
                    in_user_namespace = gain_rights()
                    home = os.open("/proc/self/ns/net", os.O_RDONLY)
            made = socket_in(given[0]) if given else create(json.loads(message), in_user_namespace)
        except Failure as error:
            failure = error.args
        if home is not None:
            # Staying would keep a kernel's namespace alive.
            check(libc.setns(home, CLONE_NEWNET))
        socket.send_fds(daemon, [json.dumps(failure).encode()], made)
        for fd in (*given, *made):
            os.close(fd)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        serve(socket.socket(fileno=sys.stdin.fileno()))
