"""The proxy's cost beside direct connections. Run it with: python -m tests.bench.proxy

The origin, the client and the gateway are three processes. The client joins the gateway by a veth
pair, so no VM is part of the figures.
"""

import contextlib
import http.client
import json
import resource
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from space_kernels.egress.authority import Authority
from space_kernels.egress.credentials import Credentials
from space_kernels.egress.gateway import Gateway
from space_kernels.egress.policy import Policy
from space_kernels.egress.rules import read_rule
from space_kernels.egress.settings import read_network
from space_kernels.netns.namespaces import Namespaces
from tests.egress.world import Loop, World, plug_in

HOST, PORTS = "allowed.test", {"https": 9443, "http": 9080}
COMMAND = [sys.executable, "-m", "tests.bench.proxy"]
ROOT = Path(__file__).parents[2]
BLOCK = 2**20


def measure(size=10**9, rounds=3):
    """Medians of alternating rounds. `peak_growth_mib` is what the streams add to peak memory."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        world = stack.enter_context(World(folder))
        guest = _start_gateway(stack, world, folder)
        for scheme in PORTS:
            command = [*COMMAND, "serve", scheme, world.allowed.address, folder / "world"]
            origin = world.internet.call(
                subprocess.Popen, command, cwd=ROOT, stdout=subprocess.PIPE
            )
            stack.enter_context(origin)
            stack.callback(origin.kill)
            origin.stdout.readline()

        def compare(scheme, size):
            ends = (world.host, world.ca_file), (guest, folder / "guest.pem")
            runs = [
                float(place.run(*COMMAND, "fetch", scheme, str(size), trust, cwd=ROOT).stdout)
                for _ in range(rounds)
                for place, trust in ends
            ]
            return statistics.median(runs[::2]), statistics.median(runs[1::2])

        direct, proxied = compare("https", 0)
        figures = {"direct_ms": direct * 1e3, "proxied_ms": proxied * 1e3}
        figures["added_ms"] = (proxied - direct) * 1e3
        before = _peak_mib()
        for scheme in PORTS:
            direct, proxied = compare(scheme, size)
            figures[f"{scheme}_direct_mb_s"] = size / direct / 1e6
            figures[f"{scheme}_proxied_mb_s"] = size / proxied / 1e6
            figures[f"{scheme}_ratio"] = direct / proxied
        return figures | {"peak_mib": _peak_mib(), "peak_growth_mib": _peak_mib() - before}


def rows(host, plan):
    if host.lane == "process":  # natively, with a veth in place of the VM
        figures = {
            name: round(value, 2) for name, value in measure(rounds=plan.rounds["proxy"]).items()
        }
        yield {"work": "The egress proxy", **figures}


def _peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _start_gateway(stack, world, folder):
    loop = stack.enter_context(contextlib.closing(Loop(world.host)))
    namespaces = Namespaces()
    stack.callback(lambda: loop.wait(namespaces.close()))
    namespace = stack.enter_context(contextlib.closing(loop.wait(namespaces.create())))
    authority = Authority(folder / "authority")
    (folder / "guest.pem").write_text(authority.certificate_pem)
    # The cap is lifted, or it would be what is measured.
    network = world.network | {"bandwidth": "100GiB"}
    gateway = loop.call(
        Gateway,
        namespace,
        policy=Policy([read_rule(f"{HOST}:{port}", "allow") for port in PORTS.values()]),
        settings=read_network(network, "network", folder),
        authority=authority,
        secrets=Credentials(),
        on_blocked=print,
    )
    stack.callback(lambda: loop.wait(gateway.close()))
    return stack.enter_context(contextlib.closing(plug_in(namespace, folder)))


def serve(scheme, address, authority):
    context, block = Authority(Path(authority)).context(HOST), memoryview(bytes(BLOCK))
    listener = socket.create_server((address, PORTS[scheme]))
    print("ready", flush=True)
    while True:
        client = listener.accept()[0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if scheme == "https":
            client = context.wrap_socket(client, server_side=True)
        with client, contextlib.suppress(OSError):
            while request := client.recv(65536):
                size = int(request.split()[1][1:])
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (size or 2)
                client.sendall(head if size else head + b"ok")
                for start in range(0, size, BLOCK):
                    client.sendall(block[: size - start])


def fetch(scheme, size, trust):
    """Prints the seconds for one stream, or for a typical small request if the size is 0."""
    connection = http.client.HTTPConnection(HOST, PORTS[scheme])
    if scheme == "https":
        context = ssl.create_default_context(cafile=trust)
        connection = http.client.HTTPSConnection(HOST, PORTS[scheme], context=context)
    buffer = bytearray(BLOCK)

    def timed(size):
        start, received = time.perf_counter(), 0
        connection.request("GET", f"/{size}")
        response = connection.getresponse()
        while count := response.readinto(buffer):
            received += count
        assert (response.status, received) == (200, size or 2)
        return time.perf_counter() - start

    timed(0)
    print(statistics.median(timed(int(size)) for _ in range(1 if int(size) else 500)))


if __name__ == "__main__":
    if sys.argv[1:]:
        {"serve": serve, "fetch": fetch}[sys.argv[1]](*sys.argv[2:])
    else:
        print(json.dumps({name: round(value, 2) for name, value in measure().items()}, indent=2))
