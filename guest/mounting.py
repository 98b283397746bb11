"""mount(2) and umount(2), which Python lacks."""

import ctypes
import os
from pathlib import Path

TRACING = Path("/mnt/tracing")
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOATIME = 1, 2, 4, 0x400
_MS_BIND, _MS_REC, _MNT_DETACH = 0x1000, 0x4000, 2
libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str, options: str = "", flags: int = 0) -> None:
    os.makedirs(target, exist_ok=True)
    source_, target_, kind_, options_ = map(os.fsencode, (source, target, kind, options))
    if libc.mount(source_, target_, kind_, ctypes.c_ulong(flags), options_):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


def bind(source: str, target: str) -> None:
    mount(source, target, "", flags=_MS_BIND | _MS_REC)


def unmount(target: str) -> None:
    libc.umount2(os.fsencode(target), _MNT_DETACH)
