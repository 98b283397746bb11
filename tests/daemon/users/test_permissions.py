"""Who may do what, and who makes way."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from space_kernels.base.units import GIB
from space_kernels.config.settings import parse_config
from space_kernels.config.system import Quota
from space_kernels.daemon.storage.formats import AGENT, VmSpec
from space_kernels.daemon.users import permissions
from space_kernels.daemon.users.memory_budget import Budget, Resident, next_to_suspend
from space_kernels.daemon.users.permissions import Caller
from space_kernels.daemon.users.quotas import Quotas
from space_kernels.egress.package_index import default_host
from space_kernels.egress.rules import Site
from space_kernels.errors import NotPermitted, SpaceKernelsError
from space_kernels.protocol.calls import Limits

SITE = Site(fixed=(), is_own=lambda address: False)
CONFIG = parse_config(
    b"""
    [profiles.open]
    allow = ["*.example.org"]
    deny = ["admin.example.org"]
    package_index = true
    workspace = "ro"
    [profiles.lenient]
    may_allow = ["*.example.net"]
    [profiles.public]
    may_allow = ["*"]
    [profiles.pip]
    may_allow = ["Package  Index"]
    [profiles.ports]
    allow = ["held.test"]
    may_allow = ["web.test", "a.test:22", "a.test:8000-8100"]
    [system.quota]
    kernels = 2
    memory = "4GiB"
    [system.groups.staff]
    kernels = 5
    [system.groups.lab]
    kernels = 3
    memory = "8GiB"
    [system.users.ada]
    kernels = 0
    """,
    Path("/"),
)
OPEN = CONFIG.profile("open")


@pytest.mark.parametrize(
    ("user", "groups", "kernels", "memory"),
    [("bob", [], 2, 4), ("bob", ["staff", "lab"], 5, 8), ("ada", ["lab"], 0, 8)],
)
def test_each_quota_is_the_users_else_their_best_groups_else_everyones(
    user, groups, kernels, memory
):
    quota = permissions.quota_for(CONFIG, Caller(user, 1, 0, frozenset(groups)))

    assert quota == Quota(kernels, memory * GIB, CONFIG.snapshots.quota)


@pytest.mark.parametrize(
    ("profile", "limits"),
    [
        ("open", Limits(allow=["example.com"])),
        ("open", Limits(allow=["a.example.org:22"])),
        ("open", Limits(workspace="rw")),
        ("python", Limits(package_index=True)),
        ("lenient", Limits(allow=["a.example.net"])),
    ],
)
def test_limits_cannot_widen_a_profile(profile, limits):
    with pytest.raises(NotPermitted):
        permissions.narrowed(CONFIG.profile(profile), limits, SITE)


def test_an_empty_allow_list_leaves_no_network_and_denials_add_up():
    closed = permissions.narrowed(OPEN, Limits(allow=[], deny=["b.example.org"]), SITE)

    assert (closed.allow, closed.package_index) == ((), False)
    assert closed.deny == ("admin.example.org", "b.example.org")
    assert permissions.narrowed(OPEN, Limits(), SITE) == OPEN


@pytest.mark.parametrize(
    ("profile", "rule", "ceiling", "shared", "permitted"),
    [
        ("open", "example.com", None, False, True),
        ("open", "example.com", None, True, False),
        ("open", "a.example.org", (), False, False),
        ("lenient", "a.example.net", None, True, True),
        ("lenient", "example.com", None, False, False),
        ("gone", "example.com", None, True, False),
        ("python", "package index", None, False, True),
        ("python", "package index", None, True, False),
        ("python", "package index", ("*",), False, False),
        ("public", "package index", None, True, False),
        ("pip", "package index", None, True, True),
        ("pip", "example.com", None, True, False),
    ],
)
def test_a_rule_is_added_only_within_the_profile_and_the_kernels_limits(
    profile, rule, ceiling, shared, permitted
):
    rule = permissions.rule_from_caller(rule)

    obstacle = permissions.obstacle_to_allowing(rule, CONFIG, profile, ceiling, SITE, shared=shared)

    assert (obstacle is None) == permitted


def remedy_for(rule, profile, limits=None, agent=AGENT, user=None):
    limits = limits or Limits()
    profile = permissions.narrowed(CONFIG.profile(profile), limits, SITE)
    ceiling = None if limits.allow is None else profile.allow
    spec = VmSpec(profile, None, None, "", {}, {}, True, "", ceiling, agent)
    quotas = Quotas(SimpleNamespace(current=lambda: CONFIG), SimpleNamespace(user=user))
    return quotas.remedy(spec, rule)


def remedy_for_pip(*arguments, **keywords):
    return remedy_for("package index", *arguments, **keywords)[:2]


def test_a_blocked_look_up_is_offered_as_many_ports_as_its_user_may_open():
    assert remedy_for("a.test:*", "python") == ("a.test:*", True, False)
    assert remedy_for("a.test:*", "public", user="ada") == ("a.test:*", True, False)
    assert remedy_for("a.test:*", "python", user="ada") == ("a.test", False, False)
    assert remedy_for("a.test:*", "ports", user="ada") == ("a.test:8000-8100", True, False)
    assert remedy_for("web.test:*", "ports", user="ada") == ("web.test", True, False)
    assert remedy_for("held.test:*", "ports").holds


def test_the_index_is_offered_only_where_it_can_be_allowed_and_else_the_host_that_was_asked_for():
    assert remedy_for_pip("python") == remedy_for_pip("pip", user="ada") == ("package index", True)
    assert remedy_for_pip("python", user="ada") == ("package index", False)
    assert remedy_for_pip("open", Limits(allow=[])) == ("package index", False)
    assert remedy_for_pip("pip", Limits(package_index=False)) == ("package index", False)
    assert remedy_for_pip("python", agent=1) == (default_host(), True)


def test_the_longest_idle_kernel_makes_way_and_none_does_in_vain():
    budget = Budget("the budget", 4, "Wait.")
    residents = [Resident("busy", 2, None), Resident("recent", 1, 9.0), Resident("old", 1, 1.0)]

    assert next_to_suspend(0, budget, residents) is None
    assert next_to_suspend(2, budget, residents) == "old"
    with pytest.raises(NotPermitted):
        next_to_suspend(3, budget, residents)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ('system.hub = "hub:8081"', "system.hub"),
        ('system.monitor = "9464"', "system.monitor"),
        ('system.monitor = ":99999"', "system.monitor"),
        ("system.first_uid = 0", "system.first_uid"),
        ("system.quota.kernel = 1", "Did you mean 'kernels'"),
        ("system.users.ada = 3", "system.users.ada"),
        (f'system.socket = "/{"x" * 90}/daemon.sock"', "too long"),
        ('profiles.a.secrets.K.hosts = ["package index"]', "the name of a host"),
        ('profiles.a.may_allow = ["not a rule!"]', "profiles.a.may_allow"),
    ],
)
def test_a_wrong_system_setting_is_named(setting, named):
    with pytest.raises(SpaceKernelsError, match=named):
        parse_config(setting.encode(), Path("/"))
