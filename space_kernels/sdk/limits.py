"""What a caller takes away from a profile, in the form that the daemon reads."""

from collections.abc import Sequence
from typing import Any, Literal

from space_kernels.errors import BadInput

Workspace = Literal["rw", "ro", "none"]


def limits(
    allow: Sequence[str] | None,
    deny: Sequence[str],
    workspace: Workspace | None,
    package_index: bool,
) -> dict[str, Any] | None:
    for name, rules in (("allow", allow), ("deny", deny)):
        if isinstance(rules, str):
            raise BadInput(f"`{name}` takes a list of rules.", f"Write {name}=[{rules!r}].")
    chosen: dict[str, Any] = {}
    if allow is not None:
        chosen |= {"allow": list(allow), "package_index": package_index}
    if deny:
        chosen["deny"] = list(deny)
    if workspace is not None:
        chosen["workspace"] = workspace
    return chosen or None
