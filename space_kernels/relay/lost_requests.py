"""Finds out which of an earlier daemon's requests the kernel will never answer.

A kernel serves each queue in order. So a probe goes to the back of each queue that has requests
in doubt, and whatever is still owed when the probe has been served was lost.
"""

import json
from dataclasses import dataclass, field

from space_kernels.link.jupyter import Message, compose
from space_kernels.link.streams import Stream

PROBE_SESSION = "space-kernels-probe"


def is_idle(message: Message) -> bool:
    is_status = message.type == "status" and len(message.frames[3]) < 1024
    return is_status and message.content.get("execution_state") == "idle"


@dataclass
class _Queue:
    stream: Stream
    subshell: str | None
    requests: list[str]
    # Replies and output travel apart, and the probe must come to the end of both.
    awaited: set[Stream] = field(default_factory=set)


class LostRequests:
    def __init__(self, requests: list[tuple[Stream, Message]]) -> None:
        self._unprobed: dict[tuple[Stream, str | None], _Queue] = {}
        self._probed: dict[str, _Queue] = {}
        for stream, request in requests:
            named = request.header.get("subshell_id")
            place = stream, named if isinstance(named, str) else None
            self._unprobed.setdefault(place, _Queue(*place, [])).requests.append(request.id)

    def new_probes(self) -> list[tuple[Stream, Message]]:
        probes = []
        for queue in self._unprobed.values():
            probe = compose("kernel_info_request", {}, PROBE_SESSION, route=[])
            if queue.subshell:
                probe.frames[0] = json.dumps(
                    probe.header | {"subshell_id": queue.subshell}
                ).encode()
            is_shell = queue.stream is Stream.SHELL
            queue.awaited = {queue.stream, Stream.IOPUB} if is_shell else {queue.stream}
            self._probed[probe.id] = queue
            probes.append((queue.stream, probe))
        self._unprobed.clear()
        return probes

    def settled_by(self, stream: Stream, answer: Message) -> list[str]:
        """The ids of the requests about which the kernel will now say no more."""
        if not (queue := self._probed.get(answer.parent_id)):
            return []
        if stream is not Stream.IOPUB or is_idle(answer):
            queue.awaited.discard(stream)
        return [] if queue.awaited else self._probed.pop(answer.parent_id).requests
