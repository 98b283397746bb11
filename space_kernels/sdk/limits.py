"""What a caller asks of a new kernel, in the form that the daemon reads."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from space_kernels.base import values
from space_kernels.client.daemon import log
from space_kernels.errors import BadInput, SpaceKernelsError
from space_kernels.protocol.calls import Limits

Workspace = Literal["rw", "draft", "ro", "none"]
_MOST_VARIABLES = 2**15  # characters, as JSON
_READ_AT_START = re.compile(r"PYTHON.*|LD_.*|.*_NUM_THREADS")


class Profile:
    """A profile made in code, with the keys of config.toml. A system daemon refuses it."""

    def __init__(self, **settings: Any) -> None:
        try:
            self._settings: dict[str, Any] = json.loads(json.dumps(settings, default=os.fspath))
        except (TypeError, ValueError) as error:
            fix = "Give text, numbers, lists and dicts, as in config.toml."
            raise BadInput(f"A profile cannot hold that: {error}.", fix) from None

    def __repr__(self) -> str:
        return f"Profile({', '.join(self._settings)})"


def variables(env: Mapping[str, str] | None) -> dict[str, str]:
    try:
        checked = values.environment(dict(env or {}), "env")
    except SpaceKernelsError as error:
        raise BadInput(error.cause, error.fix) from None
    if len(json.dumps(checked)) > _MOST_VARIABLES:
        raise BadInput("`env` holds over 32 KiB.", "Put that in a file, with `files.write`.")
    if late := ", ".join(filter(_READ_AT_START.fullmatch, checked)):
        log.warning(
            "Commands get %s, but the kernel's Python has started before. Use Profile(env=...).",
            late,
        )
    return checked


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
