"""Which folders a kernel may be given, and what a restart takes from a changed profile."""

import dataclasses
from pathlib import Path

import pytest
from msgspec.structs import replace

from space_kernels import SpaceKernelsError
from space_kernels.config.mounts import Mount
from space_kernels.config.settings import parse_config
from space_kernels.daemon.storage.formats import AGENT, VmSpec
from space_kernels.daemon.users import folders, permissions, profile_change
from space_kernels.protocol.calls import Limits
from space_kernels.workspace.host.shares import Share

CONFIG = parse_config(
    b"""
    [profiles.bound]
    mounts = ["/data/shared/", { path = "~/models", write = true }]
    may_share = ["/srv", { path = "~/out", write = true }]
    [profiles.reader]
    workspace = "ro"
    [profiles.closed]
    workspace = "none"
    """,
    Path("/"),
)


def spec_of(name, **rest):
    spec = VmSpec(CONFIG.profile(name), None, None, "qemu", "", {}, False, "")
    return replace(spec, **{"agent": AGENT, **rest})


def obstacle(spec, folder, write, shared=True):
    return permissions.obstacle_to_sharing(
        CONFIG, spec, folder, "/home/ada", write=write, shared=shared
    )


def test_mounts_are_read_only_unless_asked():
    assert CONFIG.profile("bound").mounts == (Mount("/data/shared"), Mount("~/models", True))


@pytest.mark.parametrize(
    ("mounts", "error"),
    [
        ('["data"]', "starts with / or ~/"),
        ('["~bob/data"]', "starts with / or ~/"),
        ("[{ write = true }]", "path = "),
        ('[{ path = "/a", writable = true }]', "writable"),
        ('["/a", { path = "/a/", write = true }]', "both with and without"),
        (str([f"/{n}" for n in range(65)]), "more than 64"),
    ],
)
def test_a_mistake_in_mounts_is_named(mounts, error):
    with pytest.raises(SpaceKernelsError, match=error):
        parse_config(f"[profiles.a]\nmounts = {mounts}".encode(), Path())


@pytest.mark.parametrize(
    ("profile", "folder", "write", "may"),
    [
        ("bound", "/srv/a", False, True),
        ("bound", "/srv/a", True, False),
        ("bound", "/srv2", False, False),
        ("bound", "/home/ada/out/a", True, True),
        ("bound", "/home/ada", False, False),
        ("python", "/any", True, True),
        ("reader", "/any", False, True),
        ("reader", "/any", True, False),
        ("closed", "/any", False, False),
    ],
)
def test_on_a_system_daemon_the_profile_bounds_sharing(profile, folder, write, may):
    assert (obstacle(spec_of(profile), folder, write) is None) == may


def test_on_your_own_daemon_only_may_share_and_a_kernels_limits_bound_it():
    def may(spec, write):
        return obstacle(spec, "/any", write, shared=False) is None

    assert may(spec_of("closed"), True)
    assert not may(spec_of("bound"), False)
    assert not may(spec_of("python", limits=Limits(workspace="none")), False)
    narrowed = spec_of("python", limits=Limits(workspace="ro"))
    assert (may(narrowed, False), may(narrowed, True)) == (True, False)


def test_a_kernel_of_an_earlier_release_is_refused_by_name():
    assert "earlier release" in str(obstacle(spec_of("python", agent=1), "/any", False))


def test_sharing_again_never_takes_a_right_away():
    writable = Share("/data", True, (), (), origin="user", real="/data")
    spec = folders.with_share(spec_of("python"), writable)

    assert folders.with_share(spec, replace(writable, writable=False)) == spec
    assert folders.sees(spec, "/data/x", write=True)
    assert not folders.sees(spec, "/database", write=False)


def test_a_restart_keeps_the_users_rules_and_names_what_needs_a_new_kernel():
    before = dataclasses.replace(CONFIG.profile("python"), allow=("old.test",))
    running = dataclasses.replace(before, allow=("old.test", "added.test"))
    now = dataclasses.replace(before, allow=("new.test",), memory=2**33, workspace="ro")

    followed = profile_change.followed(running, before, now)

    assert (followed.allow, followed.workspace) == (("new.test", "added.test"), "ro")
    assert profile_change.left_behind(followed, now) == ["memory"]
