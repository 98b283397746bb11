"""Secrets in queries and bodies, and the notice for a placeholder that stays one."""

import http.client
import json
from urllib.parse import urlencode

import pytest
import requests

from space_kernels.egress.secrets import placeholder, read_secrets
from space_kernels.egress.upload import LARGEST_HELD
from space_kernels.errors import SpaceKernelsError

# It needs escaping in every place. No escape touches its mark, so any spelling shows that.
MARK = "9f8e7d6c"
VALUE = f'4a/+ &="\\<é%{MARK}'
KEY = placeholder("KEY")
URL = "https://allowed.test/parsed"
JSON = {"Content-Type": "application/json"}
SENT_IN = {
    "header": {"headers": {"X-Key": KEY}},
    "query": {"params": {"key": KEY}},
    "form": {"data": {"key": KEY}},
    "json": {"json": {"key": KEY}},
}


@pytest.fixture
def start_with(start, monkeypatch):
    monkeypatch.setenv("KEY", VALUE)

    def start_with(*places):
        secret = {"hosts": "allowed.test", "env": "KEY"} | ({"places": [*places]} if places else {})
        return start("*.test", secrets={"KEY": secret})

    return start_with


def post(kernel, url=URL, **keywords):
    return kernel.guest.call(requests.post, url, verify=kernel.bundle, **keywords)


def warnings(kernel):
    return [text for text, _ in kernel.notices]


@pytest.mark.parametrize("place", ["query", "form", "json"])
def test_the_server_reads_the_value_and_no_echo_or_log_shows_it(start_with, world, place, caplog):
    caplog.set_level(0)
    kernel = start_with(place)

    reply = post(kernel, **SENT_IN[place])

    assert world.allowed.requests[-1].values == {"key": VALUE}
    assert reply.status_code == 200 and "***" in reply.text
    assert MARK not in reply.text + repr(kernel.gateway.log) + caplog.text
    assert "with KEY" in str(kernel.gateway.log[-1])
    assert kernel.notices == []


@pytest.mark.parametrize("allowed", [None, *SENT_IN])
def test_any_other_place_keeps_the_placeholder_and_gets_a_notice(start_with, world, allowed):
    kernel = start_with(*filter(None, [allowed]))
    allowed = allowed or "header"

    for place in sorted(SENT_IN.keys() - {allowed}):
        post(kernel, **SENT_IN[place])

        seen = world.allowed.requests[-1]
        assert KEY in f"{seen.path} {seen.headers} {seen.body}"
        assert f'set secrets.KEY.places = ["{allowed}", "{place}"]' in warnings(kernel)[-1]


@pytest.mark.parametrize(
    ("url", "keywords", "why"),
    [
        *(("https://twin.test/", each, "only to allowed.test") for each in SENT_IN.values()),
        *(("http://allowed.test/", each, "only over HTTPS") for each in SENT_IN.values()),
        ("https://twin.test/", {"auth": ("me", KEY)}, "in a header"),
        (f"https://allowed.test/bot{KEY}/", {}, "in a URL's path"),
        ("https://allowed.test/", {"data": KEY}, "neither a form's nor JSON's"),
        ("https://allowed.test/", {"data": [KEY[:9].encode(), KEY[9:].encode()]}, "neither"),
    ],
)
def test_a_placeholder_that_no_place_can_fill_gets_a_notice(start_with, world, url, keywords, why):
    kernel = start_with(*SENT_IN)
    if isinstance(keywords.get("data"), list):
        keywords = {"data": iter(keywords["data"])}

    assert post(kernel, url, **keywords).status_code == 200

    assert MARK not in repr([vars(each) | dict(each.headers) for each in world.allowed.requests])
    (text,) = warnings(kernel)
    assert "placeholder of KEY" in text and why in text


def test_an_edit_of_the_config_holds_from_the_next_request(start_with, world, tmp_path):
    kernel = start_with()
    secret = {"hosts": "allowed.test", "env": "KEY", "places": "query"}

    kernel.secrets = read_secrets({"KEY": secret}, "secrets", tmp_path)
    post(kernel, **SENT_IN["query"])
    kernel.secrets = ()
    echo = post(kernel, **SENT_IN["query"], json={"earlier": VALUE})

    assert [each.values["key"] for each in world.allowed.requests] == [VALUE, KEY]
    assert MARK not in echo.text


