"""The files that the guest's kernel knows by number, and where each one is now."""

import itertools
import stat
from collections.abc import Generator
from typing import TypeVar

from guest.mount.private import PrivateFolder, shelf
from guest.mount.protocol import ROOT
from space_kernels.workspace.calls import Message

T = TypeVar("T")
# Work that needs the host. It yields a call, and resumes with the reply or with its OSError.
Steps = Generator[Message, Message, T]


class Node:
    # Defaults are on the class because one node is made for every file that is looked up.
    lookups = 0
    opens = 0
    readable = True
    version = 0
    cached_version = 0  # of the pages that the kernel holds
    content: bytes | None = None  # of a small file, as its latest lookup found it
    gone = False  # No path leads to it any more.
    orphan = False  # Open but unlinked: it lives on in a spare file.

    def __init__(self, number: int, kind: int, private: bool, path: bytes) -> None:
        self.number = number
        self.kind = kind
        self.private = private
        self.path = path  # in the private folder or the host's
        self.parent: Node | None = None
        self.name = b""
        self.children: dict[bytes, Node] = {}


class Nodes:
    def __init__(self, private: PrivateFolder) -> None:
        self.by_number = {ROOT: Node(ROOT, stat.S_IFDIR, False, b"")}
        self._private = private
        self._numbers = itertools.count(ROOT + 1)

    def locate(self, parent: Node, name: bytes) -> tuple[bool, bytes]:
        """Returns whether an entry is private, and its path on that side."""
        if not parent.private:
            kept = shelf(parent.path) + b"/" + name
            if self._private.exists(kept):
                return True, kept
        return parent.private, parent.path + b"/" + name

    def remember(self, parent: Node, name: bytes, kind: int, private: bool, path: bytes) -> Node:
        node = parent.children.get(name)
        if node is None or node.kind != kind or node.path != path:
            if node is not None:
                self.drop(parent, name)
            node = Node(next(self._numbers), kind, private, path)
            node.parent, node.name = parent, name
            self.by_number[node.number] = parent.children[name] = node
        node.lookups += 1
        return node

    def forget(self, number: int, lookups: int) -> None:
        node = self.by_number[number]
        node.lookups -= lookups
        if node.lookups <= 0 and number != ROOT:
            del self.by_number[number]
            if node.parent is not None:
                del node.parent.children[node.name]

    def drop(self, parent: Node, name: bytes, spare: bytes | None = None) -> None:
        """Notes that a name is gone. `spare` is a copy for those who have the file open."""
        node = parent.children.pop(name, None)
        if node is None:
            return
        node.parent = None
        if spare is not None:
            node.private, node.path, node.orphan = True, spare, True
            return
        pending = [node]
        while pending:
            node = pending.pop()
            node.gone = True
            pending += node.children.values()

    def move(self, parent: Node, name: bytes, new_parent: Node, new_name: bytes) -> None:
        node = parent.children.pop(name)
        node.parent, node.name = new_parent, new_name
        new_parent.children[new_name] = node
        pending = [(new_parent, node)]
        while pending:
            parent, node = pending.pop()
            node.private, node.path = self.locate(parent, node.name)
            pending += [(node, child) for child in node.children.values()]
