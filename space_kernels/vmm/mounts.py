"""Mounts in a thread's own namespace. The host never sees them, and no crash leaves them behind."""

import ctypes
import os
from pathlib import Path

from space_kernels.base import libc

_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _REC, _SLAVE = 0x1000, 0x4000, 0x80000


def _mount(source: Path | str, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    words = map(os.fsencode, (source, target, kind))
    libc.call("mount", *words, ctypes.c_ulong(flags), options.encode())


def detach_thread(start_from: int | None = None) -> None:
    """Give this thread, for good, a copy of its mounts or of those in another namespace."""
    if start_from is not None:
        libc.call("unshare", libc.CLONE_FS)
        libc.call("setns", start_from, libc.CLONE_NEWNS)
    libc.call("unshare", libc.CLONE_NEWNS)
    _mount("", Path("/"), _REC | _SLAVE)


def mount_ram(target: Path, size: int = 0) -> None:
    """A size of 0 sets no limit."""
    target.mkdir(mode=0o700, exist_ok=True)
    _mount("tmpfs", target, _NOSUID, "tmpfs", f"size={size},nr_inodes=1024,mode=700,huge=never")


def show_file(source: Path, target: Path, *, writable: bool) -> None:
    target.touch()
    _mount(source, target, _BIND)
    _mount("", target, _REMOUNT | _BIND | _NOSUID | _NODEV | _NOEXEC | (0 if writable else _RDONLY))
