"""What becomes of a guest's connections when its gateway is replaced."""

import time

import pytest

from tests.support.host import SMALL
from tests.support.notebook import attach

pytestmark = pytest.mark.vm

PROFILE = f"""
[profiles.connected]
{SMALL}
pool = 0
checkpoint_every = "off"
allow = ["allowed.test:7"]
"""
GUEST = """
import socket, time
from concurrent.futures import ThreadPoolExecutor

def read(peer):
    try:
        return peer.recv(1), time.time()
    except OSError as error:
        return type(error).__name__, time.time()

def block_readers():
    global peers, readers
    address = socket.gethostbyname("allowed.test")
    peers = [socket.socket(), socket.socket(socket.AF_INET6)]
    for peer, prefix in zip(peers, ("", "::ffff:")):
        peer.connect((prefix + address, 7))
        peer.send(b"a"), peer.recv(1)
    readers = [threads.submit(read, peer) for peer in peers]

def outcomes():
    return [reader.result(60) for reader in readers]

threads = ThreadPoolExecutor()
server = socket.create_server(("127.0.0.1", 0))
inner = socket.create_connection(server.getsockname())
block_readers()
"""


def test_each_connection_that_did_not_survive_is_reset(host, start, record_property):
    def check(event, frontend, since):
        outcomes, moments = zip(*frontend.value("outcomes()"), strict=True)
        assert outcomes == ("ConnectionResetError",) * 2, event
        record_property(f"seconds to reset after {event}", round(max(moments) - since, 2))

    with host.also(PROFILE):
        notebook = start("connected")
        notebook.run(GUEST)
        blocked = host.do("checkpoint", notebook)["id"]
        survivors = notebook.value("outcomes()", "for peer in peers: peer.send(b'b')")
        assert [outcome for outcome, _ in survivors] == [b"b", b"b"]

        (fork,), since = host.do("fork", notebook, snapshot=blocked), time.time()
        with attach(host, fork) as frontend:
            check("a fork", frontend, since)

        host.do("rollback", notebook, snapshot=blocked)
        check("a rollback", notebook, time.time())

        notebook.run("block_readers()")
        host.do("suspend", notebook)
        host.do("resume", notebook)
        check("a resume", notebook, time.time())

        notebook.run("block_readers()")
        host.daemon.kill()
        host.daemon.wait()
        host.start_daemon()
        since = time.time()
        notebook.wait_for("iopub_welcome")
        check("an adoption", notebook, since)

        assert notebook.value("inner.send(b'c'), server.accept()[0].recv(1)") == (1, b"c")
