"""The guest's addresses lead only to its gateway, so no packet goes to the block named here."""

from ipaddress import ip_address
from unittest import mock

import pytest

from space_kernels.egress.settings import read_network
from space_kernels.errors import SpaceKernelsError

SETTING = {"public_stand_ins": "30.0.0.0/16"}


def is_global(kernel, name):
    return ip_address(kernel.resolve(name)).is_global


def test_only_public_hosts_get_global_addresses_and_only_with_the_setting(start, world):
    rules = ("*.test", "10.9.0.0/24:80")
    kernel = start(*rules, network=SETTING | {"hosts": {"db.test": "127.0.0.1"}})
    names = ("allowed.test", "private.test", "own.test", "db.test")

    assert [is_global(kernel, name) for name in names] == [True, False, False, False]
    assert kernel.reaches("allowed.test") and kernel.reaches("private.test", 80)
    assert not is_global(start(*rules), "allowed.test")


def test_a_blocked_name_still_causes_no_query(start, world):
    assert not start("allowed.test", network=SETTING).reaches("forbidden.test")
    assert world.resolver.requests == []


def test_a_global_address_never_leads_to_a_name_that_has_since_turned_private(start, world):
    kernel = start("twin.test", "10.9.0.0/24:80", network=SETTING)
    checked = kernel.resolve("twin.test")

    with mock.patch.dict(world.records, {"twin.test": world.records["private.test"]}):
        assert not kernel.reaches("twin.test", 80, at=checked)
        assert world.private.connections == []
        assert not is_global(kernel, "twin.test") and kernel.reaches("twin.test", 80)


def test_a_cached_address_outlasts_the_setting(start):
    parent = start("allowed.test", network=SETTING)
    address = parent.resolve("allowed.test")

    assert start("allowed.test", state=parent.gateway.state()).reaches("allowed.test", at=address)


@pytest.mark.parametrize("value", [True, "10.1.0.0/16", "192.0.0.0/16", "30.0.0.0/24", "2600::/16"])
def test_any_other_block_is_refused_with_an_example(value, tmp_path):
    with pytest.raises(SpaceKernelsError, match=r"30\.0\.0\.0/16"):
        read_network({"public_stand_ins": value}, "network", tmp_path)
