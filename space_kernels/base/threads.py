"""Threads, for work that would block the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def without_queue(name: str) -> ThreadPoolExecutor:
    """It grows as it must, so that no work waits for other work. Idle threads are used again."""
    return ThreadPoolExecutor(2**16, name)


def in_own_thread(work: Callable[[], T]) -> Future[T]:
    """The thread is used once, since namespaces belong to a thread and outlast a call."""
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(work)
    finally:
        thread.shutdown(wait=False)


async def run_to_its_end(work: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
    """For brief work. A caller that is cancelled waits for it, and so can clear up after it."""
    job = asyncio.wrap_future(in_own_thread(work))
    try:
        return await asyncio.shield(job)
    except asyncio.CancelledError:
        await asyncio.wait([job])
        if not job.exception():
            undo(job.result())
        raise
