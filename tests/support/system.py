"""A system daemon of a test's own, and users who call it with their own uids."""

import contextlib
import ctypes
import json
import os
import pwd
import secrets
import shutil
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil

from space_kernels.base import files
from space_kernels.base.paths import SYSTEM_VARIABLE, Paths
from space_kernels.client.daemon import SOCKET_VARIABLE, Client
from space_kernels.provisioner import launch_request
from tests.support.events import wait_for_exit
from tests.support.host import SMALL, Host, running_host
from tests.support.notebook import Frontend

SYS_SETRESUID = 117
# The daemon warms every profile when it starts, so they all have the one shape.
SHAPE = SMALL + 'pool = 0\ncheckpoint_every = "off"\n'
PROFILES = f"""
[profiles.python]
{SHAPE}
[profiles.python-pip]
{SHAPE}
[profiles.small]
{SHAPE}
workspace = "none"
"""


def as_uid(uid, work):
    """Credentials belong to a thread. Only libc's wrappers make them the whole process's."""

    def run():
        assert ctypes.CDLL(None).syscall(SYS_SETRESUID, uid, uid, 0) == 0
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class UsersKernel(Frontend):
    def __init__(self, user, kernel_id, attachment):
        self.user, self.id, self.attachment = user, kernel_id, attachment
        try:
            self.connection = attachment.result()["connection"]
        except BaseException:
            attachment.close()
            raise
        super().__init__(self.connection)

    def do(self, call, **arguments):
        return self.user.call(call, kernel=self.id, **arguments)

    @property
    def state(self):
        return self.do("describe")["state"]

    def close(self):
        super().close()
        self.attachment.close()


class User(Client):
    """Only its connections to the daemon are made under the account's uid."""

    def __init__(self, host, account, token=""):
        self.uid = account if isinstance(account, int) else pwd.getpwnam(account).pw_uid
        self.variables = {
            SOCKET_VARIABLE: str(host.paths.public_socket),
            SYSTEM_VARIABLE: "",
            "SPACE_KERNELS_HOME": str(host.home / f"home-{self.uid}"),
            "JUPYTERHUB_API_TOKEN": token,
        }
        with mock.patch.dict(os.environ, self.variables):
            super().__init__()
        self.file_server = None  # it would have this process's uid
        self._kernels = host.users_kernels

    def _connect(self):
        return as_uid(self.uid, super()._connect)

    def can_connect(self, path):
        with socket.socket(socket.AF_UNIX) as connection:
            return as_uid(self.uid, lambda: connection.connect_ex(str(path))) == 0

    def _attachment(self, call, kernel, **arguments):
        attachment = self.open(call, kernel=kernel, **arguments)
        return self._kernels.enter_context(
            contextlib.closing(UsersKernel(self, kernel, attachment))
        )

    def start(self, profile="small", cwd="/", kernel=None, env=(), **options):
        launch, key = launch_request(self, cwd, dict(env)), secrets.token_hex(16)
        kernel = kernel or str(uuid.uuid4())
        return self._attachment("start", kernel, key=key, profile=profile, launch=launch, **options)

    def attach(self, kernel):
        return self._attachment("attach", kernel)


class SystemHost(Host):
    """`client` and `cli` are the admin's."""

    paths_under = Paths.for_system

    def __init__(self, lane, world=None):
        super().__init__(lane, world)
        self.home.chmod(0o711)
        self.variables[SYSTEM_VARIABLE] = "1"
        self.users_kernels = contextlib.ExitStack()

    def cached_data(self):
        """Its own, begun with the templates that the lane has already built."""
        lanes = super().cached_data()
        own = lanes.with_name(f"{lanes.name}-system")
        if not own.exists():
            for name in ("authority", "templates"):
                if (lanes / name).exists():
                    shutil.copytree(lanes / name, own / name, copy_function=_link_or_copy)
        return own

    def user(self, account, token=""):
        """Every Linux has the accounts `daemon` and `bin`."""
        return User(self, account, token)

    def audit_log(self):
        return list(map(json.loads, (self.paths.state / "audit.log").read_text().splitlines()))

    def stop_kernels(self):
        self.users_kernels.close()
        for kernel in self.client.call("list") if self.client.is_running() else ():
            self.client.call("release", kernel=kernel["id"])

    def close(self):
        self.stop_kernels()
        super().close()


def file_servers(system):
    return [
        each
        for each in psutil.process_iter(["cmdline", "environ"])
        if "space_kernels.fileserver.main" in (each.info["cmdline"] or ())
        and (each.info["environ"] or {}).get(SOCKET_VARIABLE) == str(system.paths.public_socket)
    ]


def kill_file_servers(system):
    for file_server in file_servers(system):
        file_server.kill()
        wait_for_exit(file_server.pid)


def _link_or_copy(source, target):
    files.link_or_copy(Path(source), Path(target))


def running_system(lane, profiles=PROFILES):
    return running_host(lane, profiles, SystemHost)
