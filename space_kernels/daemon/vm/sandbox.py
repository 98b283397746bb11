"""One running VM, as the daemon talks to it: orders for its agent, and messages for its kernel."""

import asyncio
import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from space_kernels.base.text import last_lines, printable
from space_kernels.daemon.link.connection import Connection
from space_kernels.daemon.link.offsets import AdoptedEndpoint, Offsets
from space_kernels.daemon.vm.balloon import Balloon
from space_kernels.daemon.vm.pager import Pager
from space_kernels.daemon.vm.setting import remove_vm_folder
from space_kernels.daemon.workspace.local import Files
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.endpoint import HostEndpoint
from space_kernels.link.jupyter import Message, compose, json_object
from space_kernels.link.streams import Stream
from space_kernels.netns.namespaces import Namespace
from space_kernels.relay.relay import TURN_SECONDS
from space_kernels.relay.signing import signed
from space_kernels.vmm.base import Vm

T = TypeVar("T")
PATIENCE_SECONDS = 600  # importing a large library under emulation takes minutes
_DYING_SECONDS = 5
_OWN_SESSION = "space-kernels"
_LARGEST_BACKLOG = 16 * 2**20
_JUPYTER_STREAMS = (Stream.CONTROL, Stream.STDIN, Stream.SHELL, Stream.IOPUB)


class Owner(Protocol):
    def messages_arrived(self) -> None: ...

    def out_of_memory(self) -> None: ...

    def kernel_exited(self, code: int) -> None: ...

    def vm_failed(self, error: SpaceKernelsError) -> None: ...


