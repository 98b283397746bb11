"""Whether one rule stays within another. Nothing here opens a socket."""

import itertools
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space_kernels.egress.addresses import Kind, classify
from space_kernels.egress.decisions import Decisions, Refusal
from space_kernels.egress.policy import Destination, Policy, may_add
from space_kernels.egress.rules import Site, read_rule

OWN = {ip_address("10.0.0.2"), ip_address("8.8.4.4")}
SITE = Site({"db.test"}, OWN.__contains__)


def rule(text):
    return read_rule(text, "rule")


@pytest.mark.parametrize(
    ("inner", "outer", "within"),
    [
        ("a.test", "*", True),
        ("*.a.test", "*.test", True),
        ("*.a.test", "a.test", False),
        ("a.test", "*.a.test", False),
        ("*", "*.test", False),
        ("*", "0.0.0.0/0:*", False),
        ("db.test", "*", False),
        ("*.test", "*", False),
        ("db.test", "*.test", True),
        ("8.8.8.8", "*", True),
        ("8.8.4.4", "*", False),
        ("8.8.8.0/24", "8.8.8.0/25", False),
        ("10.0.0.1", "10.0.0.0/8", True),
        ("10.0.0.2", "10.0.0.0/8", False),
        ("10.0.0.0/8", "0.0.0.0/0", False),
        ("10.0.0.0/8", "*", False),
        ("10.0.0.0/7", "*", True),
        ("169.254.169.254", "169.254.0.0/16", False),
        ("[fd00:ec2::/31]", "[::/0]", False),
        ("[2600::/16]", "0.0.0.0/0", False),
        ("a.test", "a.test:443", False),
        ("a.test:10-30", "a.test:10-19,20-40", True),
        ("a.test:10-30", "a.test:10-19,21-40", False),
        ("*", "*:1-65534", False),
        ("a.test methods=GET", "a.test methods=GET,HEAD", True),
        ("a.test", "a.test methods=GET", False),
        ("a.test/v1/a", "a.test/v1", True),
        ("a.test/v10", "a.test/v1", False),
        ("a.test", "a.test paths=/", False),
        ("a.test", "a.test pass-through", True),
        ("a.test pass-through", "a.test", False),
    ],
)
def test_a_rule_is_within_another_only_if_it_opens_no_more(inner, outer, within):
    assert rule(inner).within(rule(outer), SITE) is within


@pytest.mark.parametrize(("inner", "outer"), [("a.test", "*"), ("10.0.0.1", "10.0.0.0/8")])
def test_on_an_unknown_host_any_name_may_be_fixed_and_any_address_its_own(inner, outer):
    assert may_add(rule(inner), [rule("b.test"), rule(outer)], SITE)
    assert not may_add(rule(inner), [rule("b.test"), rule(outer)], Site())
    assert not may_add(rule(inner), [], SITE)


HOSTS = """
    * *.test *.a.test a.test b.a.test db.test 0.0.0.0/0 8.0.0.0/8 8.8.8.8 8.8.4.4 10.0.0.0/7
    10.0.0.0/8 10.0.0.0/24 10.0.0.1 10.0.0.2 127.0.0.1 169.254.0.0/16 169.254.169.254
    [::/0] [fc00::/7] [fd00:ec2::/31]
"""
ADDRESSES = "8.8.8.8 8.8.4.4 10.0.0.1 10.0.0.2 127.0.0.1 169.254.169.254 fd00:ec3::1"
RULES = [
    rule("".join(parts))
    for parts in itertools.product(
        HOSTS.split(),
        ["", ":443", ":22-443", ":*"],
        ["", " methods=GET", " methods=GET,POST", " paths=/a", " paths=/a/b", " pass-through"],
    )
]


def reach(policy):
    """All that the policy lets through, and all that it lets through less closely read."""
    names, addresses = ["a.test", "b.a.test", "db.test", None], map(ip_address, ADDRESSES.split())
    for name, address, port in itertools.product(names, addresses, [22, 80, 443, 8000]):
        to, kind = (
            Destination(name or address, port, (address,)),
            classify(address, own=address in OWN),
        )
        if name and policy.judge_name(name).allowed:
            yield name
        if policy.judge_address(to, address, kind, fixed=name in SITE.fixed).allowed:
            kind = Kind.PUBLIC if name else kind
            yield from ((to, level) for level in range(policy.handling(to, kind), 5))
            for request in itertools.product(["GET", "POST", "PUT"], ["/", "/a", "/a/b"]):
                if policy.judge_request(to, *request, kind).allowed:
                    yield to, request


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(RULES), min_size=1, max_size=3), st.data())
def test_rules_that_may_be_added_never_allow_more_than_their_bounds(bounds, data):
    addable = [each for each in RULES if may_add(each, bounds, SITE)]
    allow = data.draw(st.lists(st.sampled_from(addable), min_size=1, max_size=8))
    deny = data.draw(st.lists(st.sampled_from(RULES), max_size=1))

    assert set(bounds) <= set(addable)
    assert set(reach(Policy(allow, deny))) <= set(reach(Policy(bounds, deny)))


def test_a_refusal_is_recorded_with_the_rule_that_would_allow_it():
    decisions = Decisions(lambda notice, remedy: None)
    decisions.refused("a.test:22", Refusal("no rule allows it", rule("a.test:22")))
    decisions.refused("b.test:22", Refusal("denied by b.test"))

    assert [decision.remedy for decision in decisions.log] == ["a.test:22", None]
