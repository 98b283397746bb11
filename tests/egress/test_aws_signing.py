"""Signing on the host, against a real S3 server that checks each signature and checksum."""

import base64
import datetime
import functools
import gzip
import hashlib
import hmac
import io
import json
import os
import sys
import time
import zlib

import boto3
import pytest
import requests
from boto3.s3.transfer import TransferConfig
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from space_kernels.base.units import MIB
from space_kernels.egress import aws_signing
from space_kernels.egress.secrets import placeholder
from space_kernels.egress.upload import LARGEST_HELD
from tests.egress.s3 import ENDPOINT, HOST, KEY, KEY_ID, S3, SETTINGS
from tests.support.seaweed import BUCKET, ROLE

ID, SECRET, TOKEN = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
HOSTS = [HOST, "allowed.test"]
DATA = os.urandom(300_000)


@pytest.fixture(scope="module")
def s3(shared_world, tmp_path_factory):
    with S3(shared_world, tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def start_with(start, tmp_path, monkeypatch):
    """Each keyword is a secret and its value."""
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)

    def start_with(signer=(), **values):
        secrets = {name: {"hosts": HOSTS, "file": name} for name in values}
        for name, value in values.items():
            text = value if isinstance(value, str) else json.dumps(value, indent=2)
            (tmp_path / name).write_text(text)
        secrets[SECRET] = {"hosts": HOSTS} | dict(signer or {"file": SECRET, "sign": "aws"})
        return start(*HOSTS, "twin.test", secrets=secrets)

    return start_with


@pytest.fixture
def kernel(start_with):
    return start_with(**{ID: KEY_ID, SECRET: KEY})


class Client:
    """boto3 in a guest, with the keys that its variables would give it."""

    def __init__(self, kernel, service="s3", keys=(), endpoint=ENDPOINT, **config):
        self.kernel, keys = kernel, kernel.placeholders | dict(keys)
        self._client = boto3.client(
            service,
            endpoint_url=endpoint,
            verify=str(kernel.bundle),
            config=Config(retries={"total_max_attempts": 1}, **config),
            **{name.lower(): value for name, value in keys.items() if "AWS" in name},
        )
        kernel.callback(self._client.close)

    def __getattr__(self, name):
        return lambda *a, **k: self.kernel.guest.call(getattr(self._client, name), *a, **k)

    def round_trip(self, key="object", data=DATA, **more):
        self.put_object(Bucket=BUCKET, Key=key, Body=data, **more)
        return self.get_object(Bucket=BUCKET, Key=key)["Body"].read() == data


def stored(s3, key):
    return s3.direct("s3", "get_object", Bucket=BUCKET, Key=key)["Body"]


def send_signed(kernel, url, service="execute-api", **keywords):
    request = AWSRequest("POST", url, **keywords)
    keys = Credentials(kernel.placeholders[ID], kernel.placeholders[SECRET])
    SigV4Auth(keys, service, "eu-west-1").add_auth(request)
    options = {"headers": dict(request.headers), "data": request.data, "verify": kernel.bundle}
    return kernel.guest.call(requests.post, url, **options)


def notices(kernel):
    return " ".join(text for text, _ in kernel.notices)


@pytest.mark.parametrize("key", ["plain", "year=2024/a b+c&d%20é~(1)*.csv"])
def test_boto3_writes_lists_and_reads_with_keys_that_it_does_not_hold(s3, kernel, key):
    client = Client(kernel)

    assert client.round_trip(key, Metadata={"note": "two  spaces"})

    assert stored(s3, key) == DATA
    listed = client.list_objects_v2(Bucket=BUCKET, Prefix=key, Delimiter="/")["Contents"]
    assert [each["Key"] for each in listed] == [key]
    assert f"with {SECRET} and {ID}" in str(kernel.gateway.log[-1])
    assert kernel.notices == []


def test_the_server_refuses_the_signature_of_a_wrong_key(s3, start_with):
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        Client(start_with(**{ID: KEY_ID, SECRET: "wrong"})).round_trip()


