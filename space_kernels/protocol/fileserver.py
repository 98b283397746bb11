"""What a daemon and a file server say to each other.

The file server makes the API call `porter`, reads its result, and sends one byte. From then on only
the daemon speaks on that connection: each byte from it carries one end of a new socket pair, a
channel. A channel opens with a request and its answer, in JSON. After `Serve`, workspace calls and
their replies follow. Messages are laid out as on the link.
"""

import json
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

from space_kernels.link.streams import LARGEST_MESSAGE, Receiver, Sender, Stream
from space_kernels.workspace.host.shares import Share

VERSION = 1
LARGEST = LARGEST_MESSAGE[Stream.FILES]
T = TypeVar("T")


class Locate(msgspec.Struct, tag=True):
    cwd: str
    private: list[str]
    environments: list[str]
    project: bool


class Cwd(msgspec.Struct, tag=True):
    share: Share
    wanted: str


class Serve(msgspec.Struct, tag=True):
    share: Share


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
def encode(value: Request | Answer[Any]) -> list[bytes]:
    return [json.dumps(msgspec.to_builtins(value)).encode()]


def decode(parts: Sequence[bytes], kind: Any) -> Any:
    """Raises ValueError."""
    try:
        return msgspec.convert(json.loads(b"".join(parts)), kind)
    except (RecursionError, msgspec.ValidationError) as error:
        raise ValueError(error) from None
