"""What a caller takes away from a profile, in the form that the daemon reads."""

from collections.abc import Sequence
from typing import Literal

from space_kernels.errors import BadInput
from space_kernels.protocol.calls import Limits

Workspace = Literal["rw", "draft", "ro", "none"]


def limits(
    allow: Sequence[str] | None,
    deny: Sequence[str],
    workspace: Workspace | None,
    package_index: bool,
) -> Limits:
    for name, rules in (("allow", allow), ("deny", deny)):
        if isinstance(rules, str):
            raise BadInput(f"`{name}` takes a list of rules.", f"Write {name}=[{rules!r}].")
    if allow is None:
        return Limits(deny=list(deny or ()), workspace=workspace)
    return Limits(list(allow), list(deny or ()), package_index, workspace)
