"""What a notebook is told when its kernel meets a limit, is blocked or is rewound."""

import shlex
import time

from space_kernels.base.units import format_size
from space_kernels.config.settings import Profile
from space_kernels.link.jupyter import Message

_SEARCHED = 4096  # an error ends a cell's output, so only the end of a message is read


def _raise_it(profile: Profile, setting: str) -> str:
    size = format_size(getattr(profile, setting))
    place = f"profiles.{profile.name}.{setting}"
    return f"raise {place} (now {size}) in config.toml and start a new kernel."


def out_of_memory(profile: Profile) -> str:
    return f"The VM ran out of memory. Use less, or {_raise_it(profile, 'memory')}"


def rewound(cause: str, to: float) -> str:
    moment = time.strftime("%F %T %Z", time.localtime(to))
    return (
        f"{cause}, so this kernel is back where it was at {moment}. Any cell that was running "
        "then carries on. Workspace files were not rewound."
    )


def blocked(what: str, rule: str | None, kernel_id: str) -> str:
    if rule is None:
        return f"The network refused {what}."
    command = shlex.join(["space-kernels", "egress", "allow", kernel_id, rule])
    return f"Blocked {what}. To allow it, run on the host: {command}"


def about(message: Message, profile: Profile) -> str | None:
    if message.type == "error" and message.content.get("ename") == "MemoryError":
        return out_of_memory(profile)
    if message.type in ("error", "stream") and (
        b"No space left on device" in message.frames[3][-_SEARCHED:]
    ):
        return (
            f"A disk is full. If it is the VM's own, delete files or {_raise_it(profile, 'disk')}"
        )
    return None
