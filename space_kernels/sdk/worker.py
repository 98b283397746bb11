"""Requests to the worker in a kernel's VM. Its answers are the guest's, and are checked here."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec

from space_kernels.base.text import printable
from space_kernels.client.daemon import log
from space_kernels.errors import BadInput, SpaceKernelsError, Unreachable
from space_kernels.protocol import calls
from space_kernels.sdk.remote import Remote

T = TypeVar("T")
PIECE = 2**19
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_OUTAGE_SECONDS, _PAUSE_SECONDS = 120, 0.5


class Nothing(msgspec.Struct):
    pass


class _Failure(msgspec.Struct):
    errno: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    path: Any = None
    lost: bool = False
    error: str = ""


def malformed() -> SpaceKernelsError:
    return SpaceKernelsError("The guest's answer is malformed.", "Restart the kernel.")


def checked(answer: dict[str, Any], kind: type[T], path: str | None) -> T:
    try:
        failure = msgspec.convert(answer, _Failure)
        if failure.errno:
            name = path or (failure.path if isinstance(failure.path, str) else None)
            raise OSError(failure.errno, os.strerror(failure.errno), name)
        if failure.error:
            reason = printable(failure.error[:500]).removeprefix("LookupError: ")
            raise BadInput(f"The guest refused that: {reason}.", "Check the arguments.")
        if failure.lost:
            raise SpaceKernelsError(
                "The kernel has exited, or was restarted or rewound, and the request went with it.",
                "Check what it had done, and make it again.",
            )
        return msgspec.convert(answer, kind)
    except (msgspec.ValidationError, UnicodeError):
        raise malformed() from None


def warn(notice: str) -> None:
    log.warning("%s", notice)


async def ask(
    remote: Remote,
    kind: type[T],
    op: str,
    data: bytes = b"",
    *,
    step: str = "",
    watching: bool = False,
    tell: Callable[[str], None] = warn,
    **request: Any,
) -> tuple[T, bytes]:
    """`step` is the line under which the request shows in the timeline, if it changes anything."""
    call = calls.Work(remote.id, {"op": op, **request}, step[:1000], watching)
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            done, given = await remote.work(call, data)
            for notice in done.notices:
                tell(notice)
            if done.answer or not watching:
                return checked(done.answer, kind, request.get("path")), given
            deadline = time.monotonic() + _OUTAGE_SECONDS  # the kernel sleeps
        except Unreachable:  # the next daemon has the kernel, and a request can be repeated
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(_PAUSE_SECONDS)
