"""Carries messages between a kernel's clients and its guest. The signing key stays on this side."""

import asyncio
import contextlib
import json
from collections import Counter, deque
from pathlib import Path
from typing import Any, Protocol

from space_kernels.link.jupyter import DELIMITER, Message, compose, error_content
from space_kernels.link.streams import MessageTooLargeError, Stream
from space_kernels.relay.journal import Journal, weight
from space_kernels.relay.lost_requests import PROBE_SESSION, LostRequests, is_idle
from space_kernels.relay.signing import new_salt, signed, verified
from space_kernels.relay.sockets import LARGEST_FROM_CLIENT, ClientSockets

_REQUESTS = {Stream.CONTROL: "control", Stream.STDIN: "stdin", Stream.SHELL: "shell"}
_CHANNELS = _REQUESTS | {Stream.IOPUB: "iopub"}
MOST_HELD = 16 * 2**20  # by weight, in each channel: once for a guest to come, once for its replies
_LONGEST_ROUTE = 2**12
_LARGEST_PROMPT = 2**16
TURN_SECONDS = 0.005  # for each stream, so that a flood cannot starve other kernels
TRAILING_SECONDS = 10.0  # of silence, after which an answered cell is taken to have no more output
_RECONNECT_SECONDS = 1.0
# A message that is malformed, or whose header is too large or deep to quote, costs only itself.
_UNUSABLE = contextlib.suppress(ValueError, RecursionError)
_LOST = (
    "The daemon was killed, and this request or its reply was lost. "
    "The kernel kept its state. Check whether the request took effect before you send it again."
)


class Guest(Protocol):
    session: str

    def has_room(self, stream: Stream) -> bool: ...

    def send(self, stream: Stream, message: Message) -> None: ...

    def receive(self, stream: Stream) -> Message | None: ...

    def mark_received(self) -> None:
        """What has been received is about to go out, so no later daemon may send it again."""


class Observer(Protocol):
    def client_said(self, stream: Stream, message: Message) -> bool:
        """True if the message has been dealt with, and is not for the guest."""

    def kernel_said(self, message: Message) -> None:
        """Called before the message goes out, so a notice sent from here comes first."""

    def published(self, message: Message) -> None:
        """Called with all that goes out on iopub, the relay's own messages too."""


def _too_large(stream: Stream) -> str:
    most = LARGEST_FROM_CLIENT[_REQUESTS[stream]] // 2**20
    return (
        f"A message was dropped because it is larger than {most} MiB, alone or with others that "
        "were arriving. Move large data through a file."
    )


