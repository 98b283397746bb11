"""Each way to use a secret, with real clients in a real guest that must never hold its value."""

import base64
import contextlib
import hashlib
import hmac
import json
import mmap
import subprocess

import pytest

from space_kernels.base.files import data_extents
from space_kernels.snapshots.keys import open_key
from space_kernels.snapshots.store import Store
from space_kernels.vmm.base import DISK, MEMORY, STATE
from space_kernels.vmm.memory_file import MemoryFile
from tests.egress.s3 import HOST, S3, SETTINGS
from tests.support import libraries
from tests.support.host import SMALL
from tests.support.notebook import Notebook
from tests.support.seaweed import BUCKET

pytestmark = pytest.mark.vm

SIGNER = "AWS_SECRET_ACCESS_KEY"
PROFILE = f"""
[profiles.trusted]
{SMALL}
pool = 0
checkpoint_every = "off"
allow = ["allowed.test", "{HOST}", "forbidden.test"]
secrets.TOKEN = {{ hosts = ["allowed.test"] }}
secrets.KEY = {{ hosts = ["allowed.test"], places = ["query", "form", "json"] }}
secrets.{SIGNER} = {{ hosts = ["allowed.test", "{HOST}"], sign = "aws" }}
"""
# What the guest is told goes to its disk, and stays in its memory.
GUEST = f"""
import json, os, ssl, subprocess, urllib.request
os.environ.update({SETTINGS})
TOKEN, KEY, heard, trust = os.environ["TOKEN"], os.environ["KEY"], [], ssl.create_default_context()

def keep(text):
    heard.append(text)
    with open("/var/tmp/heard", "a") as file:
        file.write(KEY + text)
    return text

def fetch(url, data=None, headers={{}}):
    try:
        request = urllib.request.Request(url, data and data.encode(), headers)
        reply = urllib.request.urlopen(request, context=trust)
    except urllib.error.HTTPError as error:
        reply = error
    return keep(f"{{reply.status}} {{reply.headers}}{{reply.read().decode()}}")

def signed(url, body):
    login = os.environ["AWS_ACCESS_KEY_ID"] + ":" + os.environ["{SIGNER}"]
    command = ["curl", "-si", "--aws-sigv4", "aws:amz:eu-west-1:sqs", "-u", login, "-d", body, url]
    return keep(subprocess.check_output(command, text=True))
"""
# No escape changes it, so it shows in the value however that is spelt.
MARK = "s3cr3t-"


@pytest.fixture(scope="module")
def guest(host, tmp_path_factory):
    with (
        host.also(PROFILE),
        contextlib.closing(Notebook("trusted", cwd=str(tmp_path_factory.mktemp("w")))) as guest,
    ):
        guest.run("%xmode Minimal")  # a full traceback takes many seconds under emulation
        guest.run(GUEST)
        yield guest
    for name in host.client.call("secret_list"):
        host.client.call("secret_remove", name=name)


@pytest.fixture
def world(host):
    host.world.clear()
    return host.world


def store(host, name, value):
    text = value if isinstance(value, str) else json.dumps(value)
    host.client.call("secret_set", name=name, value=text.encode().hex())


def assert_nowhere(host, guest, *values):
    """The placeholder is the control: a search that misses it proves nothing."""
    control = guest.value("KEY", "keep(''); os.sync()")
    snapshot = host.do("checkpoint", guest)["id"]
    opened = Store(host.home / "store", open_key("file:snapshot.key", host.home))
    for part, expected in {MEMORY: {control}, DISK: {control}, STATE: set()}.items():
        with contextlib.closing(MemoryFile()) as file:
            opened.restore(snapshot, part, file.path)
            assert _found(file.fd, [*expected, *values]) == expected, part
    kept = f"{opened.meta(snapshot)} {host.do('egress_decisions', guest)}"
    assert "allowed.test" in kept and not [value for value in values if value in kept]
    search = ["grep", "-rlF", "-D", "skip", *(f"-e{value}" for value in values)]
    places = [host.paths.log, host.paths.records, host.home / "store"]
    assert subprocess.run([*search, *places], check=False).returncode == 1


