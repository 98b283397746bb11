"""The proxy's cost beside direct connections. Run it with: python -m tests.bench.proxy

The origin, the client and the gateway are three processes. The client joins the gateway by a veth
pair, so no VM is part of the figures.
"""

import base64
import contextlib
import http.client
import json
import random
import re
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


@contextlib.contextmanager
def between_origins(secrets=()):
    """Gives the place and the trusted authority of a direct client, and of a proxied one."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        world = stack.enter_context(World(folder))
        guest = _start_gateway(stack, world, folder, secrets)
        for scheme in PORTS:
            command = [*COMMAND, "serve", scheme, world.allowed.address, folder / "world"]
            origin = world.internet.call(
                subprocess.Popen, command, cwd=ROOT, stdout=subprocess.PIPE
            )
            stack.enter_context(origin)
            stack.callback(origin.kill)
            origin.stdout.readline()
        yield (world.host, world.ca_file), (guest, folder / "guest.pem")


def measure(size=10**9, rounds=3):
    """Medians of alternating rounds. `peak_growth_mib` is what the streams add to peak memory."""
    with between_origins() as ends:

        def compare(scheme, size):
            runs = [
                float(place.run(*COMMAND, "fetch", scheme, str(size), trust, cwd=ROOT).stdout)
                for _ in range(rounds)
                for place, trust in ends
            ]
            return statistics.median(runs[::2]), statistics.median(runs[1::2])

        direct, proxied = compare("https", 0)
        figures = {"direct_ms": direct * 1e3, "proxied_ms": proxied * 1e3}
        figures["added_ms"] = (proxied - direct) * 1e3
        before = restart_peak()
        for scheme in PORTS:
            direct, proxied = compare(scheme, size)
            figures[f"{scheme}_direct_mb_s"] = size / direct / 1e6
            figures[f"{scheme}_proxied_mb_s"] = size / proxied / 1e6
            figures[f"{scheme}_ratio"] = direct / proxied
        return figures | {"peak_mib": peak_mib(), "peak_growth_mib": peak_mib() - before}


def rows(host, plan):
    if host.lane == "process":  # natively, with a veth in place of the VM
        figures = {
            name: round(value, 2) for name, value in measure(rounds=plan.rounds["proxy"]).items()
        }
        yield {"work": "The egress proxy", **figures}


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def restart_peak():
    """Or an earlier row's peak would hide this one's."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib()


def _start_gateway(stack, world, folder, secrets):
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
        secrets=Credentials(lambda: secrets),
        on_blocked=print,
    )
    stack.callback(lambda: loop.wait(gateway.close()))
    return stack.enter_context(contextlib.closing(plug_in(namespace, folder)))


def serve(scheme, address, authority):
    # Text, in which a search for a secret meets many false starts.
    block = memoryview(base64.b64encode(random.Random(0).randbytes(BLOCK))[:BLOCK])
    context = Authority(Path(authority)).context(HOST)
    listener = socket.create_server((address, PORTS[scheme]))
    print("ready", flush=True)
    while True:
        client = listener.accept()[0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if scheme == "https":
            client = context.wrap_socket(client, server_side=True)
        with client, client.makefile("rb") as reader, contextlib.suppress(OSError):
            while request := reader.readline().split():
                headers = dict(line.split(b": ", 1) for line in iter(reader.readline, b"\r\n"))
                if request[0] == b"PUT":
                    _take(client, reader, headers)
                    continue
                size = int(request[1][1:])
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (size or 2)
                client.sendall(head if size else head + b"ok")
                for start in range(0, size, BLOCK):
                    client.sendall(block[: size - start])


def _take(client, reader, headers):
    """Drops an upload, as a real S3 would be slower than the proxy. The ETag says what came."""
    if b"Expect" in headers:
        client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    buffer, total, chunked = memoryview(bytearray(BLOCK)), 0, b"Transfer-Encoding" in headers
    while True:
        left = size = int(reader.readline(), 16) if chunked else int(headers[b"Content-Length"])
        while left:
            left -= reader.readinto(buffer[:left])
        total += size
        if not (chunked and reader.readline() and size):
            break
    key_id = re.search(rb"Credential=([^/]+)", headers[b"Authorization"])[1]
    client.sendall(b"HTTP/1.1 200 OK\r\nETag: %b %d\r\nContent-Length: 0\r\n\r\n" % (key_id, total))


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
