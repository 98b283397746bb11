"""The files that the guest's kernel knows by number, and where each one is now."""

import itertools
import stat
from collections.abc import Generator
from typing import TypeVar

from guest.mount.protocol import ROOT
from space_kernels.workspace.calls import Message

T = TypeVar("T")
# Work that needs the host. It yields a call, and resumes with the reply or with its OSError.
Steps = Generator[Message, Message, T]


class Node:
    """One name of a file. Hard links to it have nodes of their own, and the same `inode`."""

    # Defaults are on the class because one node is made for every file that is looked up.
    lookups = 0
    opens = 0
    inode = 0
    readable = True
    version = 0
    cached_version = 0  # of the pages that the kernel holds
    content: bytes | None = None  # of a small file, as its latest lookup found it
    is_mapped = False  # and written that way, since it was opened
    gone = False  # No path leads to it any more.
    orphan = False  # Open but unlinked: it lives on in a spare file.

    def __init__(self, device: int, number: int, kind: int, path: bytes) -> None:
        self.device = device  # the /dev/fuse descriptor of its mount
        self.number = number
        self.kind = kind
        self.path = path  # in the guest, or an orphan's among the spare files
        self.parent: Node | None = None
        self.name = b""
        self.children: dict[bytes, Node] = {}


class Nodes:
    def __init__(self) -> None:
        self.by_number: dict[int, Node] = {}  # of all mounts, but for their roots
        self.open: set[Node] = set()
        self._numbers = itertools.count(ROOT + 1)

    def remember(self, parent: Node, name: bytes, kind: int, inode: int) -> Node:
        node = parent.children.get(name)
        if node is not None and node.kind != kind:
            self.drop(parent, name)
        elif node is not None and node.opens and node.inode != inode:
            self.detach(node)  # the host has put another file in its place
        if (node := parent.children.get(name)) is None:
            node = Node(parent.device, next(self._numbers), kind, parent.path + b"/" + name)
            node.parent, node.name = parent, name
            self.by_number[node.number] = parent.children[name] = node
        node.inode = inode
        node.lookups += 1
        return node

    def forget(self, number: int, lookups: int) -> None:
        if node := self.by_number.get(number):
            node.lookups -= lookups
            if node.lookups <= 0:
                del self.by_number[number]
                self.detach(node)

    def detach(self, node: Node) -> None:
        """No lookup finds it again. Those who have it open still reach it by its path."""
        if node.parent is not None:
            del node.parent.children[node.name]
            node.parent = None

    def drop(self, parent: Node, name: bytes) -> None:
        """Notes that a name is gone."""
        if (node := parent.children.get(name)) is None:
            return
        self.detach(node)
        pending = [node]
        while pending:
            node = pending.pop()
            node.gone = True
            pending += node.children.values()

    def open_at(self, path: bytes) -> list[Node]:
        return [node for node in self.open if node.path == path and not (node.orphan or node.gone)]

    def move(self, node: Node, new_parent: Node, new_name: bytes) -> None:
        old, new = node.path + b"/", new_parent.path + b"/" + new_name
        pending = [
            each
            for each in self.open
            if each.parent is None and not each.orphan and (each.path + b"/").startswith(old)
        ]
        self.detach(node)
        node.parent, node.name = new_parent, new_name
        new_parent.children[new_name] = node
        pending.append(node)
        while pending:
            node = pending.pop()
            node.path = new + node.path[len(old) - 1 :]
            pending += node.children.values()


def new_root(device: int) -> Node:
    return Node(device, ROOT, stat.S_IFDIR, b"")
