"""Works out which of a user's folders a kernel sees. The user's own process does the looking."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from space_kernels.config import mounts
from space_kernels.config.settings import Config, Profile
from space_kernels.daemon.storage.formats import VmSpec
from space_kernels.daemon.users import permissions
from space_kernels.daemon.workspace.local import Workspaces
from space_kernels.errors import NotPermitted, SpaceKernelsError
from space_kernels.protocol.calls import Launch
from space_kernels.protocol.fileserver import place_of
from space_kernels.workspace.host.shares import Location, Origin, Share, Wanted


def _share(profile: Profile, found: Location, porter: str, origin: Origin, write: bool) -> Share:
    facts = origin, found.real, found.home, found.git_ignore
    return Share(found.root, write, profile.workspace_show, found.conceal, None, porter, *facts)


def _around(spec: VmSpec, folder: str) -> Share | None:
    around = (each for each in reversed(spec.shares) if each.contains(folder))
    return max(around, key=lambda each: len(each.root), default=None)


def sees(spec: VmSpec, folder: str, *, write: bool) -> bool:
    return bool((share := _around(spec, folder)) and share.writable >= write)


def with_share(spec: VmSpec, new: Share) -> VmSpec:
    """Sharing never takes a right away."""
    around = _around(spec, new.root)
    if around and around.root == new.root and around.writable >= new.writable:
        return spec
    # It may be in view already, unless the way there is a hidden name or a link of the host's.
    if around and around.writable >= new.writable and new.is_plainly_in(around):
        return spec
    others = [each for each in spec.mounts if (each.root, each.origin) != (new.root, "user")]
    if len(others) >= mounts.MOST:
        raise NotPermitted(f"A kernel sees at most {mounts.MOST} folders.", "Share their parent.")
    return replace(spec, mounts=(*others, new))


def as_first_launched(spec: VmSpec, launch: Launch) -> Launch | None:
    """Whoever restarts another client's kernel must not bring their own folder into its view."""
    if not (share := spec.share):
        return None
    private = [*launch.private, *(path for each in spec.shares for path in each.conceal)]
    return replace(launch, cwd=share.on_host, private=private, porter=share.porter)


class FolderPlanner:
    def __init__(self, workspaces: Workspaces, private: Sequence[str], *, shared: bool) -> None:
        self._workspaces, self._private, self._shared = workspaces, private, shared

    def _wanted(self, path: str, config: Config, profile: Profile, launch: Launch) -> Wanted:
        private = [*launch.private, *self._private, *config.private_paths]
        with_git = ".git" in profile.workspace_show
        return Wanted(path, private, launch.environments, False, with_git=with_git)

    async def workspace(self, config: Config, profile: Profile, launch: Launch) -> Share | None:
        if profile.workspace == "none":
            return None
        wanted = self._wanted(launch.cwd, config, profile, launch)
        wanted = replace(wanted, project=profile.workspace_root == "project")
        found = await self._workspaces.locate(launch.porter, wanted)
        share = _share(profile, found, launch.porter, "workspace", profile.workspace == "rw")
        return replace(share, is_draft=profile.workspace == "draft")

    async def mounts(self, config: Config, profile: Profile, launch: Launch) -> tuple[Share, ...]:
        """One that is missing is no error. Its kernel is told when it looks there."""
        shares = []
        for mount in profile.mounts:
            wanted = self._wanted(mount.path, config, profile, launch)
            found = await self._workspaces.locate(launch.porter, wanted)
            shares.append(_share(profile, found, launch.porter, "profile", mount.write))
        return tuple(shares)

    def obstacle(
        self, config: Config, spec: VmSpec, folder: str, home: str, *, write: bool
    ) -> NotPermitted | None:
        return permissions.obstacle_to_sharing(
            config, spec, folder, home, write=write, shared=self._shared
        )

    async def added(
        self, config: Config, spec: VmSpec, folder: str, launch: Launch, *, write: bool
    ) -> Share:
        """The folder that its user asks for."""
        porter = spec.shares[0].porter if spec.shares else launch.porter
        if place_of(porter) != place_of(launch.porter):
            raise SpaceKernelsError(
                "Another of your servers serves this kernel's files.",
                "Share the folder from there.",
            )
        if not (os.path.isabs(folder) or folder.partition("/")[0] == "~"):
            folder = os.path.join(launch.cwd, folder)
        wanted = self._wanted(folder, config, spec.profile, launch)
        hidden = (path for each in spec.shares for path in each.conceal)
        wanted = replace(wanted, private=[*wanted.private, *hidden], must_open=True)
        found = await self._workspaces.locate(launch.porter, wanted)
        for path in (found.root, found.real):
            if obstacle := self.obstacle(config, spec, path, found.home, write=write):
                raise obstacle
        if spec.share and spec.has_draft and spec.share.contains(found.root) and write:
            raise NotPermitted(
                f"{found.root} is part of this kernel's draft.", "Write there, and then apply it."
            )
        return _share(spec.profile, found, porter, "user", write)

    async def replanned(
        self, config: Config, spec: VmSpec, profile: Profile, launch: Launch
    ) -> VmSpec:
        """For a restart with another profile. A folder that has not changed keeps its plan."""
        old, share, show = spec.profile, spec.share, profile.workspace_show
        was = old.workspace_root, old.workspace_show, old.mounts
        is_new = was != (profile.workspace_root, show, profile.mounts)
        if is_new or not share or profile.workspace == "none":
            share = await self.workspace(config, profile, launch)
        else:
            share = replace(share, writable=profile.workspace == "rw")
        planned = [each for each in spec.mounts if each.origin == "profile"]
        planned = list(await self.mounts(config, profile, launch)) if is_new else planned
        spec = replace(spec, profile=profile, share=share)
        for each in spec.mounts:
            obstacle = self.obstacle(config, spec, each.real, each.home, write=each.writable)
            if each.origin == "user" and not obstacle:
                planned.append(replace(each, show=show))
        return replace(spec, mounts=tuple(planned))
