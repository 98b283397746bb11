"""Reads and copies entries on either side: the host's folder, or the private one."""

import stat
from collections.abc import Iterator

from guest.mount.nodes import Steps
from guest.mount.private import PrivateFolder, shelf
from space_kernels.workspace import calls
from space_kernels.workspace.calls import ATTR, CURSOR, DIRENT, MAX_DATA, Message, pack


class Copy:
    """A record of a tree's copy, by paths relative to its top."""

    def __init__(self) -> None:
        self.made: list[tuple[bytes, int]] = []  # with their modes, parents first
        self.refused: list[bytes] = []  # what the host would not hold


class Sides:
    def __init__(self, private: PrivateFolder) -> None:
        self._private = private

    def ask(self, private: bool, call: Message) -> Steps[Message]:
        return self._private.call(call) if private else (yield call)

    def listing(self, private: bool, path: bytes) -> Steps[bytes]:
        """Returns a directory as FUSE records, with a host directory's private entries."""
        records = bytearray()
        kept = [] if private else self._private.names(shelf(path))
        yield from self._extend(records, private, path, b"/".join(kept)[:MAX_DATA])
        if kept:
            yield from self._extend(records, True, shelf(path), b"./..")
        return bytes(records)

    def copy(self, private: bool, old: bytes, new: bytes, record: Copy) -> Steps[None]:
        """Copies a tree from the side that `private` names to the other side."""
        pending = [b""]
        finish = []
        while pending:
            tail = pending.pop()
            attr = (yield from self.ask(private, pack(calls.STAT, old + tail)))[1]
            _, size, _, atime, mtime, _, atime_ns, mtime_ns, _, mode, _, _ = ATTR.unpack(attr)
            target = b""
            if stat.S_ISLNK(mode):
                target = (yield from self.ask(private, pack(calls.READLINK, old + tail)))[1]
            make = pack(calls.MAKE, new + tail, target, calls.EXCLUSIVE, stat.S_IFMT(mode) | 0o700)
            try:
                yield from self.ask(not private, make)
            except OSError as error:
                if error.errno != calls.KEEP:
                    raise
                record.refused.append(tail)
                continue
            record.made.append((tail, mode))
            flags = calls.SET_ATIME | calls.SET_MTIME
            if stat.S_ISREG(mode):
                flags |= calls.SET_MODE | calls.RESIZE
                yield from self._copy_content(private, old + tail, new + tail, size)
            elif stat.S_ISDIR(mode):
                flags |= calls.SET_MODE
                records = bytearray()
                yield from self._extend(records, private, old + tail, b"./..")
                pending += [tail + b"/" + name for name in _names(bytes(records))]
            times = calls.TIMES.pack(atime, atime_ns, mtime, mtime_ns)
            finish.append(pack(calls.CHANGE, new + tail, times, flags, mode, size=size))
        # Last, because filling a directory changes its time and needs the right to write.
        for change in reversed(finish):
            yield from self.ask(not private, change)

    def _copy_content(self, private: bool, old: bytes, new: bytes, size: int) -> Steps[None]:
        for offset in range(0, size, MAX_DATA):
            read = pack(calls.READ, old, offset=offset, size=min(MAX_DATA, size - offset))
            data = (yield from self.ask(private, read))[1]
            if data != bytes(len(data)):  # Holes stay holes.
                yield from self.ask(not private, pack(calls.WRITE, new, data, offset=offset))

    def _extend(self, records: bytearray, private: bool, path: bytes, omit: bytes) -> Steps[None]:
        cursor = CURSOR.pack(0)
        while cursor:
            call = pack(calls.LIST, path, omit, offset=CURSOR.unpack(cursor)[0], size=len(records))
            _, page, cursor = yield from self.ask(private, call)
            records += page


def _names(records: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(records):
        _, following, length, _ = DIRENT.unpack_from(records, at)
        yield records[at + DIRENT.size : at + DIRENT.size + length]
        at = following
