"""Messages reach the right client whole, once and in order."""

import contextlib
import hashlib
import random

import pytest
import zmq

from tests.support.notebook import PATIENCE, Frontend


def test_input_goes_to_the_client_that_asked(notebook):
    with contextlib.closing(Frontend(notebook.manager.get_connection_info())) as other:
        request = other.submit("print(input('name? ')[::-1])", allow_stdin=True)

        assert other.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"] == "name? "
        other.client.input("żółw")

        assert other.finish(request).stdout == "włóż\n"
        assert not notebook.client.stdin_channel.msg_ready()


@pytest.mark.slow("firecracker")
def test_several_clients_get_their_own_replies_and_all_the_output(notebook):
    with contextlib.closing(Frontend(notebook.manager.get_connection_info())) as other:
        ours, theirs = notebook.submit("print('ours')"), other.submit("print('theirs')")

        for frontend, request in ((notebook, ours), (other, theirs)):
            reply = frontend.client.get_shell_msg(timeout=PATIENCE)
            assert reply["parent_header"]["msg_id"] == request
        notebook.wait_for_output("theirs")
        other.wait_for_output("ours")


@pytest.mark.slow("firecracker")
def test_binary_buffers_cross_both_ways(notebook):
    notebook.run(
        "def echo(comm, message): comm.send({}, buffers=message['buffers'][::-1])\n"
        "get_ipython().kernel.comm_manager.register_target('echo', echo)"
    )
    buffers = [random.Random(1).randbytes(5_000_000), b"", b"<IDS|MSG>"]
    content = {"comm_id": "c", "target_name": "echo", "data": {}}

    socket = notebook.client.shell_channel.socket
    notebook.client.session.send(socket, "comm_open", content, buffers=buffers)

    while (message := notebook.next_output())["msg_type"] != "comm_msg":
        pass
    assert [bytes(each) for each in message["buffers"]] == buffers[::-1]


@pytest.mark.slow("qemu", "firecracker")
def test_nothing_is_lost_doubled_or_reordered_when_the_link_is_cut(host, notebook):
    payload = random.Random(2).randbytes(1_000_000).hex()
    digest = hashlib.sha256(payload.encode()).hexdigest()
    code = "for n in range(400): print(n, 'x' * (n * 997 % 20000), flush=True)"
    printing = notebook.submit(code)
    large = notebook.submit(f"import hashlib; print(hashlib.sha256(b'{payload}').hexdigest())")

    lines = ""
    while lines.count("\n") < 400:
        message = notebook.next_output()
        if message["msg_type"] == "stream":
            lines += message["content"]["text"]
            if lines.count("\n") % 40 == 1:
                host.client.call("cut_link", kernel=notebook.id)

    assert lines.splitlines() == [f"{n} {'x' * (n * 997 % 20000)}" for n in range(400)]
    assert notebook.finish(printing).stdout == ""
    assert notebook.finish(large).stdout == digest + "\n"


def test_a_message_with_a_wrong_signature_is_ignored(notebook):
    info = notebook.manager.get_connection_info() | {"key": b"wrong"}
    session = type(notebook.client.session)(key=info["key"])
    socket = notebook.client.shell_channel.socket

    session.send(socket, "execute_request", {"code": "forged = 1", "silent": False})
    socket.send_multipart([b"junk"])

    assert notebook.value("'forged' in globals()") is False


def test_the_host_echoes_heartbeats(notebook):
    with notebook.manager.connect_hb() as socket:
        socket.send(b"ping")

        assert socket.poll(PATIENCE * 1000, zmq.POLLIN)
        assert socket.recv() == b"ping"
