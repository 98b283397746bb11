"""Egress, from a real guest, in a small internet of the test's own."""

import contextlib
import http.client
import shlex

import pytest

from space_kernels.protocol import calls
from space_kernels.server import models
from tests.egress.servers import INDEX_LOGIN
from tests.support.cli import refusal
from tests.support.host import SMALL
from tests.support.notebook import Notebook, attach

pytestmark = pytest.mark.vm

PROFILE = f"""
[profiles.online]
{SMALL}
pool = 0
checkpoint_every = "off"
allow = [
    "allowed.test", "allowed.test:7", "private.test", "loopback.test", "own.test", "untrusted.test",
    "twin.test methods=GET paths=/open", "allowed.test:8443 pass-through", "*.forbidden.test",
]
deny = ["admin.forbidden.test"]
"""
GUEST = """
import os, socket, ssl, subprocess, urllib.request

def curl(*arguments):
    done = subprocess.run(["curl", "-sf", *arguments], capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else None

def talk(address):
    try:
        with socket.create_connection(address) as peer:
            peer.sendall(b"ping")
            return peer.recv(9) or None
    except OSError:
        return None
"""


@pytest.fixture(scope="module")
def online(host):
    with host.also(PROFILE):
        yield


@pytest.fixture(scope="module")
def shared(online, tmp_path_factory):
    with contextlib.closing(
        Notebook("online", cwd=str(tmp_path_factory.mktemp("net")))
    ) as notebook:
        notebook.run(GUEST)
        yield notebook


@pytest.fixture
def world(host):
    host.world.clear()
    return host.world


@pytest.fixture
def own(online, start):
    notebook = start("online")
    notebook.run(GUEST)
    return notebook


def test_ordinary_clients_need_no_settings(shared, world):
    assert shared.value("curl('https://allowed.test/'), curl('http://allowed.test/')") == (
        "ok",
        "ok",
    )
    assert shared.value("urllib.request.urlopen('https://allowed.test/').read()") == b"ok"
    assert shared.value("talk(('allowed.test', 7))") == b"ping"


def test_a_denied_name_causes_no_query_and_no_connection(shared, world):
    assert shared.value("[curl(f'https://{n}forbidden.test/') for n in ('', 'admin.')]") == [
        None,
        None,
    ]
    assert (world.resolver.requests, world.forbidden.connections) == ([], [])

    assert shared.value("curl('https://allowed.test/')") == "ok"
    assert ("allowed.test", "A") in world.resolver.requests


def test_an_allowed_name_cannot_be_sent_to_another_address_or_carry_another_host(shared, world):
    address = world.forbidden.address
    attempts = [
        f"curl('--resolve', 'allowed.test:443:{address}', 'https://allowed.test/')",
        f"talk(('{address}', 7))",
        "curl('-H', 'Host: forbidden.test', 'https://allowed.test/')",
        "curl('-k', '--connect-to', '::allowed.test:', 'https://forbidden.test/')",
        "curl('http://allowed.test:8080/')",
    ]

    assert shared.value(f"[{', '.join(attempts)}]") == [None] * 5
    assert (world.forbidden.connections, world.allowed.requests) == ([], [])
    assert shared.value("curl('-H', 'Host: allowed.test', 'https://allowed.test/')") == "ok"


def test_an_allowed_name_does_not_lead_to_the_host_or_its_private_network(shared, world):
    names = ("private", "loopback", "own")

    assert shared.value(f"[curl(f'http://{{n}}.test/') for n in {names}]") == [None] * 3
    assert shared.value("talk(('198.19.255.1', 7))") is None
    assert [getattr(world, name).connections for name in names] == [[], [], []]


def test_methods_paths_and_the_servers_certificate_are_checked(shared, world):
    assert shared.value("curl('-d', 'x', 'https://twin.test/open')") is None
    assert shared.value("curl('https://twin.test/closed')") is None
    assert shared.value("curl('-k', 'https://untrusted.test/')") is None
    assert (world.allowed.requests, world.untrusted.requests) == ([], [])
    assert shared.value("curl('https://twin.test/open')") == "ok"


def test_pass_through_shows_the_servers_own_certificate(shared, world):
    shared.run(f"open('/tmp/world.pem', 'w').write({world.ca_file.read_text()!r})")

    assert shared.value("curl('--cacert', '/tmp/world.pem', 'https://allowed.test:8443/')") == "ok"
    assert shared.value("curl('https://allowed.test:8443/')") is None


def test_other_udp_is_refused_at_once(shared, world):
    code = (
        "udp = socket.socket(type=socket.SOCK_DGRAM)\n"
        f"udp.connect(('{world.forbidden.address}', 123)); udp.send(b'x'); udp.recv(1)"
    )

    assert shared.attempt(code).error == "ConnectionRefusedError"


def test_guest_root_gains_nothing_by_changing_its_resolver_address_and_routes(own, world):
    own.run(
        f"open('/etc/resolv.conf', 'w').write('nameserver {world.resolver.address}')\n"
        f"open('/etc/hosts', 'a').write('{world.forbidden.address} twin.test')"
    )
    assert own.value("curl('https://forbidden.test/'), curl('https://twin.test/open')") == (
        None,
        None,
    )
    assert own.value("curl('https://allowed.test/')") == "ok"

    # A route straight to the forbidden server, as if it were on the wire.
    own.run(
        "import fcntl, struct\n"
        "def at(ip): return struct.pack('H2x4s8x', socket.AF_INET, socket.inet_aton(ip))\n"
        "def set_(n, ip): fcntl.ioctl(socket.socket(), n, struct.pack('16s24s', b'eth0', at(ip)))\n"
        "set_(0x8916, '203.0.113.99'); set_(0x891C, '255.255.255.0')"
    )
    assert own.value(f"talk(('{world.forbidden.address}', 7))") is None
    assert world.forbidden.connections == []
    assert {name for name, _ in world.resolver.requests} == {"allowed.test"}


