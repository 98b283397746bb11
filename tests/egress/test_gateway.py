"""Connections, names and addresses, end to end."""

import os
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import dns.message
import dns.query
import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.netns import layout


def echoes(sock, data=b"ping"):
    try:
        sock.sendall(data)
        return sock.recv(100) == data
    except ConnectionError:
        return False


def test_a_denied_name_gets_no_answer_and_causes_no_query(start, world):
    kernel = start("allowed.test")

    assert not kernel.reaches("forbidden.test")
    assert world.resolver.requests == world.forbidden.connections == []
    assert kernel.notices == [("forbidden.test (no rule allows it)", "forbidden.test:*")]
    assert kernel.reaches("allowed.test")
    assert world.resolver.requests.count(("allowed.test", "A")) == 1


def test_the_rule_in_a_notice_allows_what_was_blocked(start, world):
    kernel = start("allowed.test")
    assert not kernel.reaches("allowed.test", 8443)
    assert world.allowed.connections == []

    kernel.change("allowing", kernel.notices[0][1])

    assert kernel.reaches("allowed.test", 8443)
    assert [str(line).split(" ", 1)[1] for line in kernel.gateway.log] == [
        "blocked allowed.test:8443 (no rule allows it)",
        "allowed GET https://allowed.test:8443/ (allowed by allowed.test:8443)",
    ]


@pytest.mark.parametrize("port", [80, 443, 8080, 8443])
def test_one_rule_allows_a_blocked_request_whatever_its_port(start, port):
    kernel = start()
    assert not kernel.reaches("allowed.test", port)

    kernel.change("allowing", kernel.notices[0][1])

    assert kernel.reaches("allowed.test", port)


def test_the_rule_for_a_fixed_name_opens_only_the_port_that_was_asked_for(start, world):
    kernel = start(network={"hosts": {"mock.test": "127.0.0.1"}})
    assert not kernel.reaches("mock.test", 8080)
    assert world.loopback.connections == []

    kernel.change("allowing", kernel.notices[0][1])

    assert kernel.reaches("mock.test", 8080)
    assert not kernel.reaches("mock.test", 80)


def test_ordinary_clients_need_no_proxy_settings(start):
    kernel = start("allowed.test")
    script = """if True:
        import asyncio, httpx, requests, urllib.request, websockets.asyncio.client
        url = "https://allowed.test/"
        print(requests.get(url).text, httpx.get(url).text, urllib.request.urlopen(url).status)
        async def main():
            async with websockets.asyncio.client.connect("wss://allowed.test/socket") as socket:
                await socket.send("hi")
                print(await socket.recv())
        asyncio.run(main())
    """

    assert kernel.run(sys.executable, "-c", script).stdout == "ok ok 200\nhi\n"
    assert kernel.run("curl", "-sS", "https://allowed.test", "http://allowed.test").stdout == "okok"


def test_plain_tcp_works_whichever_side_speaks_first(start):
    kernel = start("allowed.test:7,25")
    greeter, half_closed = kernel.connect("allowed.test", 25), kernel.connect("allowed.test", 7)
    half_closed.sendall(b"last words")
    half_closed.shutdown(socket.SHUT_WR)

    assert half_closed.makefile("rb").read() == b"last words"
    assert greeter.recv(100) == b"hello\n"
    assert echoes(greeter)


def test_a_large_plain_stream_arrives_whole(start):
    sock, data = start("allowed.test:7").connect("allowed.test", 7), b"\n" + os.urandom(2**23)
    with ThreadPoolExecutor(1) as thread:
        echo = thread.submit(sock.makefile("rb").read)
        sock.sendall(b"first line" + data)
        sock.shutdown(socket.SHUT_WR)

        assert echo.result() == b"first line" + data


