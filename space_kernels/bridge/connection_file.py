"""Reads the file in which a client says where its kernel must listen."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from space_kernels.base.text import decode_file
from space_kernels.errors import BadInput
from space_kernels.protocol.calls import Line

CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Connection(msgspec.Struct, frozen=True):
    key: Line
    shell_port: _Port
    iopub_port: _Port
    stdin_port: _Port
    control_port: _Port
    hb_port: _Port
    transport: Literal["tcp", "ipc"] = "tcp"
    ip: Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]+\Z")] = "127.0.0.1"
    signature_scheme: Literal["hmac-sha256"] = "hmac-sha256"
    curve_secretkey: str | None = None

    def port(self, channel: str) -> int:
        return int(getattr(self, f"{channel}_port"))


def read_connection(path: Path) -> Connection:
    try:
        connection = msgspec.json.decode(
            decode_file(path.read_bytes()), type=Connection, strict=False
        )
    except OSError as error:
        raise BadInput(
            f"Cannot read the connection file {path}: {error.strerror}.",
            "The client must write it before it starts the kernel.",
        ) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise BadInput(
            f"Cannot use the connection file {path}: {error}.",
            "It needs five ports, a key for hmac-sha256, and the transport tcp or ipc.",
        ) from None
    if connection.curve_secretkey:
        raise BadInput(
            f"{path} asks for CurveZMQ encryption, which these kernels do not offer.",
            "Turn off the client's transport_encryption, and use the transport ipc.",
        )
    return connection
