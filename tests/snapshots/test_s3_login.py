"""The daemon's own keys, which a real S3 server issues and checks."""

import dataclasses
import datetime
import json
import os
import time

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.config.settings import parse_config
from space_kernels.snapshots.bucket import Bucket, Outage
from tests.support.events import poll_until
from tests.support.seaweed import CREDENTIALS

STORE = '[snapshots]\nstore = "s3://kernels"\n'


class Issuer:
    """Keeps the file `keys`, and the clock by which they expire."""

    def __init__(self, seaweed, folder, monkeypatch):
        self.file, self.minute, self._began = folder / "keys", 0, time.time()
        self._seaweed = seaweed
        monkeypatch.setattr(time, "time", lambda: self._began + 60 * self.minute)

    def issue(self, until=None, **changes):
        keys = self._seaweed.session() | {"Expiration": None} | changes
        if until:
            expiry = datetime.datetime.fromtimestamp(self._began + 60 * until, datetime.UTC)
            keys["Expiration"] = expiry.isoformat()
        return json.dumps(keys, indent=2), keys["SessionToken"]

    def offer(self, until=None, **changes):
        text, token = self.issue(until, **changes)
        self.file.write_text(text)
        return token


@pytest.fixture
def issuer(seaweed, tmp_path, monkeypatch):
    return Issuer(seaweed, tmp_path, monkeypatch)


@pytest.fixture
def open_with(place, tmp_path, monkeypatch):
    for name in CREDENTIALS:
        monkeypatch.delenv(name)

    def open_with(setting):
        config = parse_config(f'{STORE}credentials = "{setting}"'.encode(), tmp_path)
        return Bucket(dataclasses.replace(place()[1], credentials=config.snapshots.s3.credentials))

    return open_with


def token_of(bucket):
    """Of a write that the server accepted."""
    bucket.put("object", b"data")
    return bucket._server.quick.config["session_token"]


def test_keys_are_fetched_again_before_they_expire_and_nobody_waits(issuer, open_with):
    bucket, first = open_with("command:cat keys"), issuer.offer(until=60)
    assert token_of(bucket) == first
    issuer.file.unlink()
    os.mkfifo(issuer.file)  # the command now hangs until the test writes

    issuer.minute = 56
    assert token_of(bucket) == first
    second = issuer.offer(until=120)

    poll_until(lambda: token_of(bucket) == second)


@pytest.mark.parametrize("setting", ["command:cat keys", "file:keys"])
def test_a_source_that_fails_is_an_outage_only_once_the_keys_expire(
    issuer, open_with, setting, caplog
):
    bucket, first = open_with(setting), issuer.offer(until=60)
    assert token_of(bucket) == first
    issuer.file.unlink()

    issuer.minute = 59.5
    assert token_of(bucket) == first
    assert "were not renewed" in caplog.text and first not in caplog.text
    issuer.minute = 61
    with pytest.raises(Outage, match="cannot be read"):
        token_of(bucket)

    issuer.minute, second = 62, issuer.offer(until=120)
    assert token_of(bucket) == second


def test_new_keys_in_a_file_hold_from_the_next_request(issuer, open_with):
    bucket = open_with("file:keys")

    assert [issuer.offer() == token_of(bucket) for _ in range(2)] == [True, True]


@pytest.mark.parametrize("call", ["get", "list"])
def test_keys_that_the_server_refuses_are_fetched_again(issuer, open_with, call):
    bucket = open_with("command:cat keys")
    issuer.offer(SecretAccessKey="withdrawn")
    with pytest.raises(SpaceKernelsError, match=r"refused the daemon's.*Check `credentials`"):
        getattr(bucket, call)("object")

    issuer.minute, second = 1, issuer.offer()

    assert token_of(bucket) == second


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ("command:echo s3cr3t", "is not JSON with AccessKeyId"),
        ("command:cat s3cr3t", "its command failed"),
        ("command:./missing s3cr3t", "No such file"),
        ("file:/dev/zero", "is not JSON with AccessKeyId"),
        ("command:echo 's3cr3t", "balanced quotes"),
        ("id:s3cr3t", "snapshots.credentials is not understood"),
    ],
)
def test_a_wrong_source_is_named_and_not_shown(open_with, setting, why):
    with pytest.raises(SpaceKernelsError, match=why) as caught:
        open_with(setting).get("object")

    assert "s3cr3t" not in str(caught.value) and not isinstance(caught.value, Outage)


def test_a_file_of_keys_is_hidden_from_kernels(tmp_path):
    config = parse_config(f'{STORE}credentials = "file:keys"'.encode(), tmp_path)

    assert str(tmp_path / "keys") in config.private_paths