@pytest.mark.slow("firecracker")
def test_the_notebook_shows_the_command_that_allows_it_and_rules_last_through_suspend_and_fork(
    host, start, world
):
    notebook = start("small")
    notebook.run(GUEST)

    blocked = notebook.run("curl('https://allowed.test/')").stderr
    command = shlex.split(blocked.partition("run on the host: space-kernels")[2].splitlines()[0])
    assert world.allowed.connections == []
    assert host.cli(*command).returncode == 0
    notebook.run("cached = socket.gethostbyname('allowed.test')")
    by_cached_address = "curl('--resolve', f'allowed.test:443:{cached}', 'https://allowed.test/')"

    host.do("suspend", notebook)
    with attach(host, *host.do("fork", notebook)) as fork:
        assert (notebook.value(by_cached_address), fork.value(by_cached_address)) == ("ok", "ok")
        assert fork.value("curl('https://forbidden.test/')") is None
    outcomes = [
        line.split()[1] for line in host.cli("egress", "log", notebook.id).stdout.splitlines()
    ]
    assert (outcomes[0], outcomes[-1]) == ("blocked", "allowed")


@pytest.mark.slow("firecracker")
def test_a_denial_cuts_an_open_connection_in_that_kernel_alone(host, own, shared):
    for notebook in (own, shared):
        notebook.run(
            "peer = socket.create_connection(('allowed.test', 7)); peer.send(b'a'); peer.recv(1)"
        )

    host.do("egress_rule", own, rule="allowed.test", allow=False)

    assert own.attempt("peer.recv(1)").error == "ConnectionResetError"
    assert shared.value("(peer.send(b'b'), peer.recv(1))") == (1, b"b")
    assert "The rule cannot be" in refusal(host.cli("egress", "allow", own.id, "no such thing"))


@pytest.mark.slow("firecracker")
def test_a_forwarded_port_reaches_the_guests_loopback_from_the_host_but_not_from_another_kernel(
    host, own, shared, world
):
    own.run(
        "import http.server as h, threading\n"
        "server = h.HTTPServer(('127.0.0.1', 8050), h.SimpleHTTPRequestHandler)\n"
        "threading.Thread(target=server.serve_forever).start()"
    )
    address = host.cli("forward", own.id, "8050").stdout.strip()

    def status():
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", "/")
            return connection.getresponse().status

    assert world.host.call(status) == 200
    port = address.partition(":")[2]
    host.do("egress_rule", shared, rule=f"loopback.test:{port}", allow=True)
    assert shared.value(
        f"curl('http://loopback.test:{port}/'), curl('http://198.19.255.2:8050/')"
    ) == (None, None)
    host.do("suspend", own)
    host.do("resume", own)
    assert world.host.call(status) == 200


@pytest.mark.slow("firecracker")
def test_pip_installs_from_the_hosts_index_and_reaches_nothing_else(start, world):
    notebook = start("python-pip")
    notebook.run(GUEST)

    notebook.run("%pip install --disable-pip-version-check demo")

    assert notebook.value("demo.ANSWER", "import demo") == 42
    assert INDEX_LOGIN.partition(":")[2] not in str(notebook.value("dict(os.environ)"))
    assert notebook.value("curl('-d', 'x', os.environ['PIP_INDEX_URL'] + 'demo/')") is None
    assert notebook.value("curl('https://allowed.test/')") is None
    assert ({each.method for each in world.index.requests}, world.allowed.connections) == (
        {"GET"},
        [],
    )


@pytest.mark.slow("firecracker")
def test_one_command_opens_the_index_to_a_running_kernel_and_to_all_that_comes_of_it(
    host, start, world
):
    notebook, cell = start("small"), "%pip install --retries 0 demo"
    notebook.run(GUEST + "x = 41")
    before = host.do("checkpoint", notebook)["id"]

    blocked = notebook.run(cell).stderr
    command = shlex.split(blocked.partition("run on the host: space-kernels")[2].splitlines()[0])
    (listed,) = models.blocked(host.client.ask(calls.EgressDecisions(notebook.id)))
    assert (listed["rule"], listed["allowable"]) == (command[-1], True)  # for Lab's button
    assert world.index.requests == []
    assert host.cli(*command).returncode == 0
    notebook.run(cell)

    assert notebook.value("x, demo.ANSWER", "import demo") == (41, 42)
    assert models.blocked(host.client.ask(calls.EgressDecisions(notebook.id))) == []
    assert notebook.value("curl('https://allowed.test/')") is None
    settings = notebook.value("open('/etc/xdg/pip/pip.conf').read()")
    assert INDEX_LOGIN.partition(":")[2] not in settings

    page = "curl('https://index.test/private/demo/') is not None"
    has_index = f"open('/etc/xdg/pip/pip.conf').read() == {settings!r} and {page}"
    host.do("suspend", notebook)
    with attach(host, *host.do("fork", notebook, snapshot=before)) as fork:
        assert fork.value(has_index)
    assert notebook.value(has_index)
    notebook.manager.restart_kernel(now=True)
    assert notebook.value(has_index, GUEST)
    host.do("egress_rule", notebook, rule="package index", allow=False)
    assert not notebook.value(page)