def _found(fd, texts):
    with mmap.mmap(fd, 0) as data:
        spans = list(data_extents(fd))
        return {t for t in texts if any(data.find(t.encode(), *span) >= 0 for span in spans)}


def signature_of(request, key):
    """As AWS describes it, since `make test` gives the KVM test host no SeaweedFS."""
    parts = dict(
        each.rstrip(",").split("=") for each in request.headers["Authorization"].split()[1:]
    )
    names, scope = parts["SignedHeaders"], parts["Credential"].partition("/")[2]
    fields = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = f"{request.method}\n{request.path}\n\n{fields}\n{names}\n{_digest(request.body)}"
    text = (
        f"AWS4-HMAC-SHA256\n{request.headers['X-Amz-Date']}\n{scope}\n{_digest(canonical.encode())}"
    )
    key = f"AWS4{key}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def _digest(data):
    return hashlib.sha256(data).hexdigest()


def test_secrets_fill_each_place_sign_and_rotate_but_are_never_held(host, guest, world):
    first, second, key = f"{MARK}first-01234", f"{MARK}second-98765", f'a/+ &"é{MARK}key'
    assert host.cli("secret", "set", "TOKEN", input=f"\ufeff{first}\r\n").returncode == 0
    store(host, "KEY", key)
    keys = {name: MARK + name for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")}
    store(host, SIGNER, keys)

    bearer = "headers={'Authorization': 'Bearer ' + TOKEN}"
    assert "Bearer ***" in guest.value(f"fetch('https://allowed.test/echo/gzip', {bearer})")
    assert world.allowed.requests[-1].headers["Authorization"] == f"Bearer {first}"

    store(host, "TOKEN", second)
    # Under emulation, git takes longer to load every authority than a handshake may last.
    ours = "/usr/local/share/ca-certificates"
    trust = f"GIT_SSL_CAPATH={ours} GIT_SSL_CAINFO={ours}/space-kernels.crt"
    guest.run(f"!{trust} git ls-remote https://me:$TOKEN@allowed.test/repo.git")
    login = world.allowed.requests[-1].headers["Authorization"].removeprefix("Basic ")
    assert base64.b64decode(login) == f"me:{second}".encode()

    world.clear()
    used = guest.run("""if True:
        url = "https://allowed.test/parsed"
        fetch(f"{url}?key={KEY}"), fetch(url, f"key={KEY}")
        fetch(url, json.dumps({"key": KEY}), {"Content-Type": "application/json"})
    """)
    assert [each.values for each in world.allowed.requests] == [{"key": key}] * 3
    assert used.stderr == ""

    assert "Credential=***" in guest.value("signed('https://allowed.test/echo', 'Action=Send')")
    seen = world.allowed.requests[-1]
    signature = signature_of(seen, keys["SecretAccessKey"])
    assert seen.headers["Authorization"].endswith(f"x-amz-security-token, Signature={signature}")
    assert seen.headers["X-Amz-Security-Token"] == keys["SessionToken"]

    guest.run(f"fetch('https://allowed.test/moved?to=forbidden.test&key=' + KEY, {bearer})")
    asked, led_to = world.allowed.requests[-1], world.forbidden.requests[-1]
    assert MARK in asked.path and MARK in asked.headers["Authorization"]
    assert led_to.values["key"] == guest.value("KEY") and MARK not in str(led_to.headers)

    assert_nowhere(host, guest, MARK, login, signature)


@pytest.mark.slow("firecracker")
def test_the_notebook_says_why_a_placeholder_was_not_replaced(guest, world):
    told = guest.run(
        "fetch('https://allowed.test/?key=' + TOKEN); fetch('http://allowed.test/?key=' + KEY)"
    ).stderr

    assert 'set profiles.trusted.secrets.TOKEN.places = ["header", "query"]' in told
    assert "only over HTTPS" in told
    assert ["space-secret-" in each.path for each in world.allowed.requests] == [True, True]


@pytest.mark.slow("firecracker")
def test_the_notebook_says_why_a_body_past_the_limit_was_refused(guest, world):
    told = guest.run("print(fetch('https://allowed.test/', 'a', {'Content-Length': 10**9}))")

    assert told.stdout.startswith("413")
    assert "over 8 MiB" in told.stderr and "to put KEY in a form" in told.stderr
    assert world.allowed.connections == []


@pytest.mark.lanes("process")
def test_a_presigned_url_gets_a_notice_only_if_the_host_holds_its_key(host, start):
    profile = f"""
        [profiles.named]
        pool = 0
        env.AWS_ACCESS_KEY_ID = "OURS"
        secrets.{SIGNER} = {{ hosts = ["allowed.test"], sign = "aws" }}
    """
    with host.also(profile):
        notebook = start("named")
        told = [notebook.run(f"'?X-Amz-Credential={id}%2F'").stderr for id in ("OTHERS", "OURS")]

    assert ["presigned URL" in text for text in told] == [False, True]


@pytest.fixture
def s3(host, guest, tmp_path):
    """The guest imports its clients while the server warms up."""
    libraries.install()
    assert host.cli("share", guest.id, libraries.SITE).returncode == 0
    importing = guest.submit(f"{libraries.ON_PATH}; import boto3, botocore.config, io")
    with S3(host.world, tmp_path) as server:
        assert not guest.finish(importing).error
        yield server


@pytest.mark.slow("firecracker")
def test_boto3_s3fs_and_pandas_work_with_keys_that_are_never_held(host, guest, s3):
    first, second = s3.session(), s3.session()
    store(host, SIGNER, first)

    used = guest.run(f"""if True:
        BUCKET, data = {BUCKET!r}, bytes(range(256)) * 33_000
        config = botocore.config.Config(signature_version="s3v4", retries={{"max_attempts": 1}})
        client = boto3.client("s3", config=config)
        client.upload_fileobj(io.BytesIO(data), BUCKET, "in parts")
        tail = client.get_object(Bucket=BUCKET, Key="in parts", Range="bytes=-2")["Body"].read()
    """)
    stored = s3.direct("s3", "get_object", Bucket=BUCKET, Key="in parts")
    assert stored["ETag"].endswith('-2"') and stored["Body"] == bytes(range(256)) * 33_000
    assert (used.stderr, guest.value("tail")) == ("", b"\xfe\xff")

    link = "client.generate_presigned_url('get_object', {'Bucket': BUCKET, 'Key': 'first'})"
    assert "does not work outside this kernel" in guest.run(f"print(link := {link})").stderr
    assert guest.value("fetch(link)[:3], fetch(link.partition('?')[0])[:3]") == ("200", "403")

    store(host, SIGNER, first | {"SecretAccessKey": "wrong"})
    assert guest.value("fetch(link)[:3]") == "403"
    store(host, SIGNER, first | {"Expiration": "2020-01-01"})
    late = guest.attempt("client.list_buckets()")
    assert late.error == "ClientError" and f"{SIGNER} expired" in late.stderr
    store(host, SIGNER, second)

    used = guest.run("""if True:
        del client, data  # the guest is small
        import pandas as pd, s3fs
        table, path = pd.DataFrame({"n": range(100)}), f"s3://{BUCKET}/year=2024/table.parquet"
        files = s3fs.S3FileSystem()
        files.pipe(path, table.to_parquet())
        table.to_parquet(f"s3://{BUCKET}/by-arrow.parquet")
        read = [
            pd.read_parquet(path, columns=["n"]),
            pd.read_parquet(f"s3://{BUCKET}/by-arrow.parquet", filesystem=files),
        ]
    """)
    assert (used.stderr, guest.value("[each.equals(table) for each in read]")) == ("", [True] * 2)
    names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
    assert_nowhere(host, guest, *(keys[name][-40:] for keys in (first, second) for name in names))
