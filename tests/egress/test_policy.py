"""Verdicts alone. Nothing here opens a socket."""

from ipaddress import IPv6Address, ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space_kernels.egress.addresses import Kind, classify, parse_host
from space_kernels.egress.policy import Destination, Handling, Policy
from space_kernels.egress.rules import read_rule

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def policy(allow=(), deny=()):
    return Policy(*([read_rule(rule, "rule") for rule in rules] for rules in (allow, deny)))


def to(host, port=443):
    return Destination(parse_host(host), port)


def resolves_to(rules, address, *, own=False):
    address = ip_address(address)
    return rules.judge_address(to("a.test"), address, classify(address, own=own))


@pytest.mark.parametrize(
    ("allow", "deny", "host", "port", "allowed"),
    [
        ([], [], "a.test", 443, False),
        (["a.test"], [], "a.test", 80, True),
        (["a.test"], [], "a.test", 22, False),
        (["a.test"], [], "www.a.test", 443, False),
        (["*.a.test"], [], "x.y.a.test", 443, True),
        (["*.a.test"], [], "a.test", 443, False),
        (["*.a.test"], [], "nota.test", 443, False),
        (["*.a.test:8443"], ["admin.a.test"], "admin.a.test", 8443, False),
        (["a.test"], ["*.test"], "a.test", 443, False),
        (["a.test"], ["a.test:80"], "a.test", 443, True),
        (["*"], [], "a.test", 22, True),
        (["*:443"], [], "a.test", 22, False),
        (["192.0.2.0/24:5432"], [], "192.0.2.9", 5432, True),
        (["192.0.2.0/24:5432"], [], "a.test", 5432, False),
        (["*"], ["192.0.2.0/24"], "::ffff:192.0.2.9", 443, False),
    ],
)
def test_connections_are_denied_unless_allowed_and_deny_wins(allow, deny, host, port, allowed):
    assert policy(allow, deny).judge_connection(to(host, port)).allowed is allowed


INSIDE = """
    127.0.0.1 127.255.0.9 0.0.0.0 10.0.0.1 172.31.255.255 192.168.0.1 100.64.0.1 198.18.0.1
    169.254.169.254 169.254.0.1 168.63.129.16 100.100.100.200 224.0.0.1 255.255.255.255
    :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:0:7f00:1 ::ffff:a9fe:a9fe 64:ff9b::7f00:1
    64:ff9b:1::1 2002:7f00:1:: 2001::1 fe80::1%1 fc00::1 fec0::1 fd00:ec2::254 ff02::1
"""


@pytest.mark.parametrize("address", INSIDE.split())
def test_no_broad_rule_opens_an_inside_address(address):
    assert not resolves_to(policy(["*", "a.test", "0.0.0.0/0:*", "[::/0]:*"]), address).allowed


@pytest.mark.parametrize(
    ("rule", "address", "own", "allowed"),
    [
        ("*", "8.8.8.8", False, True),
        ("*", "64:ff9b::808:808", False, True),
        ("*", "2600::1", False, True),
        ("8.8.8.0/24", "8.8.8.8", True, False),
        ("10.0.0.0/8", "10.0.0.1", False, True),
        ("10.0.0.0/8:22", "10.0.0.1", False, False),
        ("10.0.0.0/8", "10.0.0.1", True, False),
        ("10.0.0.1", "10.0.0.1", True, True),
        ("127.0.0.1", "::ffff:127.0.0.1", False, True),
        ("169.254.0.0/16", "169.254.169.254", False, False),
        ("169.254.169.254", "169.254.169.254", False, True),
        ("0.0.0.0", "0.0.0.0", False, False),
    ],
)
def test_an_inside_address_needs_a_rule_written_for_it(rule, address, own, allowed):
    assert resolves_to(policy(["a.test", rule]), address, own=own).allowed is allowed


