"""Requests that take a name away: unlink, rmdir and rename.

They change the paths that other requests use, so the session runs each of them alone.
"""

import errno

from guest.mount.nodes import Node, Nodes, Steps
from guest.mount.protocol import ROOT, U64
from guest.mount.spares import Spares
from space_kernels.workspace import calls
from space_kernels.workspace.calls import Message, failure, pack


class Moves:
    def __init__(self, nodes: Nodes, spares: Spares, roots: dict[int, Node]) -> None:
        self._nodes, self._spares, self._roots = nodes, spares, roots

    def unlink(self, parent: Node, body: bytes) -> Steps[Message]:
        name = body[:-1]
        yield from self._displace(parent, name, pack(calls.UNLINK, _child(parent, name).path))
        return []

    def rmdir(self, parent: Node, body: bytes) -> Steps[Message]:
        name = body[:-1]
        yield pack(calls.RMDIR, _child(parent, name).path)
        self._nodes.drop(parent, name)
        return []

    def rename(self, parent: Node, body: bytes) -> Steps[Message]:
        (number,) = U64.unpack_from(body)
        new_parent = self._roots[parent.device] if number == ROOT else self._nodes.by_number[number]
        name, new_name, _ = body[U64.size :].split(b"\0")
        if new_parent.gone:
            raise failure(errno.ESTALE)
        node = _child(parent, name)
        call = pack(calls.RENAME, node.path, new_parent.path + b"/" + new_name)
        yield from self._displace(new_parent, new_name, call)
        self._nodes.move(node, new_parent, new_name)
        return []

    def _displace(self, parent: Node, name: bytes, call: Message) -> Steps[None]:
        """Makes a call that removes or replaces a name, and keeps its file alive if it is open."""
        path = parent.path + b"/" + name
        other = spare = b""
        if opened := self._nodes.open_at(path):
            # A full guest disk must not stop a deletion. The open file goes stale instead.
            try:
                other = (yield pack(calls.OTHER_NAME, path))[1]
                spare = b"" if other else (yield from self._spares.copy(path))
            except OSError:
                opened = []
        try:
            yield call
            for node in opened:
                node.path, node.orphan = other or self._spares.link(spare), not other
                self._nodes.detach(node)
        finally:
            if spare:
                self._spares.discard(spare)
        self._nodes.drop(parent, name)


def _child(parent: Node, name: bytes) -> Node:
    if name not in parent.children:
        raise failure(errno.ESTALE)
    return parent.children[name]
