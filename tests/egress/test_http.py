"""Requests and their framing, end to end."""

import contextlib
import http.client
import os

import pytest


def send(kernel, data, port=80):
    sock = kernel.connect("allowed.test", port)
    sock.sendall(data)
    return sock.makefile("rb").read()


def test_every_request_of_a_connection_must_name_its_host(start, world):
    connection = start("allowed.test", "twin.test").http("allowed.test")
    statuses = []
    for host in ("allowed.test", "ALLOWED.test.:443", "twin.test"):
        connection.request("GET", "/", headers={"Host": host})
        with connection.getresponse() as response:
            response.read()
            statuses.append(response.status)

    assert statuses == [200, 200, 421]
    assert (len(world.allowed.requests), world.allowed.connections) == (2, [443])


def test_methods_and_paths_limit_requests(start, world):
    kernel = start("allowed.test methods=GET paths=/v1", deny=["allowed.test paths=/v1/admin"])
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade"}

    for path in ("/v2", "/v1/../v2", "/v1/%61dmin"):
        assert kernel.fetch("allowed.test", path).status == 403
    assert kernel.fetch("allowed.test", "/v1", body=b"data").status == 403
    assert kernel.fetch("allowed.test", "/v1", headers=upgrade).status == 403
    assert b"allowed.test methods=POST" in kernel.fetch("allowed.test", "/v1", method="POST").body
    assert world.allowed.connections == []
    assert kernel.reaches("allowed.test", path="/v1/a?b", headers={"X-HTTP-Method-Override": "PUT"})
    assert "X-HTTP-Method-Override" not in world.allowed.requests[0].headers


@pytest.mark.parametrize(
    "request_",
    [
        b"POST / HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
        b"POST / HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: 1\r\nContent-Length: 2",
        b"POST / HTTP/1.1\r\nHost: allowed.test\r\nTransfer-Encoding: gzip, chunked",
        b"POST / HTTP/1.0\r\nHost: allowed.test\r\nTransfer-Encoding: chunked",
        b"GET / HTTP/1.1\r\nHost: allowed.test\r\nHost: twin.test",
        b"GET / HTTP/1.1\r\nHost : allowed.test",
        b"GET http://twin.test/ HTTP/1.1\r\nHost: allowed.test",
        b"CONNECT twin.test:443 HTTP/1.1\r\nHost: allowed.test",
        b"not http at all",
        pytest.param(b"GET / HTTP/1.1\r\nHost: allowed.test\r\nA: " + b"a" * 100_000, id="huge"),
    ],
)
def test_ambiguous_or_oversized_requests_are_refused(start, world, request_):
    assert send(start("allowed.test"), request_ + b"\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert world.allowed.connections == []


def test_http_in_disguise_does_not_pass_as_plain_tcp(start, world):
    with contextlib.suppress(ConnectionResetError):
        send(start("allowed.test:7"), b"\r\nget  / HTTP/1.1\r\nHost: twin.test\r\n\r\n", 7)

    assert world.allowed.requests == []


def test_no_upgrade_but_websocket_is_passed_on(start, world):
    headers = {"Upgrade": "h2c", "Connection": "Upgrade"}

    assert start("allowed.test").reaches("allowed.test", 80, headers=headers)
    assert "Upgrade" not in world.allowed.requests[0].headers


def test_a_stalled_head_or_handshake_is_cut(start, monkeypatch):
    monkeypatch.setattr("space_kernels.egress.http.HEAD_SECONDS", 0.05)
    kernel = start("allowed.test")
    assert send(kernel, b"GET / HTTP/1.1\r\n").startswith(b"HTTP/1.1 408")

    monkeypatch.setattr("space_kernels.egress.connection.HANDSHAKE_SECONDS", 0.05)
    with pytest.raises(ConnectionResetError):
        send(kernel, b"\x16\x03\x01\x02\x00", 443)


@pytest.mark.parametrize("port", [80, 443])
def test_bodies_arrive_whole_in_every_framing(start, port):
    connection, data = start("allowed.test").http("allowed.test", port), os.urandom(3_000_000)

    def ask(method, path, body=None, **headers):
        connection.request(method, path, body, headers)
        return connection.getresponse().read()

    assert ask("POST", "/body", data) == data
    assert ask("POST", "/body", iter([data, b"end"])) == data + b"end"
    assert ask("PUT", "/body", b"small", Expect="100-continue") == b"small"
    assert ask("HEAD", "/") == b""
    assert ask("GET", "/until-close") == b"ok"


def test_pipelined_and_old_requests_are_each_answered(start):
    first = b"POST /body HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: 3\r\n\r\none"
    second = b"GET /echo/bytewise HTTP/1.0\r\nHost: allowed.test\r\n\r\n"

    replies = send(start("allowed.test"), first + second)

    assert b"\r\n\r\noneHTTP/1.1 200" in replies
    assert replies.endswith(b'\r\n\r\n{"Host": "allowed.test"}')


def test_a_broken_reply_never_looks_whole(start):
    kernel = start("allowed.test")

    assert kernel.fetch("allowed.test", "/ambiguous").status == 502
    with pytest.raises((ConnectionResetError, http.client.IncompleteRead)):
        kernel.fetch("allowed.test", "/short", port=80)
