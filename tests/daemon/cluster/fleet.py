"""Daemons with separate state, which share only a key and a bucket."""

import contextlib
import json
import os
import secrets
import shutil
from pathlib import Path

from space_kernels.base import files
from space_kernels.base.paths import SYSTEM_VARIABLE, Paths
from tests.support import system
from tests.support.host import Host
from tests.support.notebook import Frontend
from tests.support.seaweed import BUCKET, CREDENTIALS

CONFIG = """
vmm = "{lane}"
[snapshots]
store = "s3://{bucket}/{prefix}"
endpoint = "{endpoint}"
key = "file:shared.key"
lease = "{lease}s"
"""
NETWORK = 'allow = ["allowed.test"]\nsecrets.TOKEN = { hosts = ["allowed.test"] }\n'


class Member(Host):
    PROFILES = f"[profiles.small]\n{system.SHAPE}{NETWORK}"

    def __init__(self, fleet, name):
        super().__init__("process", fleet.world)  # which leaves the data folder empty
        self.lane, self.name, self.gate = fleet.lane, name, fleet.seaweed.gate()
        self.variables |= CREDENTIALS | {"SPACE_KERNELS_HOST": name}
        (self.home / "shared.key").write_text(fleet.key)
        config = CONFIG.format(**vars(fleet), bucket=BUCKET, endpoint=self.gate.endpoint)
        self.paths.config_file.write_text(config + self.PROFILES + fleet.world.network_toml)

    def give_image_of(self, host):
        """With the template too, which saves a boot."""
        for name in ("images", "templates", "authority"):
            shutil.copytree(
                host.paths.data / name,
                self.paths.data / name,
                symlinks=True,
                ignore=shutil.ignore_patterns("*lock"),
                copy_function=lambda source, target: files.link_or_copy(Path(source), Path(target)),
            )

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()

    def listed(self):
        return {each["id"]: each for each in self.client.call("list")}

    @contextlib.contextmanager
    def _leasing(self, call, **arguments):
        with contextlib.closing(self.client.open(call, **arguments)) as lease:
            connection = lease.result()["connection"]
            with contextlib.closing(Frontend(connection)) as frontend:
                frontend.id = arguments["kernel"]
                yield frontend

    def start(self, cwd):
        launch = {"cwd": os.fspath(cwd), "env": {}, "private": [], "environments": []}
        names = {"kernel": secrets.token_hex(8), "key": secrets.token_hex(8), "profile": "small"}
        return self._leasing("start", **names, launch=launch, lasting=True)

    def attach(self, kernel):
        return self._leasing("attach", kernel=kernel)

    def connect(self, kernel):
        """A client that holds no lease."""
        file = Path(self.client.call("connect", kernel=kernel))
        return contextlib.closing(Frontend(json.loads(file.read_text())))

    def close(self):
        self.gate.mend()
        if self.daemon and self.daemon.poll() is not None:
            self.start_daemon()
        self.stop_daemon()
        log = self.paths.log.read_text()
        print(f"The log of {self.name}:\n{log}")
        shutil.rmtree(self.home)
        assert "Traceback" not in log


class SystemMember(Member):
    PROFILES, paths_under = system.PROFILES, Paths.for_system

    def __init__(self, fleet, name):
        super().__init__(fleet, name)
        self.home.chmod(0o711)
        self.variables[SYSTEM_VARIABLE] = "1"
        self.users_kernels = contextlib.ExitStack()

    def close(self):
        self.users_kernels.close()
        super().close()


class Fleet(contextlib.ExitStack):
    """`a` has the image of `host`. A `bare` b has none, and another certificate authority."""

    def __init__(self, host, seaweed, prefix, lease, kind, bare):
        super().__init__()
        self.lane, self.world, self.seaweed, self.lease = host.lane, host.world, seaweed, lease
        self.prefix, self.key = prefix, "ab" * 32
        host.client.call("prepare", profile="small")
        self.a, self.b = (self.enter_context(contextlib.closing(kind(self, n))) for n in "ab")
        for member in [self.a] if bare else [self.a, self.b]:
            member.give_image_of(host)
        self.a.start_daemon()
        self.b.start_daemon()
