"""Who may use which profile, how much, and how far a kernel's policy may be changed. No I/O."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from msgspec.structs import replace

from space_kernels.base import values
from space_kernels.config.mounts import Mount, covers
from space_kernels.config.settings import Config, Profile
from space_kernels.config.system import Access, Quota
from space_kernels.daemon.storage.formats import VmSpec
from space_kernels.egress.policy import may_add
from space_kernels.egress.rules import PACKAGE_INDEX, Rule, Site, read_rule
from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError
from space_kernels.protocol.calls import Limits

_DEFAULT_KERNELS = 32
_WORKSPACES = ("none", "ro", "draft", "rw")  # from least to most


@dataclass(frozen=True)
class Caller:
    user: str | None  # None: the daemon's own user, who is the admin of a system daemon
    uid: int
    pid: int = 0  # 0 when the caller is in a container that the daemon cannot see into
    groups: frozenset[str] = frozenset()


def offered_profiles(config: Config, caller: Caller) -> dict[str, Profile]:
    def is_offered(access: Access) -> bool:
        if caller.user is None or (access.users is None and access.groups is None):
            return True
        return caller.user in (access.users or ()) or bool(caller.groups & {*(access.groups or ())})

    profiles = config.profiles.items()
    return {name: each for name, each in profiles if is_offered(config.access.get(name, Access()))}


def profile_for(config: Config, caller: Caller, name: str) -> Profile:
    if caller.user is None:
        return config.profile(name)
    offered = offered_profiles(config, caller)
    if name.lower() not in offered:  # the same words for one that is there, but for others
        others = f" {values.suggestion(name, offered)}" if offered else ""
        raise NotFound(f"You have no profile named {name!r}.", f"Ask your admin for it.{others}")
    return offered[name.lower()]


def quota_for(config: Config, caller: Caller) -> Quota:
    """A user's own table comes first, then the most generous of their groups, then everyone's."""
    if caller.user is None:
        return Quota(snapshots=config.snapshots.quota)
    system = config.system
    tiers = (
        [system.users.get(caller.user, Quota())],
        [quota for group, quota in system.groups.items() if group in caller.groups],
        [system.quota],
        [Quota(_DEFAULT_KERNELS, None, config.snapshots.quota)],
    )

    def setting(name: str) -> int | None:
        given = ([v for q in tier if (v := getattr(q, name)) is not None] for tier in tiers)
        return next((int(max(found)) for found in given if found), None)

    return Quota(setting("kernels"), setting("memory"), setting("snapshots"))


def rule_from_caller(text: str) -> Rule:
    try:
        return read_rule(text, "The rule")
    except SpaceKernelsError as error:
        raise BadInput(error.cause, error.fix) from None


def within(rule: Rule, bounds: Iterable[str], site: Site) -> bool:
    return may_add(rule, [read_rule(each, "A rule") for each in bounds], site)


def _opened_by(profile: Profile) -> tuple[str, ...]:
    return (*profile.allow, PACKAGE_INDEX) if profile.package_index else profile.allow


def narrowed(profile: Profile, limits: Limits, site: Site) -> Profile:
    def refusal(what: str) -> NotPermitted:
        return NotPermitted(
            f"The profile {profile.name!r} does not allow {what}, and a kernel can only narrow it.",
            "Ask for less, or use another profile.",
        )

    allow = [rule_from_caller(each) for each in limits.allow or ()]
    for rule in allow:
        if not within(rule, _opened_by(profile), site):
            raise refusal(str(rule))
    workspace = limits.workspace or profile.workspace
    if _WORKSPACES.index(workspace) > _WORKSPACES.index(profile.workspace):
        raise refusal(f"workspace = {workspace!r}")
    if limits.package_index and not profile.reads_index:
        raise refusal("the package index")
    keeps_index = limits.allow is None if limits.package_index is None else limits.package_index
    deny = [str(rule_from_caller(each)) for each in limits.deny]
    if limits.package_index is False and limits.allow is None:  # no ceiling would keep it shut
        deny.append(PACKAGE_INDEX)
    return dataclasses.replace(
        profile,
        allow=profile.allow if limits.allow is None else tuple(map(str, allow)),
        deny=(*profile.deny, *deny),
        package_index=profile.reads_index and keeps_index,
        workspace=workspace,
        mounts=_narrowed_mounts(profile.mounts, limits.workspace),
    )


def _narrowed_mounts(mounts: tuple[Mount, ...], most: str | None) -> tuple[Mount, ...]:
    kept = () if most == "none" else mounts
    return tuple(Mount(each.path, each.write and most in (None, "rw")) for each in kept)


def as_draft(spec: VmSpec) -> VmSpec:
    """For a fork that must write to none of the host's folders."""
    if spec.agent < 2:
        raise NotPermitted(
            "An earlier release started this kernel, so a fork of it cannot have a draft.",
            "Start a new kernel.",
        )
    workspace: Any = min(spec.profile.workspace, "draft", key=_WORKSPACES.index)

    def narrow(profile: Profile) -> Profile:
        mounts = _narrowed_mounts(profile.mounts, "draft")
        return dataclasses.replace(profile, workspace=workspace, mounts=mounts)

    spec = spec.with_shares(lambda share: replace(share, writable=False))
    return replace(
        spec,
        share=spec.share and replace(spec.share, is_draft=workspace == "draft"),
        profile=narrow(spec.profile),
        configured=spec.configured and narrow(spec.configured),
        limits=replace(spec.limits or Limits(), workspace=workspace),
    )


