"""Waits for things that happen in other processes, where possible without polling."""

import contextlib
import ctypes
import os
import select
import time

from tests.support.notebook import PATIENCE

IN_CHANGES = 0x3C8  # closed after writing, moved, created, deleted


def wait_for_exit(pid):
    with contextlib.suppress(ProcessLookupError):
        handle = os.pidfd_open(pid)
        try:
            assert select.select([handle], [], [], PATIENCE)[0], f"process {pid} still runs"
        finally:
            os.close(handle)


def wait_in_folder(folder, condition):
    """Return once `condition` holds. It is tried again at each change to the folder."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init(), "rb", buffering=0) as changes:
        assert libc.inotify_add_watch(changes.fileno(), os.fsencode(folder), IN_CHANGES) >= 0
        while not condition():
            assert select.select([changes], [], [], PATIENCE)[0], f"nothing happened in {folder}"
            changes.read(65536)


def poll_until(condition):
    """For the state of a server that announces no change."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
