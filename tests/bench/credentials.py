"""What signing an upload and searching a reply cost, in the arrangement of proxy.py."""

import http.client
import json
import os
import ssl
import statistics
import sys
import tempfile
import time
from pathlib import Path

from space_kernels.egress import aws_signing
from space_kernels.egress.secrets import placeholders, read_secrets
from tests.bench import proxy
from tests.bench.measure import in_turns
from tests.bench.proxy import BLOCK, HOST, PORTS, ROOT
from tests.egress.s3 import SETTINGS

COMMAND = [sys.executable, "-m", "tests.bench.credentials"]
SIZE, ORIGIN = 10**9, f"{HOST}:{PORTS['https']}"
KEYS = {"AWS_ACCESS_KEY_ID": "ASIAMADEUPMADEUP0000", "AWS_SECRET_ACCESS_KEY": "made/up+" * 5}
SIGNER = {"AWS_SECRET_ACCESS_KEY": {"hosts": ORIGIN, "file": "keys", "sign": "aws"}}
TOKEN = {"TOKEN": {"hosts": ORIGIN, "file": "token"}}
# Each row's secrets, its client, and the least share of direct speed that it should have.
WORK = {
    "A signed upload of 1 GB by boto3": (SIGNER, [*COMMAND, "boto3"], 0.5),
    "The same by a client that computes no checksum": (SIGNER, [*COMMAND, "bare"], 0.5),
    "A reply of 1 GB that is searched for a token": (
        TOKEN,
        [*proxy.COMMAND, "fetch", "https", str(SIZE)],
        None,
    ),
}


def measure(work, rounds):
    table, command, target = WORK[work]
    with tempfile.TemporaryDirectory() as name:
        folder, (key_id, key) = Path(name), KEYS.values()
        keys = {"AccessKeyId": key_id, "SecretAccessKey": key, "SessionToken": "token/" * 100}
        (folder / "keys").write_text(json.dumps(keys))
        (folder / "token").write_text("sk-Zm9yIHRoZSBiZW5jaG1hcmsgb25seSwgbWFkZSB1cA")
        secrets = read_secrets(table, "secrets", folder)
        with proxy.between_origins(secrets) as (direct, proxied):

            def run(place, trust, variables):
                env = SETTINGS | variables
                return float(place.run(*command, trust, cwd=ROOT, env=env).stdout)

            sides = lambda: run(*direct, KEYS), lambda: run(*proxied, placeholders(secrets))
            load, before = os.getloadavg()[0], proxy.restart_peak()
            plain, ours = map(statistics.median, in_turns(rounds, *sides, warm_up=0))
    row = {
        "work": work,
        "direct_mb_s": round(SIZE / plain / 1e6),
        "proxied_mb_s": round(SIZE / ours / 1e6),
        "of_direct": round(plain / ours, 2),
        "peak_growth_mib": round(proxy.peak_mib() - before, 1),
        "load": round(load, 1),
    }
    return row | (
        {f"at_least_{target}": "met" if plain / ours >= target else "missed"} if target else {}
    )


def rows(host, plan):
    if host.lane == "process":
        aws_signing.load_botocore()  # its code is no part of what a transfer holds
        yield from (measure(work, plan.rounds["credentials"]) for work in WORK)


def boto3_client(trust):
    """With its defaults: a body in chunks, and a CRC32 after them."""
    import boto3

    client = boto3.client("s3", endpoint_url=f"https://{ORIGIN}", verify=trust)
    return lambda file: client.put_object(Bucket="bucket", Key="key", Body=file)["ETag"]


def bare_client(trust):
    """It does little but send, so it shows the proxy at its worst."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    context = ssl.create_default_context(cafile=trust)
    connection = http.client.HTTPSConnection(ORIGIN, context=context, blocksize=BLOCK)

    def put(file):
        headers = {"X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"}
        request = AWSRequest("PUT", f"https://{ORIGIN}/bucket/key", headers)
        SigV4Auth(Credentials(*map(os.getenv, KEYS)), "s3", "us-east-1").add_auth(request)
        length = {"Content-Length": os.fstat(file.fileno()).st_size}
        connection.request("PUT", "/bucket/key", file, dict(request.headers) | length)
        with connection.getresponse() as reply:
            return reply.getheader("ETag")

    return put


def upload(client, trust):
    """Prints the seconds for one upload of a sparse file."""
    put = {"boto3": boto3_client, "bare": bare_client}[client](trust)
    for size in (1, SIZE):
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            start = time.perf_counter()
            signer, received = put(file).split()
            seconds = time.perf_counter() - start
        # The real key id comes back masked, and a placeholder would not.
        assert signer in (KEYS["AWS_ACCESS_KEY_ID"], "*" * 20) and int(received) >= size
    print(seconds)


if __name__ == "__main__":
    upload(*sys.argv[1:])
