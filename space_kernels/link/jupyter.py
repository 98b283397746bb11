"""Jupyter messages as they cross the link: the wire format, unsigned, and notices in its form."""

import contextlib
import json
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from space_kernels.link.streams import LARGEST_JUPYTER_MESSAGE

DELIMITER = b"<IDS|MSG>"
_LARGEST_HEADER, _LARGEST_PARSED = 2**16, 2**20
_LONGEST_ID = 256
TOO_LARGE = (
    f"A message was dropped because it is larger than {LARGEST_JUPYTER_MESSAGE // 2**20} MiB. "
    "Move large data through a file."
)
_decode = json.JSONDecoder().decode  # json.loads would first work out the encoding


def json_object(data: bytes) -> dict[str, Any]:
    try:
        value = _decode(data.decode(errors="surrogatepass"))
    except RecursionError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


@dataclass
class Message:
    """Only the headers are decoded: content can be huge, and is rarely any business of ours."""

    route: list[bytes]  # the client's identity, or the topic on iopub
    frames: list[bytes]  # header, parent header, metadata, content, then buffers
    header: dict[str, Any] = field(init=False)
    parent: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        if len(self.frames) < 4 or max(map(len, self.frames[:2])) > _LARGEST_HEADER:
            raise ValueError("not a Jupyter message")
        self.header, self.parent = json_object(self.frames[0]), json_object(self.frames[1])

    @classmethod
    def from_wire(cls, parts: list[bytes]) -> "Message":
        """Raises ValueError for anything else."""
        split = parts.index(DELIMITER)
        return cls(parts[:split], parts[split + 2 :])

    def to_wire(self, signature: bytes = b"") -> list[bytes]:
        return [*self.route, DELIMITER, signature, *self.frames]

    @property
    def type(self) -> str:
        return str(self.header.get("msg_type"))

    @property
    def id(self) -> str:
        return str(self.header.get("msg_id"))

    @property
    def parent_id(self) -> str:
        return str(self.parent.get("msg_id"))

    @property
    def content(self) -> dict[str, Any]:
        """Empty if it is malformed, or too large to be worth the memory that parsing takes."""
        try:
            return json_object(self.frames[3]) if len(self.frames[3]) <= _LARGEST_PARSED else {}
        except ValueError:
            return {}

    @property
    def cell_id(self) -> str:
        """Of the notebook's cell that a request runs, if its client says."""
        with contextlib.suppress(ValueError):
            found = json_object(self.frames[2][:_LARGEST_HEADER]).get("cellId")
            if isinstance(found, str) and found.isprintable() and len(found) <= _LONGEST_ID:
                return found
        return ""

    @property
    def execution_count(self) -> int | None:
        found = self.content.get("execution_count")
        return found if isinstance(found, int) and 0 <= found < 2**31 else None


def compose(
    kind: str,
    content: dict[str, Any],
    session: str,
    parent: dict[str, Any] | None = None,
    route: list[bytes] | None = None,
) -> Message:
    header = {
        "msg_id": uuid.uuid4().hex,
        "msg_type": kind,
        "session": session,
        "username": "space-kernels",
        "date": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
        "version": "5.3",
    }
    frames = [json.dumps(part).encode() for part in (header, parent or {}, {}, content)]
    return Message([kind.encode()] if route is None else route, frames)


def error_content(name: str, text: str) -> dict[str, Any]:
    return {"ename": name, "evalue": text, "traceback": [f"{name}: {text}"]}


def too_large_notice(message: Message) -> Message:
    """What a client gets in place of a kernel's message that the link cannot carry."""
    session = str(message.header.get("session"))
    if message.type.endswith("_reply"):
        content = {"status": "error", **error_content("MessageTooLarge", TOO_LARGE)}
        return compose(message.type, content, session, message.parent, message.route)
    return compose("stream", {"name": "stderr", "text": TOO_LARGE + "\n"}, session, message.parent)
