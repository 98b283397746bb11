"""Puts this process where a user's server would be: another uid, and files of its own."""

import ctypes
import os
import sys
from pathlib import Path

from tests.support.cache import REPOSITORY

CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE, PR_SET_DUMPABLE = 0x20000, 0x1000, 0x4000, 0x40000, 4
libc = ctypes.CDLL(None)


def _mount(source, target, kind=None, flags=0, options=None):
    assert libc.mount(source, os.fsencode(target), kind, flags, options) == 0


def _bring_python():
    """It may be installed below a folder that only root can enter, which becomes an empty one."""
    needed = sorted({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, REPOSITORY)})
    handles = [os.open(folder, os.O_PATH) for folder in needed]
    for folder, handle in zip(needed, handles, strict=True):
        for above in reversed(folder.parents):
            if above.exists() and not above.stat().st_mode & 0o001:
                _mount(b"empty", above, b"tmpfs", options=b"mode=755")
        if not folder.exists():
            folder.mkdir(parents=True)
            _mount(b"/proc/self/fd/%d" % handle, folder, flags=MS_BIND | MS_REC)


def move_in(uid, home):
    """`home` gets a file system of its own, with one file, `roots`, that the user cannot read."""
    assert libc.unshare(CLONE_NEWNS) == 0
    _mount(None, "/", flags=MS_REC | MS_PRIVATE)
    os.umask(0o022)
    _bring_python()
    _mount(b"home", home, b"tmpfs", options=b"uid=%d,mode=700" % uid)
    Path(home, "roots").write_text("secret")
    Path(home, "roots").chmod(0o600)
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    libc.prctl(PR_SET_DUMPABLE, 1)  # as after an exec
