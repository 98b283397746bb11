import base64
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space_kernels.egress.masking import Mask
from space_kernels.egress.secret_store import SecretStore
from space_kernels.egress.secrets import placeholder, read_secrets
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.keys import FileKey, generate_key_file
from space_kernels.snapshots.store import Store

VALUE = "tok-9f8e/7d6c+5b4a"
STARS = "*" * len(VALUE)
BEARER = {"Authorization": f"Bearer {placeholder('TOKEN')}"}


@pytest.fixture
def key(tmp_path):
    generate_key_file(tmp_path / "key")
    return FileKey(tmp_path / "key")


@pytest.fixture
def store(tmp_path, key):
    store = SecretStore(tmp_path / "store", key)
    store.set("TOKEN", VALUE + "\n")
    return store


@pytest.fixture
def kernel(start, store):
    hosts = ["allowed.test", "untrusted.test"]
    return start("*.test", secrets={"TOKEN": {"hosts": hosts}}, store=store)


def test_a_secret_goes_only_to_its_hosts_and_only_over_verified_tls(kernel, world):
    kernel.fetch("allowed.test", headers=BEARER)
    kernel.fetch("allowed.test", headers=BEARER, port=80)
    kernel.fetch("twin.test", headers=BEARER)
    kernel.fetch("untrusted.test", headers=BEARER)

    seen = [request.headers["Authorization"] for request in world.allowed.requests]
    assert seen == [f"Bearer {VALUE}", BEARER["Authorization"], BEARER["Authorization"]]
    assert world.untrusted.requests == []
    assert "with TOKEN" in str(kernel.gateway.log[0])
    assert VALUE not in repr(kernel.gateway.log)


def test_git_signs_in_with_a_secret(kernel, world):
    command = 'git ls-remote "https://me:$TOKEN@allowed.test/repo.git"'

    assert "refs/heads/main" in kernel.run("sh", "-c", command, cwd="/").stdout
    login = world.allowed.requests[-1].headers["Authorization"].removeprefix("Basic ")
    assert base64.b64decode(login).decode() == f"me:{VALUE}"


@pytest.mark.parametrize("path", ["/echo", "/echo/gzip", "/echo/deflate", "/echo/bytewise"])
def test_an_echo_of_the_secret_is_masked(kernel, path):
    response = kernel.fetch("allowed.test", path, headers=BEARER)

    assert json.loads(response.body)["Authorization"] == f"Bearer {STARS}"
    assert VALUE not in str(response.headers)


def test_a_reply_that_cannot_be_searched_is_withheld(kernel):
    response = kernel.fetch("allowed.test", "/echo/br", headers=BEARER)

    assert response.status == 502
    assert VALUE.encode() not in response.body


def test_a_secret_is_masked_even_if_this_request_did_not_use_it(kernel):
    response = kernel.fetch("allowed.test", "/body", method="POST", body=VALUE)

    assert response.body.decode() == STARS


def test_a_secret_is_masked_across_websocket_frames(kernel):
    # Not the sync client, whose two threads use one TLS connection at once.
    script = """if True:
        import asyncio, os
        from websockets.asyncio.client import connect
        async def main():
            login = {"Authorization": "Bearer " + os.environ["TOKEN"]}
            options = {"additional_headers": login, "open_timeout": None}
            async with connect("wss://allowed.test/socket", **options) as socket:
                await socket.send("ends like a tok")
                print(await socket.recv(), await socket.recv(), sep="|")
        asyncio.run(main())
    """

    assert kernel.run(sys.executable, "-c", script).stdout == f"ends like a tok|Bearer {STARS}\n"


@pytest.mark.parametrize("source", [{}, {"env": "T"}, {"file": "t"}, {"command": "cat t"}])
def test_every_source_is_read_when_needed(start, world, store, tmp_path, monkeypatch, source):
    store.remove("TOKEN")
    secrets = {"TOKEN": {"hosts": "allowed.test", **source}}
    kernel = start("allowed.test", secrets=secrets, store=store)
    missing = kernel.fetch("allowed.test", headers=BEARER)
    assert (missing.status, world.allowed.requests) == (502, [])
    assert b"TOKEN" in missing.body

    for value, encoding in {"first": "utf-8", "second": "utf-8-sig", "third": "utf-16"}.items():
        store.set("TOKEN", value)
        monkeypatch.setenv("T", value)
        (tmp_path / "t").write_text(value + "\r\n", encoding)
        kernel.fetch("allowed.test", headers=BEARER)
        assert world.allowed.requests[-1].headers["Authorization"] == f"Bearer {value}"


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("tok-9 ").map(str.encode), st.integers(1, 30))
def test_a_mask_finds_the_value_however_it_is_cut_or_encoded(before, step):
    value, mask = VALUE.encode(), Mask([VALUE.encode()])
    login = base64.b64encode(before + value)
    data = before + value + b" " + login + b" tok"

    pieces = [mask.feed(data[i : i + step]) for i in range(0, len(data), step)]
    masked = b"".join(pieces) + mask.flush()

    assert len(masked) == len(data)
    assert masked.startswith(before + STARS.encode()) and masked.endswith(b" tok")
    assert masked.split()[-2].count(b"*") >= len(value)


def test_stored_secrets_are_encrypted_and_outlive_rotation_and_clean_up(tmp_path, key, store):
    old_key = key.path.read_bytes()
    snapshots = Store(tmp_path / "store", key)
    snapshots.rotate()
    snapshots.collect()

    assert key.path.read_bytes() != old_key
    assert (store.names(), store.get("TOKEN")) == (["TOKEN"], VALUE.encode())
    assert VALUE.encode() not in (tmp_path / "store/secrets/TOKEN").read_bytes()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("secrets/TOKEN", lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged"),
        ("secrets/TOKEN", lambda path: path.write_bytes(b"\2"), "Upgrade"),
        ("keyring.json", lambda path: path.unlink(), "missing or damaged"),
    ],
)
def test_a_damaged_or_newer_store_says_so(tmp_path, store, file, change, message):
    change(tmp_path / "store" / file)

    with pytest.raises(SpaceKernelsError, match=message):
        store.get("TOKEN")


@pytest.mark.parametrize(("name", "value"), [("../A", "x"), ("A", ""), ("A", "one\r\nB: two")])
def test_the_store_refuses_bad_names_and_values(store, name, value):
    with pytest.raises(SpaceKernelsError):
        store.set(name, value)


@pytest.mark.parametrize(
    "entry",
    [
        VALUE,
        {},
        {"hosts": ["*"]},
        {"hosts": ["a.test"], "value": VALUE},
        {"hosts": ["a.test"], "env": "A", "file": "a"},
        {"hosts": ["a.test"], "command": f"echo '{VALUE}"},
    ],
)
def test_a_malformed_secret_is_refused_with_its_place_and_without_its_value(tmp_path, entry):
    with pytest.raises(SpaceKernelsError, match=r"secrets\.TOKEN") as caught:
        read_secrets({"TOKEN": entry}, "secrets", tmp_path)

    assert VALUE not in str(caught.value)
