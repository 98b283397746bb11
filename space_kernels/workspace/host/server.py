"""Opens one host folder for one guest."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace.folder import Folder
from space_kernels.workspace.rules import HostRules

_MAX_LINKS = 40


@contextlib.contextmanager
def opening(root: Path, conceal: Sequence[Path]) -> Iterator[tuple[Path, list[bytes]]]:
    """Gives the folder's real path, and the paths within it that must never show."""
    root = Path(os.path.realpath(root))
    top, concealed = os.fspath(root), []
    for path in conceal:
        places = list(_places(os.fspath(path)))
        if is_beneath(top, places[-1]):
            raise SpaceKernelsError(
                f"The folder {root} is part of {path}, which a kernel may not see.",
                'Use another folder, or set workspace = "none" in the profile.',
            )
        inside = (place for place in places if is_beneath(place, top))
        concealed += [os.fsencode(place[len(top.rstrip("/")) :]) for place in inside]
    try:
        yield root, concealed
    except OSError as error:
        raise SpaceKernelsError(
            f"The folder {root} cannot be opened: {error.strerror}.",
            "Put the folder back, or use one that you can read.",
        ) from error


class WorkspaceServer(Folder):
    """For version 1 of the agent. No state outlives a call, so servers can take turns.

    `show` lists the dot names that are visible. `conceal` lists host paths that never are.
    """

    def __init__(
        self, root: Path, *, writable: bool, show: Sequence[str], conceal: Sequence[Path]
    ) -> None:
        with opening(root, conceal) as (root, concealed):
            rules = HostRules(writable=writable, show=map(os.fsencode, show), conceal=concealed)
            super().__init__(root, rules)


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
