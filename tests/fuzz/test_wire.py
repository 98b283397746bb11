"""Whatever a guest or a client sends, it is refused or passed on, and the daemon raises nothing."""

import asyncio
import contextlib
import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

from hypothesis import strategies as st

from space_kernels.daemon.kernel.clients import Clients
from space_kernels.daemon.link.offsets import AdoptedEndpoint, Offsets
from space_kernels.daemon.storage import formats
from space_kernels.link import zmtp
from space_kernels.link.endpoint import GuestEndpoint, HostEndpoint
from space_kernels.link.jupyter import DELIMITER, compose
from space_kernels.link.streams import WINDOW, LinkError, Stream
from space_kernels.workspace import calls
from space_kernels.workspace.host.server import WorkspaceServer
from tests.end_to_end.limits import scripted
from tests.fuzz.inputs import SCALARS, altered, damaged, fuzzed, values
from tests.fuzz.test_stored import RECORD

JSON = values(SCALARS | st.none() | st.sampled_from(["\ud800", "é" * 20_000, 10**400]))
CUTS = st.integers(1, 300)


def pieces(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


def spoilt_json(document):
    text = json.dumps(document).encode()
    compact = altered(document, JSON).map(lambda each: json.dumps(each, ensure_ascii=False))
    return damaged(text) | compact.map(lambda each: each.encode(errors="backslashreplace"))


@fuzzed(st.data(), CUTS, st.booleans())
def test_a_damaged_greeting_or_frame_raises_only_link_errors(data, cut, adopted):
    host, guest = HostEndpoint(), GuestEndpoint()
    host.greet()
    guest.receive(host.data_to_send())
    if adopted:
        host.receive(guest.data_to_send())
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.closing(Offsets(Path(folder), host)) as marks:
                marks.write()
            host = AdoptedEndpoint(Path(folder))
        host.greet()
        guest.receive(host.data_to_send())
    host.send(Stream.SHELL, [b"request"])
    for stream in (Stream.AGENT, Stream.IOPUB):
        guest.send(stream, [b"a" * 9, b"", b"b"])

    with contextlib.suppress(LinkError):
        for piece in pieces(data.draw(damaged(guest.data_to_send())), cut):
            host.receive(piece)
            for stream in Stream:
                host.next_message(stream)
                assert host.backlog(stream) < WINDOW + 100
            host.data_to_send()


@fuzzed(st.lists(st.lists(st.binary(max_size=300), min_size=1, max_size=4), max_size=4), CUTS)
def test_zmtp_messages_arrive_whole_however_they_are_cut(messages, cut):
    data = zmtp.opening(b"DEALER") + b"".join(b"".join(zmtp.encode(each)) for each in messages)
    reader = zmtp.Reader()

    ready, *received = (event for piece in pieces(data, cut) for event in reader.feed(piece, 500))

    assert ready == zmtp.Ready(b"")
    for sent, (parts, whole) in zip(messages, received, strict=True):
        assert whole == (sum(map(len, sent)) <= 500)
        assert parts == (sent if whole else sent[: len(parts)])


CONVERSATION = b"".join(
    [
        zmtp.opening(b"SUB")[:64],
        b"\4\x14\5READY\x08Identity\0\0\0\1c\4\7\4PING\0\0\4\x0a\x09SUBSCRIBE",
        *zmtp.encode([b"a", bytes(260), b""]),
    ]
)


@fuzzed(damaged(CONVERSATION), CUTS)
def test_damaged_zmtp_raises_only_protocol_errors_and_keeps_little(data, cut):
    reader = zmtp.Reader()
    with contextlib.suppress(zmtp.ProtocolError):
        for piece in pieces(data, cut):
            for event in reader.feed(piece, 100):
                assert not isinstance(event, zmtp.Received) or len(event.parts) <= 4096
            assert reader.reserved <= 100
            assert len(reader._rest) + (reader._body.tell() if reader._body else 0) <= 2**13


@fuzzed(
    spoilt_json({"event": "exited", "code": 1, "output": "last words"})
    | spoilt_json({"id": 1, "error": "no"})
)
def test_any_answer_of_the_agent_is_taken_or_fails_its_vm(answer):
    async def script(vm):
        vm.link.send(Stream.AGENT, [answer])
        vm.link.send(Stream.AGENT, [b'{"event": "exited", "code": 0, "output": ""}'])
        await vm.flush()

        sandbox = vm.sandbox
        await sandbox.until(lambda: sandbox.failure or sandbox.exit_code)

        assert sandbox.failure or -255 <= sandbox.exit_code <= 255

    scripted.play(script)


def jupyter_messages(*kinds):
    def of_kind(kind):
        header = {"msg_id": "cell", "msg_type": kind, "session": "s", "subshell_id": None}
        content = {"ename": "MemoryError", "banner": "", "execution_state": "idle", "restart": True}
        documents = [header, header, {"a": 1}, content]
        frames = [st.just(json.dumps(each).encode()) | spoilt_json(each) for each in documents]
        routes = st.lists(st.binary(max_size=3), max_size=2)
        return st.builds(lambda route, *rest: [*route, DELIMITER, b"", *rest], routes, *frames)

    return st.one_of(
        *map(of_kind, kinds), st.lists(st.just(DELIMITER) | st.just(b"{}"), min_size=1)
    )


@fuzzed(
    st.lists(
        jupyter_messages("execute_request", "kernel_info_request", "shutdown_request"), max_size=2
    ),
    st.lists(
        st.tuples(
            st.sampled_from([Stream.IOPUB, Stream.SHELL, Stream.STDIN]),
            jupyter_messages("error", "status", "kernel_info_reply", "execute_input"),
        ),
        max_size=3,
    ),
    st.booleans(),
)
def test_any_jupyter_message_costs_only_itself(from_client, from_guest, asleep):
    async def script(vm):
        record, nothing = formats.decode(RECORD, formats.Record), lambda: None
        kernel = SimpleNamespace(notices_shown=nothing, worked=nothing, wanted=nothing)
        kernel.shut_down_asleep = kernel.record_changed = kernel.folder_wanted = nothing
        kernel.published = kernel.cell_asked_for = lambda message: None
        kernel.signs_for = lambda key_id: True
        kernel.obstacle_to_sharing = lambda folder, write: None
        clients = Clients(record, vm.folder, kernel, asleep=asleep)
        clients.tell_next_cell("kind", "notice")
        relay, folder = clients.relay, clients.relay.sockets.folder
        kernel.messages_arrived = relay.pump_soon
        vm.sandbox.report_to(kernel)
        relay.attach(vm.sandbox)
        output, subscriber = await asyncio.open_unix_connection(folder / "iopub", limit=2**22)
        _, shell = await asyncio.open_unix_connection(folder / "shell")
        subscriber.write(zmtp.opening(b"SUB") + b"\0\1\1")
        await output.readuntil(b"subscription")

        last = compose("last_request", {}, "", route=[])
        shell.write(zmtp.opening(b"DEALER"))
        for parts in (*from_client, last.to_wire()):
            shell.writelines(zmtp.encode(parts))
        while last.id not in relay._unanswered.requests:
            await asyncio.sleep(0)
        for stream, parts in (*from_guest, (Stream.IOPUB, compose("the end", {}, "").to_wire())):
            vm.link.send(stream, parts)
        await vm.flush()
        await output.readuntil(b"the end")
        relay.fail_sent("KernelDied", "")
        await output.readuntil(last.id.encode())

        for writer in (subscriber, shell):
            writer.transport.abort()
        await asyncio.sleep(0)
        relay.close()

    scripted.play(script)


CALLS = [
    calls.pack(calls.WRITE, b"/file", b"data", calls.APPEND),
    calls.pack(calls.CHANGE, b"/file", calls.TIMES.pack(1, 2, 3, 4), calls.SET_MTIME, 0o644),
    calls.pack(calls.LIST, b"", b"file"),
    calls.pack(calls.RENAME, b"/file", b"/other"),
    calls.pack(calls.MAKE, b"/link", b"file", mode=0o120777),
    calls.pack(calls.READ, b"/file", size=9),
]


@fuzzed(st.one_of(st.tuples(*(st.just(part) | damaged(part) for part in call)) for call in CALLS))
def test_a_damaged_workspace_call_is_answered_and_stays_inside(call):
    with tempfile.TemporaryDirectory() as top:
        (root := Path(top, "root")).mkdir()
        (root / "file").write_text("text")

        with contextlib.closing(
            WorkspaceServer(root, writable=True, show=(), conceal=())
        ) as server:
            reply = server.handle(list(call))

        assert reply[0] == calls.OK or len(reply) == len(reply[0]) == 1
        assert os.listdir(top) == ["root"]
