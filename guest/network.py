"""Sets up the guest's one network interface. The image need not have a tool for it."""

import fcntl
import socket
import struct
from pathlib import Path

_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x890B, 0x8914, 0x8916, 0x891C
_IFF_UP, _RTF_UP_GATEWAY = 1, 3


def _address(text: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(text))


def _control(request: int, data: bytes) -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, request, data)


def bring_up(interface: bytes) -> None:
    _control(_SIOCSIFFLAGS, struct.pack("16sH22x", interface, _IFF_UP))


def configure(address: str, netmask: str, gateway: str) -> None:
    Path("/proc/sys/net/ipv6/conf/eth0/disable_ipv6").write_text("1")
    for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, netmask)):
        _control(request, struct.pack("16s24s", b"eth0", _address(value)))
    bring_up(b"eth0")
    anywhere = _address("0.0.0.0")
    route = struct.pack("8x16s16s16sH62x", anywhere, _address(gateway), anywhere, _RTF_UP_GATEWAY)
    _control(_SIOCADDRT, route)
