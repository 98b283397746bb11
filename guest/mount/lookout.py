"""Finds uses of a shared folder that differ from a local kernel's, and that FUSE never hears of.

It reads /proc soon after the folders were used, for at most a hundredth of one CPU's time. It has
a thread, because a process that it asks about may be waiting for the agent.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from space_kernels.workspace.locks import SHARED_MEMORY

_SHORTEST_PAUSE, _PAUSE_PER_WORK = 0.5, 100
_MOST_REFRESHED = 256
_MOUNT = re.compile(rb"^\d+ \d+ 0:(\d+) .* - fuse workspace ", re.MULTILINE)
_SHARED_MAP = re.compile(rb" .(.).s \w+ 00:(\w+) \d+ +(/.*)")
_WATCH = re.compile(rb"^inotify .* sdev:(\w+)", re.MULTILINE)
_LOCKED = re.compile(rb"^lock:.* 00:(\w+):\d+ ", re.MULTILINE)
_IN_LOCK_TABLE = re.compile(rb" 00:(\w+):(\d+) ")

Finding = tuple[bytes, bytes]  # one of `calls.DIFFERENCES`, and a path


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def _devices() -> set[int]:
    return {int(minor) for minor in _MOUNT.findall(_read("/proc/self/mountinfo"))}


def locked_directories() -> set[int]:
    """Their inodes. Linux lists no other locks of ours. It can take milliseconds to answer."""
    found = _IN_LOCK_TABLE.findall(_read("/proc/locks"))
    devices = _devices() if found else set()
    return {int(inode) for device, inode in found if int(device, 16) in devices}


def _in_descriptors(process: str, devices: set[int]) -> Iterator[Finding]:
    for number in os.listdir(f"{process}/fd"):
        with contextlib.suppress(OSError):
            path = os.readlink(os.fsencode(link := f"{process}/fd/{number}"))
            is_watch = path == b"anon_inode:inotify"
            if is_watch or path.startswith(b"/"):
                facts = _read(f"{process}/fdinfo/{number}")
                found = (_WATCH if is_watch else _LOCKED).findall(facts)
                if any(int(device, 16) in devices for device in found):
                    if is_watch:
                        yield b"watched", b""
                    elif os.path.isdir(link):
                        yield b"directory_lock", path


def look(processes: Iterable[str]) -> set[Finding]:
    """Also brings the files that they have mapped only to read up to date."""
    devices = _devices()
    findings: set[Finding] = set()
    only_read: set[bytes] = set()
    written: set[bytes] = set()
    for process in (f"/proc/{pid}" for pid in processes):
        with contextlib.suppress(OSError):
            findings.update(_in_descriptors(process, devices))
        for right, device, path in _SHARED_MAP.findall(_read(f"{process}/maps")):
            # The host keeps those files to one place at a time.
            if int(device, 16) in devices and not path.endswith((b" (deleted)", *SHARED_MEMORY)):
                (written if right == b"w" else only_read).add(path)
    for path in sorted(only_read - written)[:_MOST_REFRESHED]:
        with contextlib.suppress(OSError):
            os.stat(path)  # Linux drops the pages of a file whose time has changed
    return findings | {(b"mapped", path) for path in written}


class Lookout:
    """`fd` becomes readable when there is something to `take`."""

    def __init__(self, processes: Callable[[], Iterable[str]]) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._processes = processes
        self._news: list[Finding] = []
        self._stirred = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def stir(self) -> None:
        if not self._stirred.is_set():
            self._stirred.set()

    def take(self) -> Iterator[Finding]:
        os.eventfd_read(self.fd)
        while self._news:
            yield self._news.pop()

    def _work(self) -> None:
        known: set[Finding] = set()
        pause = _SHORTEST_PAUSE
        while self._stirred.wait():
            time.sleep(pause)
            self._stirred.clear()
            began, found = time.thread_time(), look(self._processes())
            pause = max(_SHORTEST_PAUSE, _PAUSE_PER_WORK * (time.thread_time() - began))
            if found - known:
                self._news.extend(found - known)
                os.eventfd_write(self.fd, 1)
            known = found
