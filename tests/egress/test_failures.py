"""What is said of a connection that the rules allow, but that fails all the same."""

import contextlib
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from space_kernels.egress import connection
from tests.egress.conftest import PATIENCE


def notice(kernel):
    deadline = time.monotonic() + PATIENCE
    while not kernel.notices and time.monotonic() < deadline:
        time.sleep(0.01)
    (only,) = kernel.notices
    return only


@pytest.mark.parametrize(
    ("host", "port", "words"),
    [
        ("allowed.test", 9443, "is down or out of reach"),
        ("absent.test", 443, "was not found"),
        ("untrusted.test", 443, "certificate is not trusted"),
    ],
)
def test_down_not_found_and_a_bad_certificate_are_no_block(start, host, port, words):
    kernel = start(f"{host}:{port}")

    response = kernel.fetch(host, port=port)

    assert (response.status, kernel.gateway.log[-1].outcome) == (502, "failed")
    assert words in notice(kernel)[0] and words in response.body.decode()


def handshake(kernel, trust, port=443, protocols=()):
    context = ssl.create_default_context(cafile=trust)
    context.set_alpn_protocols(protocols)
    sock = kernel.connect("allowed.test", port)
    return kernel.enter_context(context.wrap_socket(sock, server_hostname="allowed.test"))


@pytest.mark.parametrize("port", [443, 8443])
def test_a_client_with_its_own_authority_is_pointed_to_the_rule_that_works(start, world, port):
    kernel = start(f"allowed.test:{port}")
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(kernel, world.ca_file, port)
    assert notice(kernel)[1] == f"allowed.test:{port} pass-through"

    kernel.change("allowing", notice(kernel)[1])

    handshake(kernel, world.ca_file, port)


@pytest.mark.parametrize("port", [443, 8443])
def test_so_is_a_client_that_checks_its_pin_after_the_handshake(start, port):
    kernel = start(f"allowed.test:{port}")

    handshake(kernel, kernel.bundle, port).close()

    assert notice(kernel)[1] == f"allowed.test:{port} pass-through"


def test_a_pools_spare_connection_is_not_taken_for_a_pin(start):
    kernel = start("allowed.test")
    spare = handshake(kernel, kernel.bundle)
    assert kernel.reaches("allowed.test")

    spare.unwrap()

    assert kernel.notices == []


def test_only_a_client_that_speaks_nothing_but_http2_needs_pass_through(start):
    kernel = start("allowed.test")
    either = handshake(kernel, kernel.bundle, protocols=["h2", "http/1.1"])
    assert either.selected_alpn_protocol() == "http/1.1"

    handshake(kernel, kernel.bundle, protocols=["h2"])

    assert "HTTP/2" in notice(kernel)[0] and notice(kernel)[1] == "allowed.test:443 pass-through"


def test_so_does_http2_without_tls(start):
    kernel, preface = start("allowed.test:7"), b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    kernel.connect("allowed.test", 7).sendall(preface)

    kernel.change("allowing", notice(kernel)[1])

    (again := kernel.connect("allowed.test", 7)).sendall(preface)
    assert again.recv(99) == preface


def test_so_does_a_server_that_wants_a_client_certificate(start, world):
    kernel = start("allowed.test:7443")
    context = world.authority._new_context("allowed.test", None)
    context.verify_mode = ssl.CERT_REQUIRED
    server = world.internet.call(socket.create_server, (world.allowed.address, 7443))
    server.settimeout(PATIENCE)

    def refuse():
        with server.accept()[0] as client, contextlib.suppress(OSError):
            with contextlib.suppress(ssl.SSLError):
                context.wrap_socket(client.dup(), server_side=True)
            while client.recv(4096):
                pass

    with server, ThreadPoolExecutor(1) as thread:
        thread.submit(refuse)
        assert not kernel.reaches("allowed.test", 7443)

    assert "client certificate" in notice(kernel)[0]
    assert notice(kernel)[1] == "allowed.test:7443 pass-through"


def test_http2_without_pass_through_reaches_no_server(start, world):
    kernel = start("allowed.test")
    (sock := kernel.connect("allowed.test", 80)).sendall(b"PRI * HTTP/2.0\r\n\r\n")

    with pytest.raises(ConnectionResetError):
        sock.recv(1)

    assert world.allowed.connections == []


def test_a_client_that_is_too_slow_for_its_handshake_is_told(start, monkeypatch):
    monkeypatch.setattr(connection, "HANDSHAKE_SECONDS", 2)
    kernel = start("allowed.test")

    kernel.connect("allowed.test", 443).sendall(b"\x16\x03")

    assert "did not finish its TLS handshake in 2 s" in notice(kernel)[0]


def test_pass_through_is_not_offered_where_a_denial_would_defeat_it(start, world):
    kernel = start("allowed.test", deny=["allowed.test paths=/admin"])

    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(kernel, world.ca_file)

    assert "deny rule" in notice(kernel)[0] and notice(kernel)[1] is None
