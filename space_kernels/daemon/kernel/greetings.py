"""Answers what JupyterLab asks of a kernel as a page opens, so that it need not wake."""

import json

from space_kernels.daemon.storage.formats import Record
from space_kernels.link.jupyter import Message
from space_kernels.link.streams import Stream
from space_kernels.relay.relay import Relay

_WIDGETS = "jupyter.widget.control"  # through which a page asks for the state of all widgets
_LARGEST_INFO = 2**12


def learn(message: Message, record: Record) -> bool:
    """Takes note of what a kernel says. True if that has changed the record."""
    before = record.may_have_comms, record.debug_info
    if message.type == "comm_open":
        record.may_have_comms = True
    elif message.type == "debug_reply":
        content = message.content
        body = content.get("body") if content.get("command") == "debugInfo" else None
        is_off = isinstance(body, dict) and body.get("isStarted") is False
        is_small = len(message.frames[3]) <= _LARGEST_INFO
        record.debug_info = json.dumps(content) if is_off and is_small else ""
    return before != (record.may_have_comms, record.debug_info)


def answer(relay: Relay, stream: Stream, request: Message, record: Record) -> bool:
    """False if only the kernel can."""
    kind, content = request.type, request.content
    if kind == "debug_request" and content.get("command") == "debugInfo" and record.debug_info:
        relay.answer(
            stream, request, json.loads(record.debug_info) | {"request_seq": content.get("seq")}
        )
    elif record.may_have_comms:
        return False
    elif kind == "comm_info_request":
        relay.answer(stream, request, {"status": "ok", "comms": {}})
    elif kind == "comm_open" and content.get("target_name") == _WIDGETS:
        relay.publish("comm_close", {"comm_id": content.get("comm_id"), "data": {}}, request.header)
        relay.publish("status", {"execution_state": "idle"}, request.header)
    elif kind == "comm_msg" and content.get("data") == {"method": "request_states"}:
        relay.publish("status", {"execution_state": "idle"}, request.header)
    else:
        return False
    return True
