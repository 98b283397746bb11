"""What a daemon and a file server say to each other.

The file server makes the API call `porter`, reads its result, and sends one byte. From then on only
the daemon speaks on that connection: each byte from it carries one end of a new socket pair, a
channel. A channel opens with a request and its answer, in JSON. After `Serve`, workspace calls and
their replies follow. For version 2 of the agent, each reply has one more part: its notices, in
JSON, or nothing. Messages are laid out as on the link.
"""

import json
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

from space_kernels.link.streams import LARGEST_MESSAGE, Receiver, Sender, Stream
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.shares import Share, Wanted

VERSION = 1
LARGEST = LARGEST_MESSAGE[Stream.FILES]
T = TypeVar("T")


class Locate(Wanted, tag=True, frozen=True):
    pass


class Cwd(msgspec.Struct, tag=True):
    share: Share
    wanted: str


class Serve(msgspec.Struct, tag=True):
    """Answered with `agent`. A file server that knows only version 1 says True."""

    share: Share
    others: tuple[Share, ...] = ()
    agent: int = 1


Request = Locate | Cwd | Serve


class Answer(msgspec.Struct, Generic[T]):
    result: T | None = None
    error: tuple[str, str] | None = None  # a cause and its fix


def place_of(name: str) -> str:
    return name.rpartition("/")[0]


def framed(parts: Sequence[bytes]) -> bytes:
    sender = Sender(LARGEST)
    sender.add(parts)
    return sender.backlog


def new_inbox() -> Receiver:
    return Receiver(LARGEST)


# Through `json`, which unlike msgspec carries file names that are not UTF-8.
def encode(value: Request | Answer[Any] | list[Notice]) -> list[bytes]:
    return [json.dumps(msgspec.to_builtins(value)).encode()]


def decode(parts: Sequence[bytes], kind: Any) -> Any:
    """Raises ValueError."""
    try:
        return msgspec.convert(json.loads(b"".join(parts)), kind)
    except (RecursionError, msgspec.ValidationError) as error:
        raise ValueError(error) from None