def test_an_allowed_name_cannot_be_sent_to_another_address(start, world):
    kernel = start("allowed.test")

    assert not kernel.reaches("allowed.test", at=world.forbidden.address)
    assert not kernel.reaches("allowed.test", 80, at=world.forbidden.address)
    assert world.forbidden.connections == []


@pytest.mark.parametrize("rule", ["allowed.test", "allowed.test pass-through"])
def test_another_name_at_a_shared_address_is_out_of_reach(start, world, rule):
    kernel = start(rule)

    assert not kernel.reaches("twin.test", at="allowed.test")
    assert kernel.fetch("twin.test", port=80, at="allowed.test").status == 421
    assert world.allowed.connections == []


def test_pass_through_shows_the_server_s_own_certificate(start, world):
    kernel = start("allowed.test pass-through", "twin.test")

    kernel.connect("allowed.test", 443, sni="allowed.test", trust=world.ca_file)
    with pytest.raises(ssl.SSLCertVerificationError):
        kernel.connect("twin.test", 443, sni="twin.test", trust=world.ca_file)


def test_a_server_with_an_untrusted_certificate_gets_no_request(start, world):
    response = start("untrusted.test").fetch("untrusted.test")

    assert (response.status, world.untrusted.requests) == (502, [])
    assert b"certificate is not trusted" in response.body


@pytest.mark.parametrize("broad", [["*"], ["*.test:*", "0.0.0.0/0:*"]])
@pytest.mark.parametrize("name", ["private", "loopback", "own"])
def test_broad_rules_do_not_open_the_host_or_its_network(start, world, broad, name):
    kernel, site = start(*broad), getattr(world, name)

    assert kernel.reaches("allowed.test")
    assert not kernel.reaches(f"{name}.test", 8080)
    assert not kernel.reaches(site.address, 8080)
    assert not kernel.reaches(layout.GATEWAY_ADDRESS, 8080)
    assert site.connections == []

    kernel.change("allowing", kernel.notices[0][1])
    assert kernel.reaches(f"{name}.test", 8080)


def test_a_private_range_does_not_include_the_host_s_address_in_it(start, world):
    kernel = start("10.9.0.0/24:*")

    assert kernel.reaches(world.private.address, 80)
    assert not kernel.reaches("10.9.0.1", 80)
    assert "this host's own" in kernel.notices[0][0]


def test_a_fixed_name_may_be_private_but_must_be_allowed_by_name(start, world):
    kernel = start("*", network={"hosts": {"db.local": "127.0.0.1"}})
    assert not kernel.reaches("db.local", 8080)
    assert world.loopback.connections == []

    kernel.change("allowing", "db.local:8080")

    assert kernel.reaches("db.local", 8080)
    assert world.resolver.requests == []


def test_a_denied_name_cannot_be_reached_by_its_address(start, world):
    kernel = start("*", deny=["forbidden.test"])

    for port in (80, 443, 8080, 8443):
        assert not kernel.reaches("forbidden.test", port, at=world.forbidden.address)
        assert kernel.reaches("allowed.test", port, at=world.allowed.address)
    assert world.forbidden.requests == []


def test_a_denied_address_cannot_be_reached_by_a_name(start, world):
    kernel = start("*", deny=[world.forbidden.address])

    assert kernel.reaches("allowed.test")
    assert not kernel.reaches("forbidden.test")
    assert world.forbidden.connections == []


def test_guest_root_gains_nothing_from_other_resolvers_routes_or_addresses(start, world):
    kernel = start("allowed.test")
    kernel.guest.ip(
        "address add 203.0.113.99/32 dev eth0",
        f"route add 203.0.113.0/24 via {layout.GATEWAY_ADDRESS} dev eth0 onlink",
    )
    query = dns.message.make_query("forbidden.test", "A")

    for ask in (dns.query.udp, dns.query.tcp):
        assert not kernel.guest.call(ask, query, world.resolver.address, 20).answer
    assert not kernel.reaches(world.forbidden.address, 80)
    assert world.resolver.requests == world.forbidden.connections == []
    assert kernel.reaches("allowed.test")


