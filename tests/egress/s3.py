"""SeaweedFS in the test world, over HTTPS. It checks every signature, and gives session tokens."""

import base64
import json
import subprocess

import boto3
from botocore.config import Config

from tests.support.seaweed import CREDENTIALS, Seaweed

HOST = "allowed.test:9000"
ENDPOINT = f"https://{HOST}"
KEY_ID, KEY = CREDENTIALS.values()
# No client may go looking for keys or settings of its own.
SETTINGS = {
    "AWS_ENDPOINT_URL": ENDPOINT,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}
ROLE = "arn:aws:iam::role/Analyst"


def _policy(**statement):
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]}


_ROLES = {
    "sts": {
        "tokenDuration": "1h",
        "maxSessionLength": "12h",
        "issuer": "test",
        "signingKey": base64.b64encode(bytes(range(32))).decode(),
    },
    "policies": [{"name": "All", "document": _policy(Action=["s3:*"], Resource=["*"])}],
    "roles": [
        {
            "roleName": "Analyst",
            "roleArn": ROLE,
            "attachedPolicies": ["All"],
            "trustPolicy": _policy(Principal="*", Action=["sts:AssumeRole"]),
        }
    ],
}


class S3(Seaweed):
    def __init__(self, world, folder):
        authority, (name, port) = world.folder / "world/authority.pem", HOST.split(":")
        command = ["openssl", "req", "-x509", "-CA", authority, "-CAkey", authority, "-noenc"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", "/CN=s3"]
        command += ["-addext", f"subjectAltName=DNS:{name}", "-keyout", "key", "-out", "cert"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        (folder / "roles.json").write_text(json.dumps(_ROLES))
        more = {"s3.key.file": "key", "s3.cert.file": "cert", "s3.iam.config": "roles.json"}
        # Every address of the world's own namespace.
        more |= {"s3.ip.bind": "0.0.0.0", "s3.port.https": port}
        super().__init__(folder, world.internet.call, more)

    def direct(self, service, operation, **arguments):
        """A call with the real keys, past the proxy."""

        def call():
            client = boto3.Session(KEY_ID, KEY, region_name="us-east-1").client(
                service, endpoint_url=self.endpoint, config=Config(proxies={})
            )
            reply = getattr(client, operation)(**arguments)
            if "Body" in reply:
                reply["Body"] = reply["Body"].read()
            client.close()
            return reply

        return self.call(call)

    def session(self):
        """New keys with a token, as a `credential_process` gives them."""
        keys = self.direct("sts", "assume_role", RoleArn=ROLE, RoleSessionName="test")[
            "Credentials"
        ]
        return keys | {"Version": 1, "Expiration": keys["Expiration"].isoformat()}