@pytest.mark.parametrize("form", ["json", "json of sts", "three secrets", "id in env"])
def test_keys_and_a_session_token_come_in_any_usual_form(s3, start_with, form):
    keys = s3.session()
    three = {ID: keys["AccessKeyId"], SECRET: keys["SecretAccessKey"], TOKEN: keys["SessionToken"]}
    values = {
        "json": {SECRET: keys},
        "json of sts": {SECRET: {"Credentials": keys}},
        "three secrets": three,
        "id in env": {SECRET: KEY},
    }
    kernel = start_with(**values[form])

    assert Client(kernel, keys={ID: KEY_ID} if form == "id in env" else {}).round_trip()
    assert kernel.notices == []


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_a_multipart_upload_is_streamed_with_its_checksums(s3, kernel, algorithm):
    data, client = DATA * 70, Client(kernel)
    parts = TransferConfig(multipart_chunksize=LARGEST_HELD + MIB)

    extra = {"ChecksumAlgorithm": algorithm}
    client.upload_fileobj(io.BytesIO(data), BUCKET, algorithm, extra, Config=parts)

    reply = client.get_object(Bucket=BUCKET, Key=algorithm, ChecksumMode="ENABLED")
    assert reply["ETag"].endswith('-3"') and reply["Body"].read() == data


def test_a_wrong_checksum_or_payload_hash_still_reaches_the_server(s3, kernel):
    hashing = {"s3": {"payload_signing_enabled": True}}
    assert Client(kernel, request_checksum_calculation="when_required", **hashing).round_trip()

    with pytest.raises(ClientError, match=r"(?i)digest|checksum"):
        Client(kernel).round_trip(ContentMD5=base64.b64encode(bytes(16)).decode())


def test_a_stored_object_keeps_its_bytes_and_its_compression(s3, kernel):
    assert Client(kernel).round_trip("log", f"used by {KEY_ID}".encode())
    assert Client(kernel).round_trip("page", gzip.compress(DATA), ContentEncoding="gzip")


def test_an_object_is_read_from_a_host_that_another_secret_goes_to(s3, start_with):
    client = Client(start_with(**{ID: KEY_ID, SECRET: KEY, "OTHER": "s3cr3t"}))

    client.put_object(Bucket=BUCKET, Key="searched", Body=DATA)

    assert client.get_object(Bucket=BUCKET, Key="searched")["Body"].read() == DATA


def test_a_client_that_is_not_built_on_botocore_works(s3, kernel):
    script = f"""if True:
        from obstore.store import S3Store
        store, key = S3Store({BUCKET!r}), "rust/a b=c+d,é"
        store.put(key, b"x" * 6_000_000, chunk_size=5 * 2**20)
        assert [each["path"] for each in store.list("rust").collect()] == [key]
        print(len(store.get(key).bytes()))
    """

    assert kernel.run(sys.executable, "-c", script).stdout == "6000000\n"


def signed_in_chunks(kernel, path, data, *, trailer, size=65536):
    """As the SDKs for Java and .NET upload, following AWS's description of the format."""
    mode = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" + ("-TRAILER" if trailer else "")
    headers = {"X-Amz-Content-SHA256": mode, "X-Amz-Decoded-Content-Length": str(len(data))}
    headers |= {"Content-Encoding": "aws-chunked"}
    headers |= {"X-Amz-Trailer": "x-amz-checksum-crc32"} if trailer else {}
    request, secret = AWSRequest("PUT", ENDPOINT + path, headers), kernel.placeholders[SECRET]
    SigV4Auth(Credentials(kernel.placeholders[ID], secret), "s3", "us-east-1").add_auth(request)
    moment, last = request.headers["X-Amz-Date"], request.headers["Authorization"][-64:]
    scope, key, body = f"{moment[:8]}/us-east-1/s3/aws4_request", f"AWS4{secret}".encode(), b""
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")

    def sign(kind, *contents):
        nonlocal last
        hashes = [hashlib.sha256(each).hexdigest() for each in contents]
        text = "\n".join([f"AWS4-HMAC-SHA256-{kind}", moment, scope, last, *hashes])
        return (last := hmac.digest(key, text.encode(), "sha256").hex()).encode()

    for chunk in [*(data[at : at + size] for at in range(0, len(data), size)), b""]:
        body += b"%x;chunk-signature=%b\r\n" % (len(chunk), sign("PAYLOAD", b"", chunk))
        body += chunk and chunk + b"\r\n"
    if trailer:
        line = b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(data).to_bytes(4))
        body += line + b"\r\nx-amz-trailer-signature:" + sign("TRAILER", line + b"\n") + b"\r\n"
    options = {"headers": dict(request.headers), "data": body + b"\r\n", "verify": kernel.bundle}
    return kernel.guest.call(requests.put, request.url, **options)


