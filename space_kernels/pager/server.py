"""Loads one VM's memory: the hot pages, then those that it touches, and the rest behind them."""

import contextlib
import mmap
import os
import re
import select
import socket
import time
from collections import deque
from pathlib import Path

from space_kernels.pager import protocol
from space_kernels.pager.protocol import Files, Job
from space_kernels.pager.userfault import Userfault
from space_kernels.snapshots.layout import CHUNK_BYTES, Kind, Layout, Piece, page_count
from space_kernels.snapshots.manifest import chunk_name
from space_kernels.snapshots.objects import Folder
from space_kernels.snapshots.pages import Pages, open_template
from space_kernels.snapshots.sealing import BrokenSeal, Cipher

# The rest would compete with the first cell. It waits for a lull in the faults, but not for long.
_LULL_SECONDS, _LATEST_SECONDS = 1.0, 10.0
_LARGE_HOLE = re.compile(rb"\x00{512,}")  # each one that is released becomes a mapping
_ZEROS_AHEAD = 64


def _pending(fd: int, layout: Layout) -> mmap.mmap:
    """As the last server left it, if there was one."""
    if os.fstat(fd).st_size != page_count(layout.size):
        stored = bytearray(page_count(layout.size))
        for piece in layout.pieces:
            for page, _, count in piece.runs():
                stored[page : page + count] = b"\1" * count
        os.pwrite(fd, stored, 0)
    return mmap.mmap(fd, 0)


class Server:
    def __init__(self, job: Job, files: Files, daemon: socket.socket) -> None:
        self._files, self._pieces = files, job.layout.pieces
        self._objects, self._cipher = Folder(Path(os.fsdecode(job.store))), Cipher(job.key)
        template = open_template(job.layout, Path(os.fsdecode(job.template)))
        self._pages = Pages(job.layout, self._open, template)
        self._pending = _pending(files.pending, job.layout)
        self._guest = Userfault(files.faults, job.regions)
        self._listener = socket.socket(fileno=files.listener)
        self._daemon: socket.socket | None = daemon
        self._faults: deque[int] = deque()
        self._rest = deque(self._pieces)
        self._skipped: list[Piece] = []
        self._may_fill = self._may_retry = False

    def run(self) -> None:
        """Returns once the VM has all of its memory. Raises ProcessLookupError if it ends first."""
        everything = 0, len(self._pending)
        self._guest.wake(*everything)  # the last server may have read faults and not answered
        for hole in _LARGE_HOLE.finditer(self._pending):
            self._guest.release(hole.start(), hole.end() - hole.start())
        for piece in self._pieces:
            if piece.kind == Kind.HOT:
                self._load_or_wait(piece)
        latest = (now := time.monotonic()) + _LATEST_SECONDS
        fill_at = now + _LULL_SECONDS
        while self._rest or self._skipped:
            can_fill = self._may_fill and self._rest
            self._listen(0 if self._faults else fill_at - time.monotonic() if can_fill else None)
            if self._faults:
                if (now := time.monotonic()) < fill_at:
                    fill_at = min(latest, now + _LULL_SECONDS)
                self._answer(self._faults.popleft())
            elif can_fill and time.monotonic() >= fill_at:
                self._load_or_skip(self._rest.popleft())
        self._guest.release(*everything)
        os.unlink(protocol.SOCKET, dir_fd=self._files.folder)

    def _answer(self, page: int) -> None:
        if piece := self._pages.piece_at(page):
            self._load_or_wait(piece)
            zeros = 1  # in case the balloon has taken it
        else:
            ahead = range(page, min(page + _ZEROS_AHEAD, len(self._pending)))
            zeros = next((n for n in ahead if self._pages.piece_at(n)), ahead.stop) - page
        while not self._guest.zero(page, zeros):
            self._listen(0.001)

    def _open(self, chunk: bytes) -> bytes:
        name = chunk_name(chunk)
        return self._cipher.open(name, self._objects.get(name) or b"", CHUNK_BYTES)

    def _load(self, piece: Piece) -> bool:
        """False if its chunk cannot be read."""
        data, pending = b"", self._pending
        for first, slot, count in piece.runs():
            while (page := pending.find(b"\1", first, first + count)) != -1:
                try:
                    data = data or self._pages.content(piece)
                except (BrokenSeal, OSError):
                    return False
                wanted = len(pending[page : first + count].partition(b"\0")[0])
                done = self._guest.copy(page, wanted, data, slot + page - first)
                pending[page : page + done] = bytes(done)
                if not done:
                    self._listen(0.001)
        return True

    def _load_or_wait(self, piece: Piece) -> None:
        while not self._load(piece):
            self._may_retry = False
            self._tell(protocol.NEEDED + piece.chunk)
            while not self._may_retry:
                self._listen(None)

    def _load_or_skip(self, piece: Piece) -> None:
        if not self._load(piece):
            self._skipped.append(piece)
            self._tell(protocol.SKIPPED + piece.chunk)

    def _listen(self, seconds: float | None) -> None:
        files, poller = self._files, select.poll()
        for source in (files.vm, files.faults, self._listener, self._daemon):
            if source is not None:
                poller.register(source, select.POLLIN)
        ready = dict(poller.poll(None if seconds is None else max(0, 1000 * seconds)))
        if files.vm in ready:
            raise ProcessLookupError
        if files.faults in ready:
            faults, removed = self._guest.read()
            self._faults += faults
            for pages in removed:
                self._pending[pages.start : pages.stop] = bytes(len(pages))
        if self._daemon and self._daemon.fileno() in ready:
            self._hear(self._daemon)
        if files.listener in ready:
            self._daemon = self._listener.accept()[0]
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._daemon, [protocol.FILES], files)
            self._retry()  # the new daemon has not heard what the last one was asked

    def _hear(self, daemon: socket.socket) -> None:
        message = b""
        with contextlib.suppress(ConnectionError):
            message = daemon.recv(protocol.LONGEST_MESSAGE)
        if not message:
            self._daemon = None
        elif message == protocol.RETRY:
            self._retry()
        elif message == protocol.FILL:
            self._may_fill = True

    def _retry(self) -> None:
        self._may_retry = True
        self._rest += self._skipped
        self._skipped.clear()

    def _tell(self, message: bytes) -> None:
        if self._daemon:
            with contextlib.suppress(ConnectionError):
                self._daemon.send(message)
