"""The folders that a profile adds to the workspace, or lets its users add."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from space_kernels.base import values
from space_kernels.errors import SpaceKernelsError

MOST = 64
_path = values.matching(
    r"(/|~/|~$)[^\x00-\x1f]*", 'a folder that starts with / or ~/, such as "/data/shared"'
)


@dataclass(frozen=True)
class Mount:
    path: str  # ~ is the home of the kernel's user, who may not be the daemon's
    write: bool = False


def _mount(value: object, place: str) -> Mount:
    if not isinstance(value, dict):
        return Mount(os.path.normpath(_path(value, place)))
    given = values.fields(value, place, {"path": _path, "write": values.switch})
    if "path" not in given:
        raise values.wrong(value, place, '{ path = "/data/shared", write = true }')
    return Mount(os.path.normpath(given["path"]), given.get("write", False))


def read_mounts(value: object, place: str) -> tuple[Mount, ...]:
    mounts: tuple[Mount, ...] = values.list_of(_mount)(value, place)
    if len(mounts) > MOST:
        raise SpaceKernelsError(f"{place} has more than {MOST} folders.", "Name their parent.")
    if len({each.path for each in mounts}) < len(set(mounts)):
        raise SpaceKernelsError(
            f"{place} has one folder both with and without write.", "Name it once."
        )
    return mounts


def covers(bounds: Iterable[Mount], folder: str, home: str, *, write: bool) -> bool:
    for bound in bounds:
        top = home + bound.path[1:] if bound.path.startswith("~") else bound.path
        if f"{folder}/".startswith(f"{top.rstrip('/')}/") and bound.write >= write:
            return True
    return False