@pytest.mark.parametrize("trailer", [False, True])
def test_an_upload_whose_chunks_are_each_signed_is_signed_chunk_by_chunk(s3, kernel, trailer):
    reply = signed_in_chunks(kernel, f"/{BUCKET}/chunks-{trailer}", DATA, trailer=trailer)

    assert reply.status_code == 200, reply.text
    assert stored(s3, f"chunks-{trailer}") == DATA


def test_a_signed_chunk_past_the_limit_is_refused(s3, kernel):
    reply = signed_in_chunks(kernel, f"/{BUCKET}/big", bytes(MIB + 1), trailer=False, size=2 * MIB)

    assert reply.status_code == 413 and "over 1 MiB" in notices(kernel)


def test_another_service_is_signed_with_its_body_and_other_keys_are_left_alone(s3, kernel):
    keys = Client(kernel, "sts").assume_role(RoleArn=ROLE, RoleSessionName="guest")["Credentials"]
    own = {ID: keys["AccessKeyId"], SECRET: keys["SecretAccessKey"], TOKEN: keys["SessionToken"]}

    assert Client(kernel, keys=own).round_trip()
    assert "with" not in kernel.gateway.log[-1].reason and kernel.notices == []


def test_a_body_that_is_too_large_to_hash_is_refused(kernel, world):
    reply = send_signed(kernel, "https://allowed.test/", data=bytes(LARGEST_HELD + 1))

    assert reply.status_code == 413 and f"to sign it with {SECRET}" in notices(kernel)
    assert world.allowed.connections == []


def test_a_presigned_url_works_only_through_its_kernel_and_only_until_it_expires(s3, kernel, world):
    client = Client(kernel, signature_version="s3v4")
    where = {"Bucket": BUCKET, "Key": "pre signed"}
    put, get = (client.generate_presigned_url(f"{verb}_object", where) for verb in ("put", "get"))
    expired = client.generate_presigned_url("get_object", where, ExpiresIn=0)

    kernel.guest.call(requests.put, put, DATA, verify=kernel.bundle).raise_for_status()

    assert kernel.guest.call(requests.get, get, verify=kernel.bundle).content == DATA
    assert not world.host.call(requests.get, get, verify=world.ca_file).ok
    assert "has expired" in kernel.guest.call(requests.get, expired, verify=kernel.bundle).text


def test_a_presigned_url_of_the_old_kind_gets_a_notice_with_the_way_out(s3, kernel):
    url = Client(kernel).generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": "first"})

    assert not kernel.guest.call(requests.get, url, verify=kernel.bundle).ok
    assert 'signature_version="s3v4"' in notices(kernel)


def test_a_presigned_link_or_form_that_is_handed_on_gets_a_notice(s3, start_with):
    kernel = start_with(**{SECRET: s3.session()})
    client = Client(kernel, signature_version="s3v4")
    link = client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": "first"})
    form = client.generate_presigned_post(BUCKET, "posted")

    post = functools.partial(kernel.guest.call, requests.post, verify=kernel.bundle)
    assert post("https://twin.test/", json={"document": link}).ok
    assert not post(form["url"], form["fields"], files={"file": b"data"}).ok

    assert ["presigned link or form" in text for text, _ in kernel.notices] == [True, True]


