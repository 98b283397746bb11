"""Writes to /dev/fuse."""

import contextlib
import os
import queue
import threading

from guest.mount import protocol as fuse
from guest.mount.nodes import Node
from guest.mount.protocol import OUT_HEADER
from space_kernels.workspace.calls import Message


def answer(device: int, unique: int, parts: Message, error: int = 0) -> None:
    header = OUT_HEADER.pack(OUT_HEADER.size + sum(map(len, parts)), -error, unique)
    try:  # noqa: SIM105 (contextlib.suppress would cost three calls on every request)
        os.writev(device, (header, *parts))
    except FileNotFoundError:
        pass  # The kernel has given up on the request.


class Invalidator:
    """It has a thread, because the kernel first waits for the file's reads, which we answer."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[list[Node], int, int]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def answer_after(self, outdated: list[Node], device: int, unique: int) -> None:
        self._jobs.put((outdated, device, unique))
        if not self._thread:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def _work(self) -> None:
        while True:
            outdated, device, unique = self._jobs.get()
            for node in outdated:
                with contextlib.suppress(OSError):
                    notice = fuse.INVALIDATE_OUT.pack(node.number)
                    answer(node.device, 0, [notice], -fuse.NOTIFY_INVAL_INODE)
            answer(device, unique, [])
