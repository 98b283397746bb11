"""Looks through a host directory before the guest may move it."""

import errno
import itertools
import os
from collections.abc import Iterator

from space_kernels.workspace.calls import Refusal
from space_kernels.workspace.rules import Rules, link_stays_within

MAX_ENTRIES = 2_000_000
MAX_DEPTH = 128


def check_tree(parent: int, name: bytes, path: bytes, rules: Rules, *, leaving: bool) -> None:
    """Raises if the move would carry a link that leads out of the tree to a new place.

    A tree that is `leaving` the host may hold nothing hidden: the guest could not take it along.
    """
    _check(parent, name, path, rules if leaving else None, 0, itertools.count())


def _check(
    parent: int, name: bytes, path: bytes, rules: Rules | None, depth: int, seen: Iterator[int]
) -> None:
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        with os.scandir(fd) as entries:
            for entry in entries:
                if next(seen) > MAX_ENTRIES or depth > MAX_DEPTH:
                    raise Refusal(errno.EPERM, "too_large")
                child = os.fsencode(entry.name)
                below = path + b"/" + child
                if rules and not (
                    rules.reaches(below)
                    and rules.shows_type(entry.stat(follow_symlinks=False).st_mode)
                ):
                    raise Refusal(errno.EPERM, "holds_hidden")
                if entry.is_symlink():
                    if not link_stays_within(os.readlink(child, dir_fd=fd), depth):
                        raise Refusal(errno.EPERM, "host_link")
                elif entry.is_dir(follow_symlinks=False):
                    _check(fd, child, below, rules, depth + 1, seen)
    finally:
        os.close(fd)
