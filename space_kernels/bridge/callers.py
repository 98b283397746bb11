"""Whose a connection is. Output is signed but not hidden, so other users must not subscribe."""

import contextlib
import ipaddress
import os
import socket
import struct
from pathlib import Path

from space_kernels.client.fileserver import peer_uid

_ESTABLISHED = "01"


def is_welcome(connection: socket.socket) -> bool:
    if connection.family == socket.AF_UNIX:
        return peer_uid(connection) in (0, os.geteuid())
    theirs, ours = connection.getpeername()[:2], connection.getsockname()[:2]
    if (uid := _owner(theirs, ours)) is not None:
        return uid in (0, os.geteuid())
    # It is on another machine, which the client let in by its choice of address, or it has gone.
    return not ipaddress.ip_address(theirs[0]).is_loopback


def _owner(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    for table in ("tcp", "tcp6"):
        wanted = [_as_listed(*local, table), _as_listed(*remote, table), _ESTABLISHED]
        with contextlib.suppress(FileNotFoundError), Path("/proc/net", table).open() as rows:
            for row in map(str.split, rows):
                if row[1:4] == wanted:
                    return int(row[7])
    return None


def _as_listed(host: str, port: int, table: str) -> str:
    packed = ipaddress.ip_address(host).packed
    if table == "tcp6" and len(packed) == 4:
        packed = ipaddress.ip_address(f"::ffff:{host}").packed
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{port:04X}"
