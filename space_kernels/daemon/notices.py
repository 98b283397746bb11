"""What a notebook is told when its kernel runs into one of the profile's limits."""

import time

from space_kernels.config import Profile
from space_kernels.link.jupyter import Message
from space_kernels.units import format_size

_SEARCHED = 4096  # an error ends a cell's output, so only the end of a message is read


def _raise_it(profile: Profile, setting: str) -> str:
    size = format_size(getattr(profile, setting))
    place = f"profiles.{profile.name}.{setting}"
    return f"raise {place} (now {size}) in config.toml and start a new kernel."


def out_of_memory(profile: Profile) -> str:
    return f"The VM ran out of memory. Use less, or {_raise_it(profile, 'memory')}"


def rewound(cause: str, to: float) -> str:
    return (
        f"{cause}, so this kernel is back where it was at {time.strftime('%F %T %Z', time.localtime(to))}. "
        "Any cell that was running then carries on. Workspace files were not rewound."
    )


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