def test_a_broad_rule_does_not_lift_the_limits_on_a_private_address():
    rules, private = policy(["*", "10.0.0.1 methods=GET"]), to("10.0.0.1")

    assert rules.handling(private, Kind.PRIVATE) is Handling.HTTP_ONLY
    assert not rules.judge_request(private, "POST", "/", Kind.PRIVATE).allowed


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        *[(path, True) for path in ("/v1", "/v1/", "/%761/a", "/v1/a%2Fb", "/v1/administer")],
        *[(path, False) for path in ("/", "/v10", "/V1", "/v1%2Fa", "/v1/..", "/v1/%2e%2e/b")],
        *[(path, False) for path in ("/v1/..;/b", "/v1/..\\b", "/v1/%252e%252e/b", "/v1/%c0%ae")],
        *[(path, False) for path in ("/v1/admin", "/v1/ADMIN/a", "/v1//admin", "/v1/admin%2Fa")],
    ],
)
def test_no_spelling_takes_a_path_out_of_its_rule(path, allowed):
    rules = policy(["a.test/v1"], ["a.test/v1/admin"])

    assert rules.judge_request(to("a.test"), "GET", path, Kind.PUBLIC).allowed is allowed


@pytest.mark.parametrize(
    ("allow", "deny", "where", "handling"),
    [
        (["a.test"], [], to("a.test"), Handling.HTTP_ONLY),
        (["a.test:22"], [], to("a.test", 22), Handling.DETECT),
        (["a.test:22 methods=GET"], [], to("a.test", 22), Handling.HTTP_ONLY),
        (["a.test pass-through"], [], to("a.test"), Handling.PASS_THROUGH),
        (["a.test pass-through"], ["* methods=PUT"], to("a.test"), Handling.HTTP_ONLY),
        (["192.0.2.1"], [], to("192.0.2.1"), Handling.RELAY),
        (["192.0.2.1"], ["a.test"], to("192.0.2.1"), Handling.HTTP_ONLY),
    ],
)
def test_traffic_is_read_whenever_a_rule_depends_on_it(allow, deny, where, handling):
    assert policy(allow, deny).handling(where, Kind.PUBLIC) is handling


rules = st.builds(
    lambda *parts: read_rule("".join(parts), "rule"),
    st.sampled_from(["*", "*.test", "a.test", "b.a.test", "10.0.0.0/8", "127.0.0.1", "8.0.0.0/8"]),
    st.sampled_from(["", ":443", ":22", ":*"]),
    st.sampled_from(["", " methods=GET", " paths=/a", " pass-through"]),
)
policies = st.builds(Policy, st.lists(rules, max_size=4), st.lists(rules, max_size=2))
addresses = st.sampled_from(["10.0.0.1", "127.0.0.1", "8.8.8.8"]).map(ip_address)
requests = st.tuples(
    st.sampled_from(["a.test", "b.a.test", "other.example", None]),
    addresses,
    st.sampled_from([22, 443]),
    st.sampled_from(["GET", "POST"]),
    st.sampled_from(["/", "/a/b"]),
)


def verdict(rules, name, address, port, method, path):
    where, kind = Destination(name or address, port, (address,)), classify(address)
    steps = [
        *([rules.judge_name(name)] if name else []),
        rules.judge_connection(where),
        rules.judge_address(where, address, kind),
        rules.judge_request(where, method, path, kind),
    ]
    return next((step for step in steps if not step.allowed), steps[-1])


@seeded
@given(policies, rules, requests)
def test_allowing_never_closes_and_denying_never_opens(before, rule, request):
    allowed = verdict(before, *request).allowed

    assert verdict(before.denying(rule), *request).allowed <= allowed
    assert verdict(before.allowing(rule), *request).allowed >= allowed
    assert verdict(Policy(before.allow[::-1], before.deny[::-1]), *request).allowed == allowed
    assert not verdict(Policy(before.allow, before.allow), *request).allowed


@seeded
@given(st.lists(rules, max_size=4), requests)
def test_following_the_remedies_ends_in_being_allowed(allow, request):
    rules = Policy(allow)
    for _ in range(4):
        if remedy := verdict(rules, *request).remedy:
            rules = rules.allowing(read_rule(str(remedy), "remedy"))

    assert verdict(rules, *request).allowed


@seeded
@given(st.ip_addresses(v=4))
def test_no_ipv6_spelling_makes_an_ipv4_address_more_public(address):
    for prefix in ("::ffff:", "64:ff9b::"):
        assert classify(IPv6Address(f"{prefix}{address}")) is classify(address)
    assert classify(IPv6Address(f"::{address}")) is not Kind.PUBLIC
    assert classify(IPv6Address(0x2002 << 112 | int(address) << 80)) is not Kind.PUBLIC
