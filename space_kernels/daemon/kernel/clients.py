"""What a kernel's clients see of it: the relay, notices, and answers given while it sleeps."""

import asyncio
import json
from pathlib import Path
from typing import Any, Protocol

from space_kernels.daemon.kernel import file_notices, greetings, notices
from space_kernels.daemon.storage.formats import Record
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.jupyter import Message
from space_kernels.link.streams import Stream
from space_kernels.protocol.calls import BRIDGED, NOTICE
from space_kernels.relay.lost_requests import is_idle
from space_kernels.relay.relay import Guest, Relay
from space_kernels.vmm.choice import EMULATED
from space_kernels.workspace.host.notices import Notice

_WORK = ("execute_request", "comm_open", "comm_msg", "input_reply")
_FILE_NOTICE_SECONDS = 1.0  # in which a miss may turn out to be the start of a write


class Listener(Protocol):
    def worked(self) -> None: ...

    def wanted(self) -> None: ...

    def shut_down_asleep(self) -> None: ...

    def record_changed(self) -> None: ...

    def obstacle_to_sharing(self, folder: str, write: bool) -> SpaceKernelsError | None: ...

    def folder_wanted(self) -> None: ...

    def signs_for(self, key_id: str) -> bool: ...

    def cell_asked_for(self, request: Message) -> None: ...

    def published(self, message: Message) -> None: ...


