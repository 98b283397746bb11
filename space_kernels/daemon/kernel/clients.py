"""What a kernel's clients see of it: the relay, notices, and answers given while it sleeps."""

import json
from pathlib import Path
from typing import Protocol

from space_kernels.daemon.kernel import notices
from space_kernels.daemon.storage.formats import Record
from space_kernels.link.jupyter import Message
from space_kernels.link.streams import Stream
from space_kernels.relay.relay import Relay
from space_kernels.vmm.choice import EMULATED

_WORK = ("execute_request", "comm_open", "comm_msg", "input_reply")


class Behind(Protocol):
    @property
    def asleep(self) -> bool: ...

    def worked(self) -> None: ...

    def wanted(self) -> None: ...

    def shut_down_asleep(self) -> None: ...


class Front:
    def __init__(self, record: Record, sockets: Path, behind: Behind) -> None:
        self._record, self._behind = record, behind
        self._last_notice: tuple[str, str] | None = None
        self._for_next_cell: list[str] = []
        self.awaits_input = False
        self.relay = Relay(
            sockets / record.folder, record.key.encode(), self, record.session, record.owner
        )

    def tell_next_cell(self, text: str) -> None:
        if text not in self._for_next_cell:
            self._for_next_cell = [*self._for_next_cell[-4:], text]

    def forget_notices(self) -> None:
        self._for_next_cell.clear()
        self.awaits_input = False

    def _labelled(self, info: dict[str, object]) -> dict[str, object]:
        if self._record.blueprint.vmm != "qemu":
            return info
        return info | {"banner": f"{info.get('banner', '')}\n{EMULATED}\n"}

    def client_said(self, stream: Stream, message: Message) -> bool:
        self.awaits_input &= message.type != "input_reply"
        if not self._behind.asleep:
            if message.type in _WORK:
                self._behind.worked()
            return False
        if message.type == "kernel_info_request":
            self.relay.answer(stream, message, self._labelled(self._record.blueprint.kernel_info))
        elif message.type == "shutdown_request":
            restart = bool(message.content.get("restart"))
            self.relay.answer(stream, message, {"status": "ok", "restart": restart})
            self._behind.shut_down_asleep()
        else:
            self._behind.worked()
            self._behind.wanted()
            return False
        return True

    def kernel_said(self, message: Message) -> None:
        if message.type == "kernel_info_reply":
            message.frames[3] = json.dumps(self._labelled(message.content)).encode()
        elif message.type == "input_request":
            self.awaits_input = True
        elif message.type == "execute_reply":
            self.awaits_input = False
            self._behind.worked()
        elif message.type == "status":
            if message.parent.get("msg_type") == "execute_request":  # it may outlast its reply
                self._behind.worked()
        elif message.type == "execute_input":
            while self._for_next_cell:
                self.relay.notify(self._for_next_cell.pop(0), message.parent)
        elif text := notices.about(message, self._record.blueprint.profile):
            last, self._last_notice = self._last_notice, (message.parent_id, text)
            if last != self._last_notice:
                self.relay.notify(text, message.parent)
