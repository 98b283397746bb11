"""Jupyter's message signatures."""

import hashlib
import hmac
import os

from space_kernels.link.jupyter import DELIMITER, Message


def signature(key: bytes, message: Message) -> bytes:
    if not key:
        return b""
    mac = hmac.new(key, digestmod=hashlib.sha256)
    for frame in message.frames[:4]:
        mac.update(frame)
    return mac.hexdigest().encode()


def new_salt() -> bytes:
    """Random whitespace: after JSON, it changes a signature and nothing else."""
    return bytes(b" \t\n\r"[byte % 4] for byte in os.urandom(24))


def signed(key: bytes, message: Message) -> list[bytes]:
    return message.to_wire(signature(key, message))


def verified(key: bytes, parts: list[bytes]) -> Message | None:
    try:
        message = Message.from_wire(parts)
    except ValueError:
        return None
    claimed = parts[parts.index(DELIMITER) + 1]
    return message if hmac.compare_digest(claimed, signature(key, message)) else None