@pytest.mark.parametrize(
    "options",
    [
        ["-H", "Transfer-Encoding: chunked", "-d", f"key={KEY}"],
        ["-H", "Expect: 100-continue", "--expect100-timeout", "600", "-d", f"key={KEY}"],
        ["-H", "Content-Type: Application/LD+JSON; charset=utf-8", "-d", f'{{"key": "{KEY}"}}'],
    ],
)
def test_a_body_is_filled_however_it_is_framed(start_with, world, options):
    start_with("form", "json").run("curl", "-sf", *options, URL.replace("parsed", "body"))

    seen = world.allowed.requests[-1].body.decode()
    assert seen in (urlencode({"key": VALUE}).replace("+", "%20"), json.dumps({"key": VALUE}))


def test_a_multipart_form_is_filled(start_with, world):
    keywords = {"data": {"key": KEY}, "files": {"file": b"\0\xff" * 200_000}}

    reply = post(start_with("form"), "https://allowed.test/body", **keywords)

    assert f"\r\n\r\n{VALUE}\r\n--".encode() in world.allowed.requests[-1].body
    assert b"\0\xff" * 200_000 in reply.content and MARK.encode() not in reply.content


def test_a_redirect_takes_the_value_to_no_other_host_and_still_works_on_its_own(start_with, world):
    kernel = start_with(*SENT_IN)
    everywhere = {"headers": {"X-Key": KEY}, "json": {"body": KEY}}

    for host, expected in {"allowed.test": VALUE, "forbidden.test": KEY}.items():
        reply = post(kernel, f"https://allowed.test/moved?to={host}&key={KEY}", **everywhere)

        seen = getattr(world, host.removesuffix(".test")).requests[-1]
        assert seen.values == {"to": host, "key": expected, "body": expected}
        assert MARK not in f"{reply.history[0].headers} {reply.history[0].text} {reply.text}"
    assert seen.headers["X-Key"] == KEY


def test_a_value_cannot_finish_an_escape_and_so_slip_past_the_mask(start_with, world):
    kernel = start_with("query", "json")

    for before in ("%", "%4"):
        kernel.fetch("allowed.test", f"/?key={before}{KEY}")
    kernel.fetch("allowed.test", method="POST", headers=JSON, body=f'"\\u00{KEY}"')

    assert [KEY in f"{each.path} {each.body}" for each in world.allowed.requests] == [True] * 3
    assert "unfinished escape" in warnings(kernel)[-1]


def test_a_body_past_the_limit_is_refused_before_any_of_it_is_read(start_with, world):
    kernel = start_with("json")

    reply = kernel.fetch("allowed.test", method="POST", headers=JSON | {"Content-Length": 10**12})

    assert reply.status == 413
    assert "over 8 MiB" in reply.body.decode() and "KEY in a JSON body" in warnings(kernel)[0]
    assert world.allowed.connections == []


def test_a_body_of_unknown_length_is_refused_at_the_limit(start_with, world):
    connection = start_with("json").http("allowed.test")
    connection.putrequest("POST", "/")
    for header in (*JSON.items(), ("Transfer-Encoding", "chunked")):
        connection.putheader(*header)

    connection.endheaders(b"ffffffff\r\n" + b" " * (LARGEST_HELD + 1))

    assert connection.getresponse().status == 413
    assert world.allowed.connections == []


def test_the_limit_binds_only_bodies_that_may_hold_the_secret(start_with, world):
    kernel, body = start_with("json"), f'"{KEY}"'.ljust(LARGEST_HELD)

    for _ in range(3):  # more than can be held at once
        assert kernel.reaches("allowed.test", method="POST", headers=JSON, body=body)
    assert json.loads(world.allowed.requests[-1].body) == VALUE
    assert kernel.reaches("allowed.test", method="POST", body=body + " ")
    assert kernel.reaches("twin.test", method="POST", headers=JSON, body=body + " ")


def test_a_repeated_placeholder_cannot_swell_a_request(start_with, world):
    kernel = start_with("json")

    reply = kernel.fetch("allowed.test", method="POST", headers=JSON, body=KEY * 100_000)

    assert (reply.status, world.allowed.requests) == (http.client.REQUEST_ENTITY_TOO_LARGE, [])


@pytest.mark.parametrize(
    ("name", "entry", "fix"),
    [
        ("KEY", {"places": ["body"]}, '"header", "query", "form", "json"'),
        ("KEY", {"places": []}, "at least one"),
        ("KEY", {"sign": "gcp"}, '"aws"'),
        ("KEY", {"sign": "aws", "places": "query"}, "Remove its places"),
        ("AWS_ACCESS_KEY_ID", {"sign": "aws"}, "only to AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_a_wrong_place_or_signer_is_refused_with_its_fix(tmp_path, name, entry, fix):
    with pytest.raises(SpaceKernelsError, match=rf"secrets\.{name}") as caught:
        read_secrets({name: {"hosts": "a.test", **entry}}, "secrets", tmp_path)

    assert fix in caught.value.fix