class Clients:
    def __init__(self, record: Record, sockets: Path, listener: Listener, *, asleep: bool) -> None:
        self._record, self._listener = record, listener
        self._last_notice: tuple[str, str] | None = None
        self.asleep = asleep  # the guest hears nothing until a request has woken it
        self.awaits_input = False
        self.requests = 0  # of the guest's worker, that are in flight
        self._for_requests: list[str] = []
        self.file_notices = file_notices.FileNotices()
        self._cell: dict[str, Any] | None = None  # the header of the one that is running
        self._file_timer: asyncio.TimerHandle | None = None
        self.relay = Relay(
            sockets / record.folder, record.key.encode(), self, record.session, record.owner
        )

    def hold(self, *, asleep: bool) -> None:
        self.relay.detach()
        self.asleep = asleep

    def serve(self, guest: Guest) -> None:
        self.asleep = False
        self.relay.attach(guest)

    def forget_process(self) -> None:
        self.hold(asleep=False)
        self.relay.fail_sent("KernelDied", "The kernel was restarted.", quietly=True)
        self._record.notices, self.awaits_input = {}, False
        self._record.debug_info = ""
        self.file_notices, self._cell = file_notices.FileNotices(), None

    def refuse_all(self, name: str, text: str) -> None:
        self.relay.fail_sent(name, text)
        self.relay.fail_held(name, text)

    def tell(self, kind: str, text: str) -> None:
        """Under the cell that runs, or else under the next."""
        if self.relay.runs_cell:
            self.relay.notify(text)
        else:
            self.tell_next_cell(kind, text)

    def tell_now(self, text: str) -> None:
        """Of something that a cell or a command has just met."""
        self.relay.notify(text)
        if self.requests and text not in self._for_requests:
            self._for_requests = [*self._for_requests, text][: file_notices.MOST_LINES]

    def take_for_request(self, *, has_ended: bool, has_failed: bool) -> list[str]:
        texts, self._for_requests = self._for_requests, []
        if self.file_notices and not self.relay.runs_cell:
            texts += self._take_about_files(has_ended=has_ended, has_failed=has_failed)
        return texts

    def tell_next_cell(self, kind: str, text: str) -> None:
        """It is kept in the record, for whichever daemon sees that cell."""
        self._record.notices = notices.with_another(self._record.notices, kind, text)

    def file_differs(self, notice: Notice) -> None:
        self.file_notices.add(notice, in_cell=self.relay.runs_cell or self.requests > 0)
        self._tell_files_soon()

    def _tell_files_soon(self) -> None:
        if self.file_notices and not self._file_timer:
            later = asyncio.get_running_loop().call_later
            self._file_timer = later(_FILE_NOTICE_SECONDS, self._tell_files)

    def _tell_files(self, *, has_ended: bool = False, has_failed: bool = False) -> None:
        """With no cell to show them under, they wait for the next."""
        if self._file_timer:
            self._file_timer.cancel()
        self._file_timer = None
        if not (self._cell and self.relay.owes(self._cell.get("msg_id", ""))):
            return
        for text in self._take_about_files(has_ended=has_ended, has_failed=has_failed):
            self.relay.notify(text, self._cell, **{NOTICE: notices.FILES})

    def _take_about_files(self, **outcome: bool) -> list[str]:
        record, wanted = self._record, self.file_notices.wanted.copy()
        due, obstacle = self.file_notices.take(**outcome), self._listener.obstacle_to_sharing
        if self.file_notices.wanted != wanted:
            self._listener.folder_wanted()
        return [file_notices.text_of(n, record.id, record.spec.profile.name, obstacle) for n in due]

    def _follow_cell(self, message: Message) -> None:
        if message.type == "execute_input" and self.relay.owes(message.parent_id):
            self._cell = message.parent
            self.file_notices.begin_cell()
            self._tell_files_soon()
        elif not self._cell or message.parent_id != self._cell.get("msg_id"):
            return
        elif message.type == "error":
            error, spec = str(message.content.get("evalue")), self._record.spec
            missed = file_notices.not_found(error, spec.shares) if spec.agent >= 2 else None
            if missed:
                self.file_notices.add(missed, in_cell=True)
            self._tell_files(has_ended=True, has_failed=True)
        elif self.file_notices and is_idle(message):
            self._tell_files(has_ended=True)

    def _labelled(self, info: dict[str, object]) -> dict[str, object]:
        if self._record.spec.vmm != "qemu":
            return info
        return info | {"banner": f"{info.get('banner', '')}\n{EMULATED}\n"}

    def _notice_about(self, message: Message) -> str | None:
        if BRIDGED in self._record.labels and (text := notices.about_bridged(message)):
            return text
        spec = self._record.spec
        text = notices.about(message, spec.profile)
        text = text or notices.about_presigned(message, self._listener.signs_for)
        return text if text or spec.network else notices.about_no_network(message)

    def client_said(self, stream: Stream, message: Message) -> bool:
        self.awaits_input &= message.type != "input_reply"
        if message.type == "execute_request":
            self._listener.cell_asked_for(message)
        if not self.asleep:
            if message.type in _WORK:
                self._listener.worked()
            return False
        if message.type == "kernel_info_request":
            self.relay.answer(stream, message, self._labelled(self._record.spec.kernel_info))
        elif message.type == "shutdown_request":
            restart = bool(message.content.get("restart"))
            self.relay.answer(stream, message, {"status": "ok", "restart": restart})
            self._listener.shut_down_asleep()
        elif not greetings.answer(self.relay, stream, message, self._record):
            self._listener.worked()
            self._listener.wanted()
            return False
        return True

    def published(self, message: Message) -> None:
        self._listener.published(message)

    def kernel_said(self, message: Message) -> None:
        self._follow_cell(message)
        if greetings.learn(message, self._record):
            self._listener.record_changed()
        if message.type == "kernel_info_reply":
            message.frames[3] = json.dumps(self._labelled(message.content)).encode()
        elif message.type == "input_request":
            self.awaits_input = True
        elif message.type == "execute_reply":
            self.awaits_input = False
            self._listener.worked()
        elif message.type == "status":
            if message.parent.get("msg_type") == "execute_request":  # it may outlast its reply
                self._listener.worked()
        elif message.type == "execute_input":
            if self._record.notices and self.relay.owes(message.parent_id):
                pending, self._record.notices = self._record.notices, {}
                for kind, notice in pending.items():
                    self.relay.notify(notice, message.parent, **{NOTICE: kind})
                self._listener.record_changed()
        elif text := self._notice_about(message):
            last, self._last_notice = self._last_notice, (message.parent_id, text)
            if last != self._last_notice:
                self.relay.notify(text, message.parent)