def fitted(limits: Limits, profile: Profile, site: Site) -> Limits:
    """A kernel's limits, less what its profile no longer gives."""
    allow, workspace = limits.allow, limits.workspace
    if allow is not None:
        allow = [r for r in allow if within(rule_from_caller(r), _opened_by(profile), site)]
    if workspace and _WORKSPACES.index(workspace) > _WORKSPACES.index(profile.workspace):
        workspace = cast(Any, profile.workspace)
    return Limits(allow, limits.deny, limits.package_index and profile.reads_index, workspace)


def obstacle_to_sharing(
    config: Config, spec: VmSpec, folder: str, home: str, *, write: bool, shared: bool
) -> NotPermitted | None:
    name, most = spec.profile.name, spec.limits and spec.limits.workspace
    if spec.agent < 2:
        return NotPermitted(
            "An earlier release started this kernel, so it cannot be given another folder.",
            "Start a new kernel.",
        )
    if most == "none" or (most in ("ro", "draft") and write):
        return NotPermitted(
            f"This kernel was started with the limit workspace = {most!r}.",
            "Start another kernel with wider limits.",
        )
    bounds, profile = config.access.get(name, Access()).may_share, config.profiles.get(name)
    if bounds is None and not shared:
        return None
    if bounds is None and profile and profile.workspace != "none":
        bounds = (Mount("/", profile.workspace == "rw"),)  # its user chooses the workspace anyway
    if covers((*(bounds or ()), *(profile.mounts if profile else ())), folder, home, write=write):
        return None
    return NotPermitted(
        f"The profile {name!r} does not let you share {folder}{' for writing' * write}.",
        f"{'Ask your admin to add' if shared else 'Add'} it to profiles.{name}.may_share.",
    )


def obstacle_to_index(spec: VmSpec) -> NotPermitted | None:
    """Besides those to allowing any rule."""
    if PACKAGE_INDEX in spec.profile.deny:
        return NotPermitted("This kernel was denied the package index.", "Start another kernel.")
    if spec.agent < 2 and not spec.profile.package_index:
        return NotPermitted(
            "An earlier release started this kernel, so it cannot be given the package index.",
            "Start a new kernel.",
        )
    return None


def bounds_of(config: Config, profile: str, ceiling: Sequence[str] | None) -> list[Rule]:
    """Each rule that has a say in what a kernel may be allowed."""
    allowed = config.profiles[profile].allow if profile in config.profiles else ()
    may_allow = config.access.get(profile, Access()).may_allow
    return [read_rule(each, "A rule") for each in (*allowed, *(may_allow or ()), *(ceiling or ()))]


def obstacle_to_allowing(
    rule: Rule,
    config: Config,
    profile: str,
    ceiling: Sequence[str] | None,
    site: Site,
    *,
    shared: bool,
) -> NotPermitted | None:
    """`ceiling` is what the kernel was narrowed to at its start."""
    if ceiling is not None and not within(rule, ceiling, site):
        return NotPermitted(
            f"This kernel was started with limits that leave out {rule}.",
            "Start another kernel with wider limits.",
        )
    may_allow = config.access.get(profile, Access()).may_allow
    if may_allow is None and not shared:
        return None
    allowed = _opened_by(config.profiles[profile]) if profile in config.profiles else ()
    if within(rule, (*allowed, *(may_allow or ())), site):
        return None
    return NotPermitted(
        f"The profile {profile!r} does not let you allow {rule}.",
        f"{'Ask your admin to add' if shared else 'Add'} it to profiles.{profile}.may_allow.",
    )
