"""How far a VM's link has got, kept so that the next daemon can carry on if this one is killed.

The file holds offsets and no content. It is never synced: it need only last as long as the VM.
"""

import contextlib
import os
import struct
from collections import deque
from pathlib import Path

from space_kernels.link.endpoint import HostEndpoint
from space_kernels.link.streams import WINDOW, LinkError, Receiver, Stream
from space_kernels.workspace import calls

_NAME, _FORMAT = "marks", 1
# Format, epoch, the end of the last workspace call taken, then three offsets for each stream:
# bytes dealt with, bytes acknowledged, and bytes queued for the guest.
_LAYOUT = struct.Struct(f"<B8sQ{3 * len(Stream)}Q")


def _taken(receiver: Receiver) -> int:
    return receiver.received - len(receiver.inbox)


class AdoptedEndpoint(HostEndpoint):
    """Stays in the last daemon's epoch, unless part of a message went with that daemon."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.calls_taken = 0
        self._queued: list[int] | None = None  # until the guest has said what it received
        try:
            version, epoch, taken, *offsets = _LAYOUT.unpack((folder / _NAME).read_bytes())
        except (OSError, struct.error):
            return
        dealt_with, acknowledged = offsets[0::3], offsets[1::3]
        if version == _FORMAT and all(map(int.__le__, acknowledged, dealt_with)):
            self.epoch, self.calls_taken, self._queued = epoch, taken, offsets[2::3]
            for receiver, offset in zip(self.receivers, dealt_with, strict=True):
                receiver.received = receiver.acknowledged = offset

    @property
    def is_settled(self) -> bool:
        return self._queued is None

    def _read_greeting(self) -> bool:
        epoch = self.epoch
        found = super()._read_greeting()
        if self.epoch != epoch:
            self.greet()
        return found

    def _resume(self, offsets: list[int]) -> None:
        queued, self._queued = self._queued, None
        if queued is None:
            super()._resume(offsets)
        elif queued == offsets[0::2]:
            for sender, received, acknowledged in zip(
                self.senders, queued, offsets[1::2], strict=True
            ):
                if not 0 <= received - acknowledged <= WINDOW:
                    raise LinkError("an acknowledgement is out of range")
                sender.acknowledged = acknowledged
                # It has these bytes, so they are never sent.
                sender.backlog = bytes(received - acknowledged) + sender.backlog
            super()._resume(offsets)
        else:
            self.epoch, self.calls_taken = os.urandom(len(self.epoch)), 0
            self.receivers = [Receiver(each.largest) for each in self.receivers]


class Offsets:
    def __init__(self, folder: Path, endpoint: HostEndpoint) -> None:
        self._path, self._endpoint = folder / _NAME, endpoint
        self._open_calls: deque[int] = deque()  # where each unanswered workspace call begins
        self._file: int | None = None
        self._written = b""
        self._closed = False

    @property
    def _taken_before(self) -> int:
        return self._endpoint.calls_taken if isinstance(self._endpoint, AdoptedEndpoint) else 0

    def next_call(self) -> list[bytes] | None:
        """A workspace call counts as dealt with only once it is answered."""
        start = _taken(self._endpoint.receivers[Stream.FILES])
        if (call := self._endpoint.next_message(Stream.FILES)) is None:
            return None
        self._open_calls.append(start)
        self.write()
        is_repeat = start < self._taken_before and call and len(call[0]) == calls.HEADER.size
        return calls.repeated(call) if is_repeat else call

    def call_answered(self) -> None:
        if self._open_calls:
            self._open_calls.popleft()

    def write(self) -> None:
        """Call this before anything leaves the daemon that the last offsets do not cover."""
        link = self._endpoint
        if self._closed or not (link.connected or self._written):  # its offsets may not be settled
            return
        offsets = [
            offset
            for in_, out in zip(link.receivers, link.senders, strict=True)
            for offset in (_taken(in_), in_.acknowledged, out.acknowledged + out.kept)
        ]
        taken = max(offsets[3 * Stream.FILES], self._taken_before)
        if self._open_calls:
            offsets[3 * Stream.FILES] = self._open_calls[0]
        packed = _LAYOUT.pack(_FORMAT, link.epoch, taken, *offsets)
        if packed == self._written:
            return
        self._written = packed
        try:
            # Not a mapping: a full disk would then be a SIGBUS, and a kill could tear them.
            if self._file is None:
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._file, packed, 0)
        except OSError:  # none are better than old ones
            self._release()
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _release(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def close(self) -> None:
        self._closed = True
        self._release()
