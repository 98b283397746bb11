"""The agent's parts of the network, run in a namespace that stands in for a VM."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from guest import connections, loopback
from guest.loop import Loop
from space_kernels.netns import layout
from tests.egress.conftest import PATIENCE


@pytest.fixture
def kernel(start):
    kernel, loop, stopped = start("allowed.test:7"), Loop(), threading.Event()
    address = layout.GUEST_ADDRESS, layout.RELAY_PORT
    kernel.enter_context(kernel.guest.call(loopback.serve, loop, *address))

    def run():
        while not stopped.is_set():
            loop.turn(0.05)

    agent = threading.Thread(target=run)
    kernel.guest.call(agent.start)
    yield kernel
    stopped.set()
    agent.join()


def listen(kernel, address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = kernel.guest.call(socket.create_server, (address, 8050), family=family)
    server.settimeout(PATIENCE)
    return kernel.enter_context(server)


def visit(kernel, port=8050):
    address = "127.0.0.1", kernel.world.loop.wait(kernel.gateway.forward(port))
    return kernel.enter_context(kernel.world.host.call(socket.create_connection, address, PATIENCE))


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "0.0.0.0"])
def test_a_forwarded_port_carries_all_both_ways_wherever_its_server_listens(kernel, address):
    server, visitor, data = listen(kernel, address), visit(kernel), os.urandom(2**24)

    def echo_at_the_end():
        with server.accept()[0] as inside:
            inside.sendall(inside.makefile("rb").read())

    with ThreadPoolExecutor(1) as thread:
        thread.submit(echo_at_the_end)
        visitor.sendall(data)
        visitor.shutdown(socket.SHUT_WR)

        assert visitor.makefile("rb").read() == data


def test_a_reset_passes_through_a_forwarded_port_as_a_reset(kernel):
    server, visitor = listen(kernel, "127.0.0.1"), visit(kernel)
    with server.accept()[0] as inside:
        inside.sendall(b"unread")
        visitor.recv(1)
        visitor.close()

        with pytest.raises(ConnectionResetError):
            inside.recv(1)


@pytest.mark.parametrize("port", [8051, layout.RELAY_PORT])
def test_a_forwarded_port_with_no_server_is_reset_and_leads_to_no_other(kernel, port):
    listen(kernel, "127.0.0.1")

    with pytest.raises(ConnectionError):
        visitor = visit(kernel, port)
        visitor.sendall((8050).to_bytes(2))
        visitor.recv(1)
    assert kernel.notices == []


def test_an_earlier_releases_guest_is_told_where_to_listen(start):
    kernel = start()
    listen(kernel, "127.0.0.1")

    with pytest.raises(ConnectionResetError):
        visit(kernel).recv(1)
    assert "must listen on 0.0.0.0" in kernel.notices[0][0]


def test_probes_leave_a_connection_that_the_host_still_has(start):
    kernel, probes = start("allowed.test:7"), connections.Probes()
    peer = kernel.connect("allowed.test", 7)

    def challenges():
        lines = kernel.guest.run("cat", "/proc/net/netstat").stdout.splitlines()
        return int(dict(zip(*map(str.split, lines[:2]), strict=True))["TCPSYNChallenge"])

    probes.begin()
    while (seconds := kernel.guest.call(probes.tend)) is not None:
        time.sleep(seconds)

    assert challenges() == 3
    peer.sendall(b"ping")
    assert peer.recv(9) == b"ping"
