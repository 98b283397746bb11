"""Threads that are used once, since namespaces belong to a thread and outlast a call."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def in_own_thread(work: Callable[[], T]) -> Future[T]:
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(work)
    finally:
        thread.shutdown(wait=False)


async def run_to_its_end(work: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
    """For brief work. A caller that is cancelled waits for it, and so can clear up after it."""
    job = in_own_thread(work)
    try:
        return await asyncio.shield(asyncio.wrap_future(job))
    except asyncio.CancelledError:
        if not job.exception():
            undo(job.result())
        raise
