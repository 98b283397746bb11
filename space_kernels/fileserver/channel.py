"""The file server's end of one channel. It blocks, so a slow disk stalls only that one kernel."""

import contextlib
import select
import socket
from collections.abc import Iterator

from space_kernels.errors import SpaceKernelsError
from space_kernels.protocol import fileserver
from space_kernels.protocol.fileserver import Answer, Cwd, Locate, Request, Serve, encode, framed
from space_kernels.workspace.host.shares import locate
from space_kernels.workspace.host.view import open_server


def _messages(channel: socket.socket) -> Iterator[list[bytes]]:
    receiver, hang_up = fileserver.new_inbox(), select.poll()
    hang_up.register(channel, select.POLLHUP)
    while data := channel.recv(2**18):
        receiver.inbox += data
        while (message := receiver.next_message()) is not None:
            if hang_up.poll(0):  # the daemon gave up, and another server may have done more since
                return
            yield message


def answer(channel: socket.socket) -> None:
    with channel, contextlib.suppress(ConnectionError):
        messages = _messages(channel)
        if (first := next(messages, None)) is None:
            return
        try:
            _obey(fileserver.decode(first, Request), channel, messages)
        except SpaceKernelsError as error:
            channel.sendall(framed(encode(Answer(error=(error.cause, error.fix)))))


def _obey(request: Request, channel: socket.socket, calls: Iterator[list[bytes]]) -> None:
    match request:
        case Locate():
            channel.sendall(framed(encode(Answer(locate(request)))))
        case Cwd(share, wanted):
            channel.sendall(framed(encode(Answer(share.cwd(wanted)))))
        case Serve(share, others, agent):
            with contextlib.closing(open_server((share, *others), agent)) as server:
                channel.sendall(framed(encode(Answer(agent if agent > 1 else True))))
                for call in calls:
                    reply, notices = server.handle(call)
                    if agent > 1:
                        reply += encode(notices) if notices else [b""]
                    channel.sendall(framed(reply))
