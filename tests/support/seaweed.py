"""A real S3 server on loopback, which checks signatures and gives session tokens, and its gate."""

import base64
import contextlib
import json
import operator
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from space_kernels.base.text import file_tail
from tests.support.notebook import PATIENCE

BUCKET = "kernels"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "tester-secret"}
_PARTS = ("master", "volume", "filer", "s3")
_LISTENERS = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
# The first write makes the bucket. The second waits out the server's 15 s of warming up.
_FIRST_WRITES = """
import os, sys
from datetime import timedelta
from obstore.store import S3Store
store = S3Store(
    sys.argv[1],
    endpoint=sys.argv[2],
    access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
    secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
    client_options={"allow_http": True, "timeout": "500s"},
    retry_config={
        "max_retries": 5000,
        "retry_timeout": timedelta(seconds=500),
        "backoff": {"max_backoff": timedelta(seconds=0.2)},
    },
)
for name in ("first", "second"):
    store.put(name, b"1")
"""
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


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Seaweed(contextlib.ExitStack):
    """`call` runs a function in the network namespace that the server is to be in."""

    def __init__(self, folder, call=operator.call, more=()):
        super().__init__()
        self.call, self.log = call, folder / "log"
        weed = shutil.which("weed") or Path(sys.executable).with_name("weed")
        ports = dict(zip(_LISTENERS, call(_free_ports, len(_LISTENERS)), strict=True))
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        keys = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=True))
        identity = {"name": "tester", "credentials": [keys], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (folder / "roles.json").write_text(json.dumps(_ROLES))
        options = dict(more) | ports
        options |= {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "s3.config": "s3.json",
            "s3.iam.config": "roles.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.max": 30,
            "volume.minFreeSpace": "100MiB",
        }
        command = [weed, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
        env = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with self.log.open("wb") as log:
            self._server = call(
                subprocess.Popen, command, cwd=folder, env=env, stdout=log, stderr=log
            )
        for part in _PARTS:  # it makes these whatever it is told
            path = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            self.callback(path.unlink, missing_ok=True)
        self.callback(self._server.wait)
        self.callback(self._server.kill)
        try:
            self._await_writes()
        except BaseException:
            self.close()
            raise

    def _await_writes(self):
        """In a process of its own, since the library's threads stay in one namespace."""
        command = [sys.executable, "-c", _FIRST_WRITES, BUCKET, self.endpoint]
        options = {"env": CREDENTIALS, "capture_output": True, "timeout": PATIENCE}
        done = self.call(subprocess.run, command, **options)
        assert not done.returncode, done.stderr.decode() + file_tail(self.log)

    def direct(self, service, operation, **arguments):
        """A call with the real keys, past any proxy."""
        import boto3  # here, since it takes seconds in the KVM test host
        from botocore.config import Config

        def call():
            client = boto3.Session(*CREDENTIALS.values(), region_name="us-east-1").client(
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

    def gate(self):
        return self.enter_context(contextlib.closing(self.call(Gate, self.port)))


class Gate:
    """Passes connections on to the server, while it is open."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_open, self.carried = True, 0
        self._sockets, self._trap = set(), None
        self._traffic = threading.Condition()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(("127.0.0.1", self._port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(client)
            back = threading.Thread(target=self._carry, args=[server, client], daemon=True)
            back.start()
            self._carry(client, server)
            back.join()
            self._sockets.discard(client)

    def _carry(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**18)) and self._count(len(data)):
                target.sendall(data)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _count(self, size):
        with self._traffic:
            self.carried += size * self.is_open
            if self._trap and self.carried >= self._trap[0]:
                (_, action), self._trap = self._trap, None
                action()
            self._traffic.notify_all()
            return self.is_open

    def after(self, size, action):
        """Calls `action` once that many more bytes have passed."""
        self._trap = self.carried + size, action

    def until(self, condition):
        """Tries the condition again whenever there has been traffic."""
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert time.monotonic() < deadline
            with self._traffic:
                self._traffic.wait(1)
        return result

    def cut(self):
        self.is_open = False

    def mend(self):
        self.is_open = True

    def close(self):
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()
