"""SeaweedFS in the test world, over HTTPS."""

import subprocess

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


class S3(Seaweed):
    def __init__(self, world, folder):
        authority, (name, port) = world.folder / "world/authority.pem", HOST.split(":")
        command = ["openssl", "req", "-x509", "-CA", authority, "-CAkey", authority, "-noenc"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", "/CN=s3"]
        command += ["-addext", f"subjectAltName=DNS:{name}", "-keyout", "key", "-out", "cert"]
        command += ["-addext", "basicConstraints=critical,CA:FALSE"]  # or Python 3.13 refuses it
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        more = {"s3.key.file": "key", "s3.cert.file": "cert"}
        # Every address of the world's own namespace.
        more |= {"s3.ip.bind": "0.0.0.0", "s3.port.https": port}
        super().__init__(folder, world.internet.call, more)
