"""Carries messages between a kernel's clients and its guest. The signing key stays on this side."""

import asyncio
import contextlib
import json
from collections import deque
from pathlib import Path
from typing import Any, Protocol, cast

from space_kernels.link.jupyter import TOO_LARGE, Message, compose, error_content
from space_kernels.link.streams import MessageTooLargeError, Stream
from space_kernels.relay.doubts import PROBE_SESSION, Doubts, is_idle
from space_kernels.relay.signing import signed, verified
from space_kernels.relay.sockets import ClientSockets
from space_kernels.relay.unanswered import Unanswered

_REQUESTS = {Stream.CONTROL: "control", Stream.STDIN: "stdin", Stream.SHELL: "shell"}
_CHANNELS = _REQUESTS | {Stream.IOPUB: "iopub"}
_MOST_HELD = 1000
_LARGEST_PROMPT = 2**16
_BATCH = 100  # messages in one turn, so that a flood cannot starve other kernels
_RECONNECT_SECONDS = 1.0
STALL_SECONDS = 5.0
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
        self._session = session
        self._held: dict[Stream, deque[Message]] = {stream: deque() for stream in _REQUESTS}
        self._unpublished: deque[list[bytes]] = deque()
        self._stall: asyncio.TimerHandle | None = None
        self._scheduled: asyncio.Handle | None = None
        self._closed = False
        # Clients of an earlier daemon need a moment to find the new sockets.
        self._reconnected = self._loop.time() + (_RECONNECT_SECONDS if folder.exists() else 0)
        self.sockets = ClientSockets(folder, self.pump_soon, owner)
        self._unanswered = Unanswered(folder / "unanswered")
        # Cells whose output has not ended. Clients wait for that as well as for the reply.
        self._unfinished = Unanswered(folder / "unfinished")
        self._doubts = Doubts(
            [*self._unanswered.requests.values(), *self._unfinished.requests.values()]
        )
        self._returning: asyncio.TimerHandle | None = None
        if self._loop.time() < self._reconnected:
            self._returning = self._loop.call_at(self._reconnected, self._clients_returned)
        # Those that wait for a guest. Their code went with the last daemon.
        self._waiting = Unanswered(folder / "waiting")
        if lost := self._waiting.take_all():
            text = "The daemon stopped before this request reached the kernel. Send it again."
            self._loop.call_at(self._reconnected, self._refuse_all, lost, "KernelUnavailable", text)

    @property
    def has_held(self) -> bool:
        return any(self._held.values())

    @property
    def has_work(self) -> bool:
        return self.has_held or any(
            s is Stream.SHELL for s, _ in self._unanswered.requests.values()
        )

    async def clients_reconnected(self) -> None:
        await asyncio.sleep(self._reconnected - self._loop.time())

    def _clients_returned(self) -> None:
        self._returning = None
        self.pump_soon()

    def attach(self, guest: Guest) -> None:
        self._guest, self._session = guest, guest.session
        for stream, probe in self._doubts.new_probes():
            guest.send(stream, probe)
        self.pump_soon()

    def detach(self) -> None:
        """Clients' messages wait from now on."""
        while self._guest and self._from_guest(self._guest):
            pass
        self._guest = None

    def forget_shutdown_requests(self) -> None:
        """One that was meant for the last process must not end the next."""
        self._from_clients(Stream.CONTROL)
        held = self._held[Stream.CONTROL]
        self._held[Stream.CONTROL] = deque(m for m in held if m.type != "shutdown_request")

    def notify(self, text: str, parent: dict[str, Any] | None = None) -> None:
        """Show a line under a cell, by default the one that is running."""
        if len(self._unpublished) > _BATCH:  # a guest can cause notices without end
            return
        owed = self._unanswered.requests.values()
        cells = (request.header for _, request in owed if request.type == "execute_request")
        self.publish("stream", {"name": "stderr", "text": text + "\n"}, parent or next(cells, {}))

    def fail_sent(self, name: str, text: str) -> None:
        """End each request that the guest will never answer, so that no client waits for ever."""
        lost = list(self._unanswered.requests.values())
        self.forget_unanswered()
        if self._loop.time() < self._reconnected:
            self._loop.call_at(self._reconnected, self._refuse_all, lost, name, text)
        else:
            self._refuse_all(lost, name, text)

    def fail_held(self, name: str, text: str) -> None:
        for stream, held in self._held.items():
            self._refuse_all([(stream, m) for m in held if m.type.endswith("_request")], name, text)
            held.clear()
        self._waiting.take_all()

    def forget_unanswered(self) -> None:
        self._unanswered.take_all()
        self._unfinished.take_all()
        self._doubts = Doubts([])

    def _refuse_all(self, requests: list[tuple[Stream, Message]], name: str, text: str) -> None:
        for stream, request in [] if self._closed else requests:
            content = error_content(name, text)
            if request.type == "execute_request":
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
        self._unanswered.remove(request.id)
        self._unfinished.remove(request.id)

    def publish(self, kind: str, content: dict[str, Any], parent: dict[str, Any]) -> None:
        self._publish(compose(kind, content, self._session, parent))
        self.pump_soon()

    def _publish(self, message: Message) -> None:
        self._unpublished.append(signed(self._key, message))
        self._flush_iopub()

    def _flush_iopub(self) -> None:
        """Output waits for a slow client, but not for one that has stopped reading."""
        while self._unpublished and self.sockets.send("iopub", self._unpublished[0]):
            self._unpublished.popleft()
            if self._stall:
                self._stall.cancel()
                self._stall = None
        if self._unpublished and not self._stall:
            self._stall = self._loop.call_later(STALL_SECONDS, self._give_up_waiting)

    def _give_up_waiting(self) -> None:
        self._stall = None
        self.sockets.publish_past_full_queues(self._unpublished.popleft())
        self.pump_soon()

    def pump_soon(self) -> None:
        if not self._scheduled and not self._closed:
            self._scheduled = self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._scheduled = None
        self._flush_iopub()
        busy = bool(self._guest and self._from_guest(self._guest))
        for stream in _REQUESTS:
            busy |= self._from_clients(stream)
        if beat := self.sockets.receive("hb"):
            self.sockets.send("hb", beat)
        if (subscription := self.sockets.receive("iopub")) and subscription[0][:1] == b"\1":
            topic = subscription[0][1:]
            content = {"subscription": topic.decode(errors="replace")}
            self._publish(compose("iopub_welcome", content, self._session, route=[topic]))
        if busy or beat or subscription:
            self.pump_soon()

    def _from_clients(self, stream: Stream) -> bool:
        held, busy = self._held[stream], False
        while len(held) < _MOST_HELD and (parts := self.sockets.receive(_REQUESTS[stream])):
            if not (message := verified(self._key, parts)):
                return True
            if not self._observer.client_said(stream, message):
                held.append(message)
                is_next = len(held) == 1 and self._guest and self._guest.has_room(stream)
                if is_next:
                    self._to_guest(cast(Guest, self._guest), stream, held.pop())
                    busy = True
                elif message.type.endswith("_request"):
                    self._waiting.add(stream, message)
        while held and self._guest and self._guest.has_room(stream):
            self._to_guest(self._guest, stream, held.popleft())
            busy = True
        return busy

    def _to_guest(self, guest: Guest, stream: Stream, message: Message) -> None:
        if is_request := message.type.endswith("_request"):
            self._unanswered.add(stream, message)
            self._waiting.remove(message.id)
        if message.type == "execute_request":
            self._unfinished.add(stream, message)
        try:
            guest.send(stream, message)
        except MessageTooLargeError:
            if is_request:
                self._refuse_all([(stream, message)], "MessageTooLarge", TOO_LARGE)
            else:
                self.notify(TOO_LARGE)

    def _from_guest(self, guest: Guest) -> bool:
        if self._returning:
            return False
        busy = False
        # Output first: it was usually written before the reply that arrived with it.
        for stream in reversed(_CHANNELS):
            for _ in range(_BATCH):
                if stream is Stream.IOPUB and self._unpublished:
                    break
                if not (message := guest.receive(stream)):
                    break
                guest.mark_received()
                with contextlib.suppress(ValueError, RecursionError):  # it costs only itself
                    self._to_clients(stream, message)
                busy = True
        return busy

    def _to_clients(self, stream: Stream, message: Message) -> None:
        if message.parent.get("session") == PROBE_SESSION:
            self._settle(stream, message)
            return
        if message.header.get("session") != self._session:  # a clone of a kernel we cannot re-key
            message.header["session"] = self._session
            message.frames[0] = json.dumps(message.header).encode()
        self._observer.kernel_said(message)
        if stream is Stream.IOPUB:
            self._publish(message)
            if is_idle(message):
                self._unfinished.remove(message.parent_id)
        elif message.route and self._is_expected(stream, message):
            self.sockets.send(_REQUESTS[stream], signed(self._key, message))
            if stream is not Stream.STDIN:
                self._unanswered.remove(message.parent_id)

    def _settle(self, stream: Stream, answer: Message) -> None:
        """The kernel has got as far as a probe, so what is still owed from before it is lost."""
        for id_ in self._doubts.settled_by(stream, answer):
            if owed := self._unanswered.requests.get(id_):
                self._refuse_all([owed], "ReplyLost", _LOST)
            elif cell := self._unfinished.requests.get(id_):
                self.publish("status", {"execution_state": "idle"}, cell[1].header)
                self._unfinished.remove(id_)

    def _is_expected(self, stream: Stream, message: Message) -> bool:
        if stream is Stream.STDIN:
            return sum(map(len, message.to_wire())) <= _LARGEST_PROMPT
        return message.parent_id in self._unanswered.requests  # a rewound guest answers twice

    def close(self, *, keep: bool = False) -> None:
        self._closed = True
        for handle in (self._stall, self._scheduled, self._returning):
            if handle:
                handle.cancel()
        self._unanswered.close()
        self._unfinished.close()
        self._waiting.close()
        self.sockets.close(keep=keep)
