"""Firecracker's replies, from a server that stands in for its API."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from space_kernels.vmm import base, firecracker_versions
from space_kernels.vmm.firecracker import Firecracker, FirecrackerVm
from space_kernels.vmm.process import connect


def reply(status, body):
    return b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


@pytest.fixture
def ask(tmp_path):
    """Calls a method of a VM. The server sends `answer` in small pieces."""

    async def ask(method, answer, hangs_up):
        served = asyncio.Event()

        async def serve(reader, writer):
            try:
                await reader.readuntil(b"\r\n\r\n")
                for start in range(0, len(answer), 7):
                    writer.write(answer[start : start + 7])
                    await writer.drain()
                    await asyncio.sleep(0)
                if not hangs_up:
                    await reader.read()
            except ConnectionError:
                pass
            writer.close()
            served.set()

        process = SimpleNamespace(connect_when_listening=lambda name: connect(tmp_path / name))
        vm = FirecrackerVm(process, None, (1, 18, 0), base.Shape(1, 2**28, network=False))
        async with await asyncio.start_unix_server(serve, tmp_path / base.API_SOCKET):
            try:
                return await getattr(vm, method)()
            finally:
                await served.wait()

    return lambda method, answer, hangs_up=False: asyncio.run(ask(method, answer, hangs_up))


def test_a_reply_with_no_content_ends_the_call_though_the_connection_stays_open(ask):
    ask("pause", b"HTTP/1.1 204 \r\nServer: Firecracker API\r\nConnection: keep-alive\r\n\r\n")


@pytest.mark.parametrize("state", ["Running", "Paused"])
def test_the_state_is_read_from_its_own_field(ask, state):
    about = {"id": "Paused", "state": state, "vmm_version": "1.18.0"}

    assert ask("is_paused", reply(200, json.dumps(about).encode())) == (state == "Paused")


def test_a_refusal_is_quoted_up_to_a_limit(ask):
    with pytest.raises(OSError, match=r"PATCH /vm gave .*not allowed") as caught:
        ask("pause", reply(400, b'{"fault_message": "not allowed' + b"!" * 10_000))

    assert len(str(caught.value)) < 4200


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"nonsense\r\n\r\n",
        b"HTTP/1.1 100 \r\n\r\n",
        reply(200, b"{}")[:-1],
        *(reply(200, body) for body in (b"", b"{}", b"[]", b"\xff", b"[" * 4000)),
    ],
    ids=lambda answer: repr(answer[-12:]),
)
def test_a_malformed_reply_is_an_os_error(ask, answer):
    with pytest.raises(OSError, match="GET /"):
        ask("is_paused", answer, hangs_up=True)


@pytest.mark.parametrize(
    ("text", "version"),
    [("1.18.0", (1, 18, 0)), ("1.19.0-dev", (1, 19, 0)), ("1.18", None), ("", None)],
)
def test_version_numbers(text, version):
    assert firecracker_versions.parse_number(text) == version


@pytest.mark.parametrize(
    ("version", "has_one"), [((1, 12, 1), False), ((1, 16, 1), False), ((1, 16, 2), True)]
)
def test_only_a_release_whose_balloon_is_safe_gets_one(version, has_one):
    machine = Firecracker(Path("firecracker"), version).machine(base.Shape(1, 2**28, False))

    assert ("/balloon" in json.loads(machine)) == has_one
