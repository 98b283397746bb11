"""What a restart takes from the profile as it is now, and what needs a new kernel. No I/O."""

import dataclasses
from collections.abc import Mapping, Sequence

from space_kernels.config.settings import Profile

_OF_THE_VM = ("image", "vcpus", "memory", "disk")
_OF_A_DRAFT = ("workspace", "workspace_root")
_RULES = ("allow", "deny", "package_index")
_UNFELT = ("display_name", "pool", "preload")


def followed(running: Profile, before: Profile, now: Profile) -> Profile:
    """`before` and `now` are the config's. Rules that the user has added since stay."""

    def rules(name: str) -> tuple[str, ...]:
        added = (rule for rule in getattr(running, name) if rule not in getattr(before, name))
        return tuple(dict.fromkeys((*getattr(now, name), *added)))

    has_draft = "draft" in (running.workspace, now.workspace)
    fixed = (*_OF_THE_VM, "undo", *(_OF_A_DRAFT if has_draft else ()))
    kept = {name: getattr(running, name) for name in fixed}
    return dataclasses.replace(now, allow=rules("allow"), deny=rules("deny"), **kept)


def wants_undo(profile: Profile, asked: bool | None, env: Mapping[str, str]) -> bool:
    """A Jupyter server names the session in the kernel's environment."""
    is_notebook = env.get("JPY_SESSION_NAME", "").endswith(".ipynb")
    choices = asked, profile.undo, is_notebook and bool(profile.checkpoint_every)
    return next(each for each in choices if each is not None)


def in_new_vm(running: Profile, now: Profile) -> Profile:
    """A VM that replaces a lost one comes from today's template, which has `env` built in."""
    return dataclasses.replace(running, **{n: getattr(now, n) for n in (*_OF_THE_VM, "env")})


def left_behind(running: Profile, now: Profile) -> list[str]:
    """The settings in which a kernel still differs."""
    names = (field.name for field in dataclasses.fields(now) if field.name not in _RULES + _UNFELT)
    return [name for name in names if getattr(running, name) != getattr(now, name)]


def needs_new_kernel(profile: str, settings: Sequence[str]) -> str:
    return (
        f"The profile {profile!r} has changed in ways that a restart cannot apply: "
        f"{', '.join(settings)}. Shut this kernel down and start a new one."
    )
