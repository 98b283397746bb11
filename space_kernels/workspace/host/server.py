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
        top, concealed = os.fspath(root), []
        for path in conceal:
            places = list(_places(os.fspath(path)))
            if is_beneath(top, places[-1]):
                raise SpaceKernelsError(
                    f"The folder {root} is part of {path}, which a kernel may not see.",
                    'Move the notebook elsewhere, or set workspace = "none" in the profile.',
                )
            inside = (place for place in places if is_beneath(place, top))
            concealed += [os.fsencode(place[len(top.rstrip("/")) :]) for place in inside]
        rules = HostRules(writable=writable, show=map(os.fsencode, show), conceal=concealed)
        try:
            super().__init__(root, rules)
        except OSError as error:
            raise SpaceKernelsError(
                f"The folder {root} cannot be opened: {error.strerror}.",
                "Put the folder back, or start a kernel in one that you can read.",
            ) from error


def is_beneath(path: str, folder: str) -> bool:
    """For normal paths. These run at every start, where pathlib would cost milliseconds."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _places(path: str) -> Iterator[str]:
    """Yields every link on the way, since replacing one would redirect it, then where it leads."""
    here, links = "/" if os.path.isabs(path) else os.getcwd(), 0
    ahead = path.split("/")
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop(0)))
        if os.path.islink(step) and links < _MAX_LINKS:
            yield step
            target = os.readlink(step)
            here = "/" if os.path.isabs(target) else here
            ahead[:0] = target.split("/")
            links += 1
        else:
            here = step
    yield here