class Sandbox:
    def __init__(
        self, vm: Vm, namespace: Namespace | None = None, link: HostEndpoint | None = None
    ) -> None:
        """For a VM that has just booted, and so has no kernel yet."""
        self.vm, self.namespace = vm, namespace
        self._owner: Owner | None = None  # with none, the kernel's messages are ours
        self.files: Files | None = None
        self.pager: Pager | None = None  # if its memory was loaded on demand
        self.cloned_from: str | None = None  # the stamp of its template's memory
        self.session, self._key = "", b""
        self.kernel_info: dict[str, Any] = {}
        self.has_process = self._has_published = False
        self._keeps_messages = False  # for an owner that is still to come
        self._behind_rewound_cell: str | None = None
        self._ahead: int | None = None  # the number of an order that nobody awaits
        self.exit_code: int | None = None
        self._last_output = ""
        self.failure: SpaceKernelsError | None = None
        self._numbers = itertools.count(time.time_ns())  # above any that the guest may still answer
        self._answers: dict[int, dict[str, Any] | None] = {}
        self._data: dict[int, bytes] = {}  # that came with an answer
        self.was_stored = False  # and carries on from there, though this VM has ended
        self._replies: dict[str, Message | None] = {}
        self._idle: set[str] = set()
        self._changed = asyncio.Event()
        self._next_turn: asyncio.Handle | None = None
        self._balloon = Balloon(vm)
        link = link or HostEndpoint()
        self._offsets = Offsets(vm.process.folder, link)
        self.connection = Connection(link, self._offsets, self._on_data, self._broke_protocol)
        self.connection.open(vm.dial)
        vm.process.exited.add_done_callback(lambda _: self._vm_exited())

    @classmethod
    def cloned(
        cls, vm: Vm, namespace: Namespace | None, key: bytes, info: dict[str, Any], origin: str
    ) -> "Sandbox":
        """A template's. It has a kernel unless `info` is empty."""
        sandbox = cls(vm, namespace)
        sandbox._key, sandbox.kernel_info, sandbox.has_process = key, info, bool(info)
        sandbox.cloned_from = origin
        return sandbox

    @classmethod
    def restored(
        cls, vm: Vm, namespace: Namespace | None, key: bytes, session: str, link: HostEndpoint
    ) -> "Sandbox":
        """A user's kernel, whose messages wait for its owner. Call `greet` next."""
        sandbox = cls(vm, namespace, link)
        sandbox._key, sandbox.session = key, session
        sandbox.has_process = sandbox._keeps_messages = True
        return sandbox

    @classmethod
    def adopted(cls, vm: Vm, namespace: Namespace | None, key: bytes, session: str) -> "Sandbox":
        """Like `restored`, for a VM that an earlier daemon left running."""
        return cls.restored(vm, namespace, key, session, AdoptedEndpoint(vm.process.folder))

    async def greet(self, seconds: float = PATIENCE_SECONDS) -> None:
        """Sets the clock. After any signal, the agent says again whether the kernel has exited."""
        await self.order("signal", number=0, set_clock=True, seconds=seconds)

    async def start_process(self, argv: list[str], env: dict[str, str], key: bytes) -> None:
        self.exit_code, self._key = None, key
        self._has_published = self._keeps_messages = False
        await self.order("start", argv=argv, env=env, key=key.decode())
        self.has_process, self.kernel_info = self.exit_code is None, {}
        # Output is lost until the agent's subscription arrives.
        while not (self._has_published and self.kernel_info):
            reply = await self.ask("kernel_info_request", {}, await_idle=False)
            self.kernel_info = reply.content

    def new_session(self) -> str:
        self.session = str(uuid.uuid4())
        return self.session

    def report_to(self, owner: Owner | None) -> None:
        """An end that has come already is reported too."""
        self._owner = owner
        if owner and self.failure:
            owner.vm_failed(self.failure)
        elif owner and self.exit_code is not None:
            owner.kernel_exited(self.exit_code)

    async def serve_files(self, files: Files | None) -> None:
        if old := self.files:
            old.close()
            await old.drain()
        self.files = files
        if files:
            files.close() if self.failure else files.pump()

    def _vm_exited(self) -> None:
        if self.pager and self.pager.failure:
            self._fail(self.pager.failure.cause, self.pager.failure.fix)
        status = self.vm.process.exited.result()
        fix = "Run `space-kernels doctor` if this happens again."
        kind = GuestCrashed if status == 0 else SpaceKernelsError
        self._fail(f"The VM stopped (status {status}).", fix, kind)

    async def is_lost(self) -> bool:
        """After a call to the VMM failed. One that is dying hangs up well before it has exited."""
        with contextlib.suppress(SpaceKernelsError):
            await self.until(lambda: self.failure, _DYING_SECONDS)
        return self.failure is not None

    def _broke_protocol(self, error: Exception) -> None:
        self._fail(f"The guest broke the link's protocol: {error}.", "Restart the kernel.")

    def _fail(
        self, cause: str, fix: str, kind: type[SpaceKernelsError] = SpaceKernelsError
    ) -> None:
        if self.failure:
            return
        self.failure = kind(cause, fix, self.vm.process.console_tail())
        self.connection.close()
        self._offsets.close()
        self._balloon.close()
        if self.files:
            self.files.close()
        self._changed.set()
        if self._owner:
            asyncio.get_running_loop().call_soon(self._owner.vm_failed, self.failure)

    def let_go(self) -> None:
        """Stop talking to the VM, and leave it running."""
        self._owner = None
        self._fail("The VM was stopped.", "Start the kernel again.")

    async def destroy(self) -> None:
        self.let_go()
        try:
            await self.vm.process.kill()
        finally:
            self.vm.close()
            if self.pager:
                await self.pager.close()
            if self.namespace:
                self.namespace.close()
            await remove_vm_folder(self.vm.process.folder)

    async def until(self, found: Callable[[], T | None], seconds: float = PATIENCE_SECONDS) -> T:
        """Wait for the guest to bring something about. Raises if it fails or takes too long."""
        try:
            async with asyncio.timeout(seconds):
                while (value := found()) is None:
                    if self.failure:
                        raise self.failure
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise SpaceKernelsError(
                f"The guest did not answer within {seconds:g} s.",
                "Check that the host is not overloaded, and that the profile has enough memory.",
                self.vm.process.console_tail(),
            ) from None
        return value

    def post(self, op: str, *data: bytes, **arguments: Any) -> int:
        """Give the agent an order, without waiting for its answer."""
        number = next(self._numbers)
        order = {"id": number, "op": op, **arguments}
        self.connection.send(Stream.AGENT, [json.dumps(order).encode(), *data])
        return number

    async def order(
        self,
        op: str,
        *,
        set_clock: bool = False,
        seconds: float = PATIENCE_SECONDS,
        **arguments: Any,
    ) -> dict[str, Any]:
        if set_clock:
            await self.until(lambda: self.connection.endpoint.connected or None, seconds)
            arguments["now"] = time.time()
        number = self.post(op, **arguments)
        self._answers[number] = None
        try:
            answer = await self.until(lambda: self._answers[number], seconds)
        finally:
            del self._answers[number]
        if "error" in answer:
            self._require_kernel()
            raise GuestError(str(answer["error"]))
        return answer

    async def work(
        self, request: dict[str, Any], data: bytes = b"", seconds: float = PATIENCE_SECONDS
    ) -> tuple[dict[str, Any], bytes]:
        """A request for the guest's worker. Its answer is not checked here."""
        number = self.post("work", data, request=request)
        self._answers[number] = None
        try:
            answer = await self.until(lambda: self._answers[number], seconds)
            return answer, self._data.get(number, b"")
        finally:
            del self._answers[number]
            self._data.pop(number, None)

    def order_ahead(self, op: str, **arguments: Any) -> None:
        """Clients' messages wait for its answer, so the caller need not. A failure ends the VM."""
        self._ahead = self.post(op, now=time.time(), **arguments)

    async def catch_up(self, seconds: float) -> None:
        await self.until(lambda: self._ahead is None or None, seconds)

    def _require_kernel(self) -> None:
        if self.exit_code is not None:
            raise SpaceKernelsError(
                f"The kernel exited with status {self.exit_code} while it was starting.",
                "Check the profile's image and preload, and that it has enough memory.",
                self._last_output,
            )

    async def ask(self, kind: str, content: dict[str, Any], *, await_idle: bool = True) -> Message:
        """Make a request of the kernel on our own account. No client sees any part of it."""
        request = compose(kind, content, _OWN_SESSION, route=[])
        self._replies[request.id] = None
        self.send(Stream.SHELL, request)

        def finished() -> Message | None:
            self._require_kernel()
            return self._replies[request.id] if request.id in self._idle or not await_idle else None

        try:
            return await self.until(finished)
        finally:
            del self._replies[request.id]
            self._idle.discard(request.id)

    def tell(self, stream: Stream, kind: str) -> None:
        self.send(stream, compose(kind, {}, _OWN_SESSION, route=[]))

    def await_rewound_cell(self) -> None:
        """The cell that was running in the snapshot has ended once this request is answered."""
        request = compose("kernel_info_request", {}, _OWN_SESSION, route=[])
        self._behind_rewound_cell = request.id
        self.send(Stream.SHELL, request)

    @property
    def runs_rewound_cell(self) -> bool:
        return self._behind_rewound_cell is not None and self.has_process

    def has_room(self, stream: Stream) -> bool:
        return self._ahead is None and self.connection.endpoint.backlog(stream) < _LARGEST_BACKLOG

    def send(self, stream: Stream, message: Message) -> None:
        self.connection.send(stream, signed(self._key, message))

    def _arrivals(self, stream: Stream) -> Iterator[list[bytes]]:
        """As many as fit in a turn, so that a flood cannot starve other kernels."""
        deadline = time.monotonic() + TURN_SECONDS
        while not self.failure and (parts := self.connection.receive(stream)) is not None:
            yield parts
            if time.monotonic() > deadline:
                loop = asyncio.get_running_loop()
                self._next_turn = self._next_turn or loop.call_soon(self._take_turn)
                return

    def _take_turn(self) -> None:
        self._next_turn = None
        self._on_data()

    def receive(self, stream: Stream) -> Message | None:
        is_quiet = self.connection.endpoint.is_quiet(stream)
        return None if is_quiet else next(self._messages(stream), None)

    def _messages(self, stream: Stream) -> Iterator[Message]:
        for parts in self._arrivals(stream):
            try:
                message = Message.from_wire(parts)
            except ValueError:
                continue
            if stream is Stream.IOPUB:
                self._has_published = True
            if message.parent.get("session") == _OWN_SESSION:
                self._own_message(stream, message)
            elif message.type != "iopub_welcome":  # the relay welcomes each client itself
                yield message

    def mark_received(self) -> None:
        self._offsets.write()

    def _own_message(self, stream: Stream, message: Message) -> None:
        if message.parent_id == self._behind_rewound_cell:
            self._behind_rewound_cell = None
        if message.parent_id not in self._replies:
            return
        if stream is Stream.SHELL:
            self._replies[message.parent_id] = message
        elif message.type == "status" and message.content.get("execution_state") == "idle":
            self._idle.add(message.parent_id)
        self._changed.set()

    def _on_data(self) -> None:
        if self.files:
            self.files.pump()
        if self._owner:
            self._owner.messages_arrived()
        elif self._replies or not self._keeps_messages:
            for stream in _JUPYTER_STREAMS:
                for _ in self._messages(stream):
                    pass
        for parts in self._arrivals(Stream.AGENT):
            try:
                self._agent_said(json_object(b"".join(parts[:1])), b"".join(parts[1:]))
            except (ValueError, TypeError, KeyError, OverflowError):
                self._broke_protocol(ValueError("the agent's answer is malformed"))
        self._changed.set()

    def _agent_said(self, words: dict[str, Any], data: bytes) -> None:
        if words.get("id") in self._answers:
            self._answers[words["id"]] = words
            if data:
                self._data[words["id"]] = data
        elif self._ahead and words.get("id") == self._ahead:
            if "error" in words:
                error = GuestError(str(words["error"]))
                self._fail(error.cause, error.fix)
            else:
                self._ahead = None
        elif words.get("event") == "exited" and self.exit_code is None:
            self._last_output = last_lines(str(words["output"]).encode(errors="replace"))
            self.exit_code = max(-255, min(255, int(words["code"])))
            self.has_process, self._behind_rewound_cell = False, None
            if self._owner:
                self._owner.kernel_exited(self.exit_code)
        elif words.get("event") == "out_of_memory" and self._owner:
            self.mark_received()
            self._owner.out_of_memory()
        elif words.get("event") == "balloon":
            self._balloon.resize(int(words["size"]))


class GuestCrashed(SpaceKernelsError):
    """Its own Linux ended the VM, as after a panic."""


class GuestError(SpaceKernelsError):
    """The agent could not carry out an order."""

    def __init__(self, reason: str) -> None:
        self.reason = printable(reason[:2000])
        super().__init__(f"The guest reported {self.reason}.", "Check the profile and its image.")
