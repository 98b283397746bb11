"""Serves one host folder to one guest."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace.folder import Folder
from space_kernels.workspace.rules import HostRules

_MAX_LINKS = 40


class WorkspaceServer(Folder):
    """`handle` blocks and is for one thread. No state outlives a call, so servers can take turns.

    `show` lists the dot names that are visible. `conceal` lists host paths that never are.
    """

    def __init__(
        self, root: Path, *, writable: bool, show: Sequence[str], conceal: Sequence[Path]
    ) -> None:
        root = Path(os.path.realpath(root))
        for path in conceal:
            if root.is_relative_to(os.path.realpath(path)):
                raise SpaceKernelsError(
                    f"The folder {root} is part of {path}, which a kernel may not see.",
                    'Move the notebook elsewhere, or set workspace = "none" in the profile.',
                )
        concealed = [
            b"/" + os.fsencode(place.relative_to(root))
            for path in conceal
            for place in _places(path)
            if place.is_relative_to(root)
        ]
        rules = HostRules(writable=writable, show=map(os.fsencode, show), conceal=concealed)
        try:
            super().__init__(root, rules)
        except OSError as error:
            raise SpaceKernelsError(
                f"The folder {root} cannot be opened: {error.strerror}.",
                "Put the folder back, or start a kernel in one that you can read.",
            ) from error


def _places(path: Path) -> Iterator[Path]:
    """Yields where `path` leads and every link on the way: replacing one would redirect it."""
    here, ahead, links = Path("/"), list(path.absolute().parts), 0
    while ahead:
        step = Path(os.path.normpath(here / ahead.pop(0)))
        if os.path.islink(step) and links < _MAX_LINKS:
            yield step
            ahead[:0] = step.readlink().parts
            links += 1
        else:
            here = step
    yield here