class Relay:
    def __init__(
        self,
        folder: Path,
        key: bytes,
        observer: Observer,
        session: str = "",
        owner: int | None = None,
    ) -> None:
        self._key, self._observer = key, observer
        self._loop = asyncio.get_running_loop()
        self._guest: Guest | None = None
        self._session, self._salt = session, b""
        self._held: dict[Stream, deque[Message]] = {stream: deque() for stream in _REQUESTS}
        self._held_weight: Counter[Stream] = Counter()
        self._scheduled: asyncio.Handle | None = None
        self._closed = False
        # Clients of an earlier daemon need a moment to find the new sockets.
        self._reconnected = self._loop.time() + (_RECONNECT_SECONDS if folder.exists() else 0)
        self.sockets = ClientSockets(folder, self.pump_soon, owner)
        self._unanswered = Journal(folder / "unanswered")
        # Cells whose output has not ended. Clients wait for that as well as for the reply.
        self._unfinished = Journal(folder / "unfinished")
        self._cell_heard = self._loop.time()
        self._lost_requests = LostRequests(
            [*self._unanswered.requests.values(), *self._unfinished.requests.values()]
        )
        self._returning: asyncio.TimerHandle | None = None
        if self._loop.time() < self._reconnected:
            self._returning = self._loop.call_at(self._reconnected, self._clients_returned)
        # Those that wait for a guest. Their code went with the last daemon.
        self._waiting = Journal(folder / "waiting")
        sent = self._unanswered.requests
        if lost := [each for each in self._waiting.take_all() if each[1].id not in sent]:
            text = "The daemon stopped before this request reached the kernel. Send it again."
            self._loop.call_at(self._reconnected, self._refuse_all, lost, "KernelUnavailable", text)

    @property
    def has_held(self) -> bool:
        return any(self._held.values())

    @property
    def has_sent(self) -> bool:
        return any(stream is Stream.SHELL for stream, _ in self._unanswered.requests.values())

    @property
    def has_work(self) -> bool:
        return self.has_held or self.has_sent or self._output_trails

    @property
    def has_sent_cell(self) -> bool:
        owed = (request.type for _, request in self._unanswered.requests.values())
        return "execute_request" in owed or self._output_trails

    @property
    def is_attached(self) -> bool:
        return self._guest is not None

    @property
    def runs_cell(self) -> bool:
        return bool(self._unfinished.requests)

    def owes(self, request_id: str) -> bool:
        """Whether a client waits for that cell's output."""
        return request_id in self._unfinished.requests

    @property
    def _output_trails(self) -> bool:
        """A reply can overtake its cell's output. Not every kernel ends an aborted cell's."""
        silence = self._loop.time() - self._cell_heard
        return bool(self._unfinished.requests) and silence < TRAILING_SECONDS

    async def clients_reconnected(self) -> None:
        await asyncio.sleep(self._reconnected - self._loop.time())

    def _clients_returned(self) -> None:
        self._returning = None
        self.pump_soon()

    def attach(self, guest: Guest) -> None:
        self._guest, self._session = guest, guest.session
        # A rewound guest repeats what its snapshot had not yet sent, and Jupyter's clients raise
        # an error on a signature that they have seen before.
        self._salt = new_salt()
        for stream, probe in self._lost_requests.new_probes():
            guest.send(stream, probe)
        self.pump_soon()

    def detach(self) -> None:
        """Clients' messages wait from now on."""
        while self._guest and self._from_guest(self._guest):
            pass
        self._guest = None
        self.pump_soon()

    def forget_shutdown_requests(self) -> None:
        """One that was meant for the last process must not end the next."""
        self._from_clients(Stream.CONTROL)
        held = self._held[Stream.CONTROL]
        for request in [m for m in held if m.type == "shutdown_request"]:
            held.remove(request)
            self._release(Stream.CONTROL, request)

    def notify(self, text: str, parent: dict[str, Any] | None = None, **metadata: str) -> None:
        """Show a line under a cell, by default the one that is running."""
        if self.sockets.congested:  # a guest can cause notices without end
            return
        owed = self._unanswered.requests.values()
        cells = (request.header for _, request in owed if request.type == "execute_request")
        with _UNUSABLE:
            content = {"name": "stderr", "text": text + "\n"}
            self.publish("stream", content, parent or next(cells, {}), **metadata)

    def fail_sent(self, name: str, text: str, *, quietly: bool = False) -> None:
        """End each request that the guest will never answer, so that no client waits for ever.

        `quietly` is for a process that its client has ended: only cells get a reply, and no output.
        """
        for id_ in self._unfinished.requests.keys() - self._unanswered.requests.keys():
            self._end_output(id_)
        self._unfinished.take_all()
        self._lost_requests = LostRequests([])
        lost = self._unanswered.take_all()
        lost = [each for each in lost if not quietly or each[1].type == "execute_request"]
        if self._loop.time() < self._reconnected:
            self._loop.call_at(self._reconnected, self._refuse_all, lost, name, text, quietly)
        else:
            self._refuse_all(lost, name, text, quietly)
        self.pump_soon()

    def fail_held(self, name: str, text: str) -> None:
        for stream, held in self._held.items():
            self._refuse_all([(stream, m) for m in held if m.type.endswith("_request")], name, text)
            held.clear()
        self._held_weight.clear()
        self._waiting.take_all()

    def _refuse_all(
        self, requests: list[tuple[Stream, Message]], name: str, text: str, quietly: bool = False
    ) -> None:
        for stream, request in [] if self._closed else requests:
            content = error_content(name, text)
            self._unanswered.remove(request.id)
            self._unfinished.remove(request.id)
            with _UNUSABLE:
                if request.type == "execute_request":
                    if not quietly:
                        self.publish("error", content, request.header)
                    content |= {"execution_count": None}
                self._reply(stream, request, {"status": "error", **content})

    def answer(self, stream: Stream, request: Message, content: dict[str, Any]) -> None:
        """Reply in the kernel's name."""
        self.publish("status", {"execution_state": "busy"}, request.header)
        self._reply(stream, request, content)

    def _reply(self, stream: Stream, request: Message, content: dict[str, Any]) -> None:
        kind = request.type.removesuffix("_request") + "_reply"
        reply = compose(kind, content, self._session, request.header, request.route)
        self.sockets.send(_REQUESTS[stream], signed(self._key, reply))
        self.publish("status", {"execution_state": "idle"}, request.header)

    def publish(
        self, kind: str, content: dict[str, Any], parent: dict[str, Any], **metadata: str
    ) -> None:
        message = compose(kind, content, self._session, parent)
        message.frames[2] = json.dumps(metadata).encode()
        self.sockets.publish(signed(self._key, message))
        self._observer.published(message)
        self.pump_soon()

    def pump_soon(self) -> None:
        if not self._scheduled and not self._closed:
            self._scheduled = self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._scheduled = None
        busy = False
        if self.sockets.has_input or self.has_held:
            for stream in _REQUESTS:
                busy |= self._from_clients(stream)
            busy |= self._greet_clients()
        if self._guest:
            busy |= self._from_guest(self._guest)
            # A reply may have made room for a request that was held.
            busy |= any(held and self._has_room(stream) for stream, held in self._held.items())
        self._deliver()
        if busy:
            self.pump_soon()

    def _deliver(self) -> None:
        if self.sockets.flush() and not self._returning:
            for journal in (self._unanswered, self._unfinished, self._waiting):
                journal.commit()

    def _greet_clients(self) -> bool:
        """Like each step of the pump, true if its turn ended before its work."""
        deadline = self._loop.time() + TURN_SECONDS
        while self._loop.time() < deadline:
            if beat := self.sockets.receive("hb"):
                self.sockets.send("hb", beat.parts)
            elif (topic := self.sockets.next_subscription()) is not None:
                content = {"subscription": topic.decode(errors="replace")}
                welcome = compose("iopub_welcome", content, self._session, route=[topic])
                self.sockets.publish(signed(self._key, welcome))
            else:
                return False
        return True

    def _has_room(self, stream: Stream) -> bool:
        is_owed_too_much = self._unanswered.weights[stream] >= MOST_HELD
        return bool(self._guest and self._guest.has_room(stream) and not is_owed_too_much)

    def _from_clients(self, stream: Stream) -> bool:
        held, deadline = self._held[stream], self._loop.time() + TURN_SECONDS
        while True:
            if held and self._has_room(stream):
                self._to_guest(stream, held[0])
                self._release(stream, held.popleft())
            elif self._held_weight[stream] < MOST_HELD and (
                arrival := self.sockets.receive(_REQUESTS[stream])
            ):
                with _UNUSABLE:
                    self._from_client(stream, *arrival)
            else:
                return False
            if self._loop.time() > deadline:
                return True

    def _from_client(self, stream: Stream, parts: list[bytes], whole: bool) -> None:
        if sum(map(len, parts[: parts.index(DELIMITER)])) > _LONGEST_ROUTE:
            return
        if not whole:  # so its signature cannot be checked, but all that it can get is an error
            self._refuse_large(stream, Message.from_wire([*parts, b"{}", b"{}", b"{}"]))
            return
        message = verified(self._key, parts)
        if not message or not message.id.isprintable():  # the journal could not hold that id
            return
        if self._observer.client_said(stream, message):
            return
        if not self._held[stream] and self._has_room(stream):
            self._to_guest(stream, message)
            return
        self._held[stream].append(message)
        self._held_weight[stream] += weight(message)
        if message.type.endswith("_request"):
            self._waiting.add(stream, message)

    def _release(self, stream: Stream, message: Message) -> None:
        self._held_weight[stream] -= weight(message)
        self._waiting.remove(message.id)
        self._waiting.commit()

    def _to_guest(self, stream: Stream, message: Message) -> None:
        assert self._guest
        if message.type.endswith("_request"):
            self._unanswered.add(stream, message)
        if message.type == "execute_request":
            self._unfinished.add(stream, message)
            while self._unfinished.weights[stream] > 2 * MOST_HELD:  # a guest that is never idle
                self._unfinished.remove(next(iter(self._unfinished.requests)))
        try:
            self._guest.send(stream, message)
        except MessageTooLargeError:
            self._refuse_large(stream, message)

    def _refuse_large(self, stream: Stream, message: Message) -> None:
        if message.type.endswith("_request"):
            self._refuse_all([(stream, message)], "MessageTooLarge", _too_large(stream))
        else:
            self.notify(_too_large(stream))

    def _from_guest(self, guest: Guest) -> bool:
        if self._returning:
            return False
        busy = False
        # Output first: it was usually written before the reply that arrived with it.
        for stream in reversed(_CHANNELS):
            deadline = self._loop.time() + TURN_SECONDS
            while not (stream is Stream.IOPUB and self.sockets.congested):
                if not (message := guest.receive(stream)):
                    break
                with _UNUSABLE:
                    self._to_clients(stream, message)
                if self._loop.time() > deadline:
                    busy = True
                    break
        guest.mark_received()
        return busy

    def _to_clients(self, stream: Stream, message: Message) -> None:
        if message.parent.get("session") == PROBE_SESSION:
            self._settle(stream, message)
            return
        if message.header.get("session") != self._session:  # a clone of a kernel we cannot re-key
            message.header["session"] = self._session
            message.frames[0] = json.dumps(message.header).encode()
        message.frames[2] += self._salt
        if message.parent_id in self._unfinished.requests:
            self._cell_heard = self._loop.time()
        self._observer.kernel_said(message)
        if stream is Stream.IOPUB:
            self.sockets.publish(signed(self._key, message))
            if is_idle(message):
                self._unfinished.remove(message.parent_id)
            self._observer.published(message)
        elif message.route and self._is_expected(stream, message):
            self.sockets.send(_REQUESTS[stream], signed(self._key, message))
            if stream is not Stream.STDIN:
                self._unanswered.remove(message.parent_id)

    def _settle(self, stream: Stream, answer: Message) -> None:
        """The kernel has got as far as a probe, so what is still owed from before it is lost."""
        for id_ in self._lost_requests.settled_by(stream, answer):
            if owed := self._unanswered.requests.get(id_):
                self._refuse_all([owed], "ReplyLost", _LOST)
            else:
                self._end_output(id_)

    def _end_output(self, request_id: str) -> None:
        if cell := self._unfinished.requests.get(request_id):
            self._unfinished.remove(request_id)
            with _UNUSABLE:
                self.publish("status", {"execution_state": "idle"}, cell[1].header)

    def _is_expected(self, stream: Stream, message: Message) -> bool:
        if stream is Stream.STDIN:
            return sum(map(len, message.to_wire())) <= _LARGEST_PROMPT
        return message.parent_id in self._unanswered.requests  # a rewound guest answers twice

    def close(self, *, keep: bool = False) -> None:
        self._deliver()
        self._closed = True
        for handle in (self._scheduled, self._returning):
            if handle:
                handle.cancel()
        self._unanswered.close()
        self._unfinished.close()
        self._waiting.close()
        self.sockets.close(keep=keep)