def test_no_echo_shows_the_token_or_a_signature_that_could_be_used_again(start_with, world, caplog):
    caplog.set_level(0)
    keys = {"AccessKeyId": "ASIA0123456789ABCDEF", "SecretAccessKey": KEY, "SessionToken": "t0k/en"}
    kernel, in_hex = start_with(**{SECRET: keys}), b"t0k/en".hex(" ")

    echo = send_signed(kernel, "https://allowed.test/echo", service="s3")
    seen = world.allowed.requests[-1].headers
    quoted = send_signed(kernel, "https://allowed.test/body", data=in_hex)

    assert seen["X-Amz-Security-Token"] == "t0k/en" and "ASIA0123" in seen["Authorization"]
    assert "SignedHeaders=host;" in seen["Authorization"] and KEY not in str(seen)
    shown = f"{echo.text} {echo.headers} {kernel.gateway.log} {caplog.text}"
    assert [text for text in (*keys.values(), seen["Authorization"][-64:]) if text in shown] == []
    assert quoted.text == "*" * len(in_hex)


@pytest.mark.parametrize(
    ("url", "signer", "why"),
    [
        ("https://twin.test/", None, "It goes only to allowed.test"),
        ("http://allowed.test/", None, "only over HTTPS"),
        ("https://allowed.test/", {"file": SECRET}, f'set secrets.{SECRET}.sign = "aws"'),
    ],
)
def test_a_signature_that_is_not_made_anew_gets_a_notice(start_with, world, url, signer, why):
    kernel = start_with(signer, **{ID: KEY_ID, SECRET: KEY})

    reply = send_signed(kernel, url, data="body")

    signature = reply.request.headers["Authorization"][-64:]
    assert world.allowed.requests[-1].headers["Authorization"].endswith(signature)
    assert len(kernel.notices) == 1 and why in notices(kernel)


def test_the_key_that_signs_is_never_sent(kernel, world):
    kernel.fetch("allowed.test", headers={"X-Key": placeholder(SECRET)})

    assert world.allowed.requests[-1].headers["X-Key"] == placeholder(SECRET)
    assert "only signs" in notices(kernel)


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (KEY, f"Make {ID} a secret"),
        ({"SecretAccessKey": KEY}, "export-credentials"),
        ({"AccessKeyId": "a\r\nb: c", "SecretAccessKey": KEY}, "export-credentials"),
        ({"AccessKeyId": "a", "SecretAccessKey": KEY, "Expiration": "soon"}, "an Expiration such"),
        ({"AccessKeyId": "a", "SecretAccessKey": KEY, "Expiration": "2020-01-01"}, "expired"),
    ],
)
def test_keys_that_cannot_sign_are_explained_and_not_shown(start_with, world, value, why):
    kernel = start_with(**{SECRET: value})

    reply = send_signed(kernel, "https://allowed.test/")

    assert (reply.status_code, world.allowed.requests) == (502, [])
    assert why in notices(kernel) and KEY not in notices(kernel) + reply.text


def test_a_host_without_botocore_names_the_extra(kernel, monkeypatch):
    aws_signing.load_botocore.cache_clear()
    monkeypatch.setitem(sys.modules, "botocore.auth", None)

    assert "space-kernels[aws]" in send_signed(kernel, "https://allowed.test/").text


def test_keys_that_expire_are_fetched_again_in_time(start_with, world, tmp_path, monkeypatch):
    kernel, began = start_with({"command": "cat keys", "sign": "aws"}), time.time()

    def offer(name, minute):
        expiry = datetime.datetime.fromtimestamp(began + 60 * minute, datetime.UTC).isoformat()
        keys = {"AccessKeyId": "id", "SecretAccessKey": KEY, "SessionToken": name}
        (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": expiry}))

    def token_at(minute):
        monkeypatch.setattr(time, "time", lambda: began + 60 * minute)
        is_sent = send_signed(kernel, "https://allowed.test/").ok
        return is_sent and world.allowed.requests[-1].headers["X-Amz-Security-Token"]

    offer("first", 60)
    assert token_at(0) == "first"
    offer("second", 120)
    assert (token_at(54), token_at(56)) == ("first", "second")
    (tmp_path / "keys").unlink()
    assert (token_at(116), token_at(121)) == ("second", False)
    assert "its command failed" in notices(kernel)
