"""Requests that take a name away: unlink, rmdir and rename.

They change the paths that other requests use, so the session runs each of them alone.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from guest.mount.nodes import Node, Nodes, Steps
from guest.mount.private import PrivateFolder, branch, shelf, slot
from guest.mount.protocol import U64
from guest.mount.sides import Copy, Sides
from space_kernels.workspace import calls
from space_kernels.workspace.calls import Message, failure, pack


class Moves:
    def __init__(self, nodes: Nodes, private: PrivateFolder, sides: Sides) -> None:
        self._nodes = nodes
        self._private = private
        self._sides = sides

    def unlink(self, parent: Node, body: bytes) -> Steps[Message]:
        name = body[:-1]
        node = _child(parent, name)
        steps = self._sides.ask(node.private, pack(calls.UNLINK, node.path))
        yield from self._displace(parent, name, steps)
        return []

    def rmdir(self, parent: Node, body: bytes) -> Steps[Message]:
        name = body[:-1]
        node = _child(parent, name)
        self._check_nothing_kept(node)
        yield from self._sides.ask(node.private, pack(calls.RMDIR, node.path))
        if not node.private:
            self._private.discard(branch(node.path))
        self._nodes.drop(parent, name)
        return []

    def rename(self, parent: Node, body: bytes) -> Steps[Message]:
        new_parent = self._nodes.by_number[U64.unpack_from(body)[0]]
        name, new_name, _ = body[U64.size :].split(b"\0")
        if new_parent.gone:
            raise failure(errno.ESTALE)
        steps = self._move(_child(parent, name), new_parent, new_name)
        yield from self._displace(new_parent, new_name, steps)
        self._nodes.move(parent, name, new_parent, new_name)
        return []

    def _displace(self, parent: Node, name: bytes, steps: Steps[object]) -> Steps[None]:
        """Runs `steps`, which remove or replace a name, and keeps its file alive if it is open."""
        node = parent.children.get(name)
        spare = (yield from self._rescue(node)) if node is not None and node.opens else None
        try:
            yield from steps
        except OSError:
            if spare is not None:
                self._private.discard(spare)
            raise
        self._nodes.drop(parent, name, spare)

    def _rescue(self, node: Node) -> Steps[bytes | None]:
        spare = self._private.spare()
        try:
            if node.private:
                self._private.link(node.path, spare)
            else:
                yield from self._sides.copy(False, node.path, spare, Copy())
        except OSError:
            # A full guest disk must not stop a deletion. The open file goes stale instead.
            self._private.discard(spare)
            return None
        return spare

    def _move(self, node: Node, new_parent: Node, new_name: bytes) -> Steps[None]:
        new = new_parent.path + b"/" + new_name
        replaced = new_parent.children.get(new_name)
        if replaced is not None:
            self._check_nothing_kept(replaced)
        if new_parent.private:
            yield from self._to_private(node, new)
            return
        try:
            yield from self._to_host(node, new)
        except OSError as error:
            if error.errno != calls.KEEP:
                raise
            if replaced is not None and not replaced.private:
                yield pack(calls.UNLINK, new)
            yield from self._to_private(node, slot(new))
        else:
            if replaced is not None and replaced.private:
                self._private.discard(replaced.path)

    def _to_host(self, node: Node, new: bytes) -> Steps[None]:
        if not node.private:
            yield pack(calls.RENAME, node.path, new)
            if node.kind == stat.S_IFDIR:
                self._private.discard(branch(new))
                if self._private.exists(branch(node.path)):
                    self._private.move(branch(node.path), branch(new))
            return
        yield pack(calls.PROBE, new, mode=node.kind)
        staged, copy = _staging_beside(new), Copy()
        try:
            yield from self._sides.copy(True, node.path, staged, copy)
            yield pack(calls.RENAME, staged, new)
        except OSError:
            yield from _remove_from_host(staged, copy)
            raise
        self._private.discard(branch(new))
        for tail in copy.refused:
            self._private.move(node.path + tail, slot(new + tail))
        self._private.discard(node.path)

    def _to_private(self, node: Node, new: bytes) -> Steps[None]:
        if node.private:
            self._private.move(node.path, new)
            return
        if node.kind == stat.S_IFDIR and self._private.names(new):
            raise failure(errno.ENOTEMPTY)
        self._private.make_room(new)
        spare, staged, copy = self._private.spare(), _staging_beside(node.path), Copy()
        try:
            yield from self._sides.copy(False, node.path, spare, copy)
            # The host agrees to let go of the whole tree before any of it is removed.
            yield pack(calls.RENAME, node.path, staged)
        except OSError:
            self._private.discard(spare)
            raise
        for tail in _directories(copy):
            kept = shelf(node.path + tail)
            for name in self._private.names(kept):
                self._private.discard(spare + tail + b"/" + name)
                self._private.move(kept + b"/" + name, spare + tail + b"/" + name)
        self._private.move(spare, new)
        self._private.discard(branch(node.path))
        yield from _remove_from_host(staged, copy)

    def _check_nothing_kept(self, node: Node) -> None:
        if node.kind == stat.S_IFDIR and not node.private and self._private.names(shelf(node.path)):
            raise failure(errno.ENOTEMPTY)


def _child(parent: Node, name: bytes) -> Node:
    if name not in parent.children:
        raise failure(errno.ESTALE)
    return parent.children[name]


def _staging_beside(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] + b"/" + calls.STAGING + os.urandom(16).hex().encode()


def _directories(copy: Copy) -> Iterator[bytes]:
    return (tail for tail, mode in copy.made if stat.S_ISDIR(mode))


def _remove_from_host(top: bytes, copy: Copy) -> Steps[None]:
    """Removes only what was copied, so a file that the host added meanwhile is not lost."""
    for tail, mode in copy.made:
        if stat.S_ISDIR(mode) and not mode & stat.S_IWUSR:
            with contextlib.suppress(OSError):
                yield pack(calls.CHANGE, top + tail, flags=calls.SET_MODE, mode=0o700)
    for tail, mode in reversed(copy.made):
        with contextlib.suppress(OSError):
            yield pack(calls.RMDIR if stat.S_ISDIR(mode) else calls.UNLINK, top + tail)
