"""The other things that a kernel can be called: its name, and its notebook's path. No I/O."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable, Mapping

from space_kernels.errors import BadInput
from space_kernels.protocol.calls import NAME, SERVER


def notebook_of(labels: Mapping[str, str]) -> str | None:
    """Its whole path, as the Jupyter server has noted it."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        note = json.loads(labels[SERVER])
        for session in note["sessions"]:
            if session["type"] == "notebook":
                return posixpath.join(str(note["place"]["root"]), str(session["path"]))
    return None


def checked_name(name: str, labels: Iterable[Mapping[str, str]]) -> str:
    if not re.fullmatch(r"[^\W_][\w.-]{0,63}", name) or name.endswith(".ipynb"):
        raise BadInput(
            f"{name!r} cannot name a kernel.",
            "Use up to 64 letters, digits, dots, hyphens and underscores.",
        )
    if any(each.get(NAME) == name for each in labels):
        raise BadInput(f"You have a kernel named {name!r}.", "Attach to it, or use another name.")
    return name


def called(wanted: str, labels_by_id: Mapping[str, Mapping[str, str]]) -> str | None:
    """The id of the kernel with that name, or whose notebook's path ends so."""
    found = [id for id, labels in labels_by_id.items() if labels.get(NAME) == wanted]
    if not found and wanted.endswith(".ipynb"):
        end = posixpath.join("/", posixpath.normpath(wanted))
        paths = {id: notebook_of(labels) or "" for id, labels in labels_by_id.items()}
        is_whole = posixpath.isabs(wanted)
        found = [
            id for id, path in paths.items() if (path == end if is_whole else path.endswith(end))
        ]
    if len(found) > 1:
        raise BadInput(f"{wanted!r} matches {len(found)} kernels.", f"Give an id: {found}.")
    return next(iter(found), None)