def test_other_udp_is_refused_at_once(start, world):
    with start("*").guest.call(socket.socket, type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(20)
        sock.connect((world.allowed.address, 443))
        sock.send(b"quic")

        with pytest.raises(ConnectionRefusedError):
            sock.recv(100)


def test_a_policy_change_cuts_only_the_connections_that_it_forbids(start, world):
    kernel = start("*.test:7,443", f"{world.allowed.address}:7")
    hosts = ("forbidden.test", "allowed.test", world.allowed.address)
    cut, *kept = connections = [kernel.connect(host, 7) for host in hosts]
    download = kernel.http("allowed.test")
    download.request("GET", "/endless")
    response = download.getresponse()
    assert all(map(echoes, connections))

    kernel.change("denying", "forbidden.test")
    kernel.change("denying", "allowed.test:443 paths=/endless")

    with pytest.raises(ConnectionResetError):
        cut.recv(1)
    with pytest.raises(Exception, match=r"reset|IncompleteRead|EOF"):
        response.read()
    assert all(map(echoes, kept))


def test_a_fork_honours_addresses_that_its_programs_had_cached(start):
    parent = start("allowed.test")
    address = parent.resolve("allowed.test")

    assert start("allowed.test", state=parent.gateway.state()).reaches("allowed.test", at=address)
    assert not start("*").reaches("allowed.test", at=address)


def test_connections_beyond_the_cap_are_refused(start):
    kernel = start("allowed.test:7", network={"max_connections": 2})
    first, second = (kernel.connect("allowed.test", 7) for _ in range(2))

    with pytest.raises(ConnectionResetError):
        kernel.connect("allowed.test", 7).recv(1)
    assert echoes(first) and echoes(second)
    assert "max_connections" in kernel.notices[0][0]


def test_a_forwarded_port_serves_the_host_but_no_other_kernel(start, world):
    kernel, other = start(), start("*", "0.0.0.0/0:*")
    with kernel.guest.call(socket.create_server, (layout.GUEST_ADDRESS, 8050)) as dashboard:
        port = world.loop.wait(kernel.gateway.forward(8050))
        assert not other.reaches("loopback.test", port)
        with world.host.call(socket.create_connection, ("127.0.0.1", port)) as visitor:
            visitor.sendall(b"first")
            with dashboard.accept()[0] as inside:
                assert inside.recv(100) == b"first"
                inside.sendall(b"chart")
                assert visitor.recv(100) == b"chart"

    assert world.loop.wait(kernel.gateway.forward(8050)) == port
    with pytest.raises(SpaceKernelsError, match="Choose another port"):
        world.loop.wait(other.gateway.forward(8050, port))


@pytest.mark.parametrize("url", ["http://me:pw@proxy.test:3128", "https://me:pw@proxy.test:3443"])
def test_the_host_s_proxy_is_used_with_its_login(start, world, monkeypatch, url):
    for name in ("https_proxy", "http_proxy"):
        monkeypatch.setenv(name, url)
    monkeypatch.setenv("no_proxy", "twin.test")
    kernel = start("behind-proxy.test", "twin.test", "*:8443")

    assert kernel.reaches("behind-proxy.test")
    assert kernel.fetch("behind-proxy.test", port=80).body == b"from the proxy"
    assert kernel.reaches("twin.test")
    assert kernel.reaches("allowed.test", 8443)
    assert not kernel.reaches("private.test", 8443)
    assert [request.path for request in world.proxy.requests] == [
        "behind-proxy.test:443",
        "http://behind-proxy.test/",
        f"{world.allowed.address}:8443",
    ]
    assert {r.headers["Proxy-Authorization"] for r in world.proxy.requests} == {"Basic bWU6cHc="}
    assert not any("Proxy-Authorization" in r.headers for r in world.allowed.requests)
