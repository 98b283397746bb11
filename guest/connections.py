"""Finds out which of the guest's connections the host still has, so that Linux resets the others.

TCP learns that its peer is gone only when it sends, and a blocked reader sends nothing. So each
connection is handed a SYN in its peer's name, which it must answer with an ACK (RFC 5961, 4.2).
The host ignores that on a connection that it has, and answers any other with a reset.
"""

import contextlib
import socket
import struct
import time
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

# ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT: a program may be waiting on these.
_OPEN = ("01", "04", "05", "08")
# Nothing repeats a lost ACK or reset. Linux answers at most one stray segment in 0.5 s.
_ROUNDS, _ROUND_SECONDS = 3, 0.6
_SYN = 0x02


class End(NamedTuple):
    address: IPv4Address
    port: int


def _end(text: str) -> End | None:
    """Java and others reach IPv4 through IPv6 sockets."""
    words, _, port = text.partition(":")
    packed = b"".join(bytes.fromhex(words[at : at + 8])[::-1] for at in range(0, len(words), 8))
    address = IPv4Address(packed) if len(packed) == 4 else IPv6Address(packed).ipv4_mapped
    return End(address, int(port, 16)) if address else None


def _outside_connections() -> set[tuple[End, End]]:
    found = set()
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/thread-self/net/{name}") as table:
            for _, local, remote, state, *_ in map(str.split, table):
                if state in _OPEN and (ours := _end(local)) and (theirs := _end(remote)):
                    found.add((ours, theirs))
    return {(a, b) for a, b in found if a.address != b.address and not b.address.is_loopback}


def _syn(source: End, target: End) -> bytes:
    """An IP packet. Linux fills in its length and the outer checksum."""
    addresses = source.address.packed + target.address.packed
    segment = struct.pack("!HH8xBB6x", source.port, target.port, 5 << 4, _SYN)
    summed = addresses + struct.pack("!HH", socket.IPPROTO_TCP, len(segment)) + segment
    checksum = -int.from_bytes(summed) % 0xFFFF
    header = struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_TCP) + addresses
    return header + segment[:16] + checksum.to_bytes(2) + segment[18:]


class Probes:
    def __init__(self) -> None:
        self._due: list[float] = []

    def begin(self) -> None:
        self._due = [time.monotonic() + each * _ROUND_SECONDS for each in range(_ROUNDS)]

    def tend(self) -> float | None:
        """Returns the seconds until it should be called again."""
        if self._due and self._due[0] <= time.monotonic():
            del self._due[0]
            with contextlib.suppress(OSError):  # process 1 must outlive a shortage
                self._probe()
        return max(0, self._due[0] - time.monotonic()) if self._due else None

    def _probe(self) -> None:
        if not (connections := _outside_connections()):
            self._due.clear()
            return
        with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
            for ours, theirs in connections:
                with contextlib.suppress(OSError):
                    raw.sendto(_syn(theirs, ours), socket.MSG_DONTWAIT, (str(ours.address), 0))
