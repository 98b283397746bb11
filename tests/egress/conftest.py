import contextlib
import http.client
import os
import socket
import ssl
from unittest import mock

import pytest

from space_kernels.egress.authority import Authority, trust_variables
from space_kernels.egress.credentials import Credentials
from space_kernels.egress.gateway import Gateway
from space_kernels.egress.policy import Policy
from space_kernels.egress.rules import read_rule
from space_kernels.egress.secrets import placeholders, read_secrets
from space_kernels.egress.settings import read_network
from space_kernels.netns.namespaces import Namespaces
from tests.egress.world import Loop, World, plug_in

PATIENCE = 20


@pytest.fixture(scope="session")
def shared_world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("world")) as world:
        world.loop = world.enter_context(contextlib.closing(Loop(world.host)))
        world.namespaces = Namespaces()
        world.callback(lambda: world.loop.wait(world.namespaces.close()))
        yield world


@pytest.fixture
def world(shared_world):
    shared_world.clear()
    with mock.patch.dict(os.environ, shared_world.environment(), clear=True):
        yield shared_world


class Kernel(contextlib.ExitStack):
    """A gateway, and a guest without a VM behind it."""

    def __init__(self, world, folder, allow, deny=(), network=(), secrets=(), store=None, **more):
        super().__init__()
        self.world, self.notices = world, []
        authority = Authority(world.folder / "authority")
        self.bundle = folder / "bundle.pem"
        self.bundle.write_text(authority.certificate_pem)
        self.secrets = read_secrets(dict(secrets), "secrets", folder)
        self.placeholders = placeholders(self.secrets)
        namespace = world.loop.wait(world.namespaces.create())
        self.callback(namespace.close)
        self.gateway = world.loop.call(
            Gateway,
            namespace,
            policy=Policy(*([read_rule(rule, "rule") for rule in each] for each in (allow, deny))),
            settings=read_network(world.network | dict(network), "network", folder),
            authority=authority,
            secrets=Credentials(lambda: self.secrets, store and (lambda: store)),
            on_blocked=lambda d: self.notices.append((f"{d.what} ({d.reason})", d.remedy)),
            **more,
        )
        self.callback(lambda: world.loop.wait(self.gateway.close()))
        self.guest = self.enter_context(contextlib.closing(plug_in(namespace, folder)))

    def change(self, how, rule):
        policy = getattr(self.gateway.policy, how)(read_rule(rule, "rule"))
        self.world.loop.call(setattr, self.gateway, "policy", policy)

    def resolve(self, name):
        return self.guest.call(socket.gethostbyname, name)

    def connect(self, host, port, *, sni=None, trust=None):
        sock = self.guest.call(socket.create_connection, (host, port), PATIENCE)
        if sni:
            context = ssl.create_default_context(cafile=trust or self.bundle)
            context.verify_flags |= ssl.VERIFY_X509_STRICT
            sock = context.wrap_socket(sock, server_hostname=sni)
        return self.enter_context(sock)

    def http(self, host, port=443, *, at=None):
        connection = http.client.HTTPConnection(host, port)
        connection.sock = self.connect(at or host, port, sni=port % 1000 == 443 and host)
        return connection

    def fetch(self, host, path="/", *, port=443, at=None, method="GET", **keywords):
        connection = self.http(host, port, at=at)
        connection.request(method, path, **keywords)
        with connection.getresponse() as response:
            response.body = response.read()
        return response

    def reaches(self, host, port=443, **keywords):
        try:
            return self.fetch(host, port=port, **keywords).status == 200
        except (ConnectionError, socket.gaierror, ssl.SSLError):
            return False

    def run(self, *command, env=(), **keywords):
        variables = trust_variables(str(self.bundle)) | self.placeholders | dict(env)
        return self.guest.run(*command, env=self.world.environment() | variables, **keywords)


@pytest.fixture
def start(world, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *allow, **more: stack.enter_context(Kernel(world, tmp_path, allow, **more))
