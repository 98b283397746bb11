"""Finds a file's other names. It may be changed only if the guest could reach every one of them."""

import contextlib
import errno
import itertools
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from space_kernels.workspace.beneath import Beneath, Entry
from space_kernels.workspace.calls import Refusal
from space_kernels.workspace.rules import Rules

MAX_ENTRIES = 500_000
# The guest chooses the names, so it is their bytes that are bounded.
MOST_SEARCHED_BYTES, MOST_ADDED_BYTES = 64 << 20, 8 << 20
_COST_OF_A_NAME = 100
# A file's ctime shows a rename only once the file system's clock has moved on.
_TICK_SECONDS = 0.02


class HardLinks:
    def __init__(self, root: int, rules: Rules) -> None:
        self._root, self._rules = Path(f"/proc/self/fd/{root}"), rules
        self._paths: dict[int, set[bytes]] = {}  # by inode; only hints, checked at each use
        self._searched_ns = self._added_bytes = 0

    def add(self, entry: Entry, new_path: bytes) -> None:
        self._added_bytes += len(entry.path) + len(new_path) + 2 * _COST_OF_A_NAME
        if self._added_bytes > MOST_ADDED_BYTES:
            self._paths, self._searched_ns, self._added_bytes = {}, 0, 0
        known = self._paths.get(entry.status.st_ino, set()) if entry.status.st_nlink > 1 else set()
        known |= {entry.path, new_path}
        self._paths[entry.status.st_ino] = known

    def check_all_inside(self, entry: Entry) -> None:
        status = entry.status
        is_linked = status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)
        if is_linked and self._rules.guarded:
            names = self.names_of(entry)
            if sum(not name.startswith(self._rules.read_only) for name in names) < status.st_nlink:
                raise Refusal(errno.EPERM, "linked_outside")

    def names_of(self, entry: Entry) -> list[bytes]:
        status, names = entry.status, self._confirmed(entry)
        has_moved = len(names) < len(self._paths.get(status.st_ino, ()))
        if len(names) < status.st_nlink and (has_moved or status.st_ctime_ns >= self._searched_ns):
            time.sleep(_TICK_SECONDS)
            self._search()
            names = self._confirmed(entry)
            if os.fstat(entry.fd).st_ctime_ns != status.st_ctime_ns:
                # Another kernel could have moved one name ahead of the count, to be seen twice.
                self._paths.pop(status.st_ino, None)
                self._searched_ns, names = 0, [entry.path]
        return names

    def _confirmed(self, entry: Entry) -> list[bytes]:
        # By directory and name, as a directory that is being renamed can have two paths.
        found: dict[tuple[int, bytes], bytes] = {}
        with contextlib.closing(Beneath(self._root, self._rules)) as beneath:
            for path in self._paths.get(entry.status.st_ino, ()):
                try:
                    other = beneath.entry(path)
                    if os.path.samestat(other.status, entry.status):
                        found[os.fstat(other.parent).st_ino, other.name.lower()] = path
                except OSError:
                    pass
                finally:
                    beneath.release()
        return list(found.values())

    def _search(self) -> None:
        self._searched_ns = time.time_ns() - int(_TICK_SECONDS * 1e9 / 2)
        first: dict[int, bytes] = {}
        self._paths, room = {}, MOST_SEARCHED_BYTES
        for inode, path in itertools.islice(self._entries(), MAX_ENTRIES):
            if (room := room - len(path)) < 0:
                break
            if (earlier := first.setdefault(inode, path)) != path:
                self._paths.setdefault(inode, {earlier}).add(path)

    def _entries(self) -> Iterator[tuple[int, bytes]]:
        pending = [b""]
        while pending:
            directory = pending.pop()
            with contextlib.suppress(OSError), os.scandir(bytes(self._root) + directory) as entries:
                for entry in entries:
                    if self._rules.reaches(path := directory + b"/" + entry.name):
                        yield entry.inode(), path
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(path)
