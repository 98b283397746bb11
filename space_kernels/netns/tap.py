"""The tap of the calling thread's network namespace."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from space_kernels.netns import layout


@contextlib.contextmanager
def _netlink() -> Iterator[Any]:
    try:
        with IPRoute() as netlink:
            yield netlink
    except NetlinkError as error:
        raise OSError(*error.args) from error


def give_to(uid: int) -> None:
    """Lets that user open the tap, which is made if it is not there."""
    with _netlink() as netlink:
        netlink.link("add", ifname=layout.TAP, kind="tuntap", mode="tap", uid=uid)


def bring_up() -> None:
    # The firewall holds without these; a container may not let them be set.
    for setting, value in ((f"ipv6/conf/{layout.TAP}/disable_ipv6", 1), ("ipv4/icmp_ratemask", 0)):
        with contextlib.suppress(OSError):
            Path("/proc/sys/net", setting).write_text(str(value))
    index = socket.if_nametoindex(layout.TAP)
    with _netlink() as netlink:
        netlink.addr(
            "add", index=index, address=layout.GATEWAY_ADDRESS, prefixlen=layout.PREFIX_LENGTH
        )
        netlink.link("set", index=index, address=layout.TAP_MAC, state="up")
