import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space_kernels.egress.rules import read_rule
from space_kernels.egress.settings import Proxy, proxy_for, read_network
from space_kernels.errors import SpaceKernelsError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" API.Example.org. ", "api.example.org"),
        ("*.example.net:8443", "*.example.net:8443"),
        ("*", "*"),
        ("a.test:443,80,9000-9100", "a.test:80,443,9000-9100"),
        ("a.test:*", "a.test:*"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("straße.example", "xn--strae-oqa.example"),
        ("https://a.test/", "a.test:443"),
        ("HTTP://a.test:81/v1/*", "a.test:81 paths=/v1/"),
        ("http://192.0.2.0/24", "192.0.2.0:80 paths=/24"),
        ("postgresql://db.test:5432", "db.test:5432"),
        ("192.0.2.0/24:5432", "192.0.2.0/24:5432"),
        ("2001:DB8::/32", "[2001:db8::/32]"),
        ("[2001:db8::]/32:22", "[2001:db8::/32]:22"),
        ("[::ffff:127.0.0.1]:80", "127.0.0.1:80"),
        ({"host": "a.test", "methods": ["head", "get"]}, "a.test methods=GET,HEAD"),
        ({"host": "a.test", "ports": [81], "paths": "/a b,c"}, "a.test:81 paths=/a%20b%2Cc"),
        ({"host": "a.test", "pass-through": True}, "a.test pass-through"),
    ],
)
def test_a_rule_reads_as_meant(written, meant):
    assert str(read_rule(written, "allow[0]")) == meant
    assert read_rule(meant, "allow[0]") == read_rule(written, "allow[0]")


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("", "Write a name"),
        (443, "Write a name"),
        ("a..test", "Write a name"),
        ("a.test b.test", "one host"),
        ("api.*.test", "whole first label"),
        (".example.org", "whole first label"),
        ("a.test:0", "1 to 65535"),
        ("a.test:", "1 to 65535"),
        ("a.test:90-80", "1 to 65535"),
        ("127.1", "four decimal"),
        ("0x7f.0.0.1", "four decimal"),
        ("2130706433", "four decimal"),
        ("192.0.2.7/24", "192.0.2.0/24"),
        ("fe80::1%eth0", "zone"),
        ("https://me:hunter2@a.test", "declare a secret"),
        ("https://me:hun/ter2@a.test", "declare a secret"),
        ("https://a.test/search?q=1", "no query"),
        ("a.test/a/../b", "dot segment"),
        ("ssh://a.test", "its port"),
        ("a.test methods=GET pass-through", "not read"),
        ({"host": "a.test", "methods": []}, "List some"),
        ({"host": "a.test", "method": "GET"}, "Did you mean 'methods'"),
        ({"paths": ["/"]}, "a host"),
    ],
)
def test_a_malformed_rule_is_refused_with_its_place(written, advice):
    with pytest.raises(SpaceKernelsError, match=r"allow\[3\]") as caught:
        read_rule(written, "allow[3]")

    assert advice in caught.value.fix
    assert "hun" not in str(caught.value)


PIECES = [
    *["a.test", "*.", "*", "É", "https://", "10.0.0.0", "/8", "::", "[", "]", "ffff:", ":", "80"],
    *["-", ",", "/", "%2F", "%", ".", " ", " methods=", "get", " paths=/", " pass-through"],
]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=6).map("".join))
def test_any_text_is_refused_or_reads_back_to_the_same_rule(text):
    for written in (text, f"a.test{text}", {"host": "a.test", "paths": [f"/{text}"]}):
        try:
            rule = read_rule(written, "rule")
        except SpaceKernelsError:
            continue
        assert read_rule(str(rule), "rule") == rule


@pytest.mark.parametrize(
    "table",
    [
        {"hosts": {"db.local": "nowhere"}},
        {"hosts": {"db": {"local": "127.0.0.1"}}},
        {"proxy": "socks5://me:hunter2@proxy.test"},
        {"bandwidth": 5},
        {"cafile": "a.pem"},
    ],
)
def test_a_malformed_network_setting_is_refused_with_its_place(table):
    with pytest.raises(SpaceKernelsError, match=r"network\.") as caught:
        read_network(table, "network", Path())

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "a.test", False),
        ("*", "a.test", True),
        ("b.test, .a.test", "www.a.test", True),
        ("a.test", "nota.test", False),
        ("a.test:80", "a.test", False),
        ("10.0.0.0/8", ip_address("10.1.2.3"), True),
    ],
)
def test_no_proxy_is_honoured(no_proxy, host, direct):
    environ = {"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy}

    found = proxy_for(host, 443, plain_http=False, chosen=None, environ=environ)

    assert found == (None if direct else Proxy("proxy.test", 3128, tls=False))


def test_the_config_readers_load_no_heavy_library():
    script = """if True:
        import sys
        from space_kernels.egress import policy, rules, secrets, settings
        from space_kernels.netns import layout
        print(*{"asyncio", "cryptography", "dns", "h11", "idna"} & sys.modules.keys(), end="")
    """
    root = Path(__file__).parents[2]

    assert subprocess.check_output([sys.executable, "-c", script], cwd=root) == b""
