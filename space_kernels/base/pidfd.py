"""Waits for a process that need not be our child."""

import select


def ends_within(handle: int, seconds: int) -> bool:
    poller = select.poll()
    poller.register(handle, select.POLLIN)
    return bool(poller.poll(1000 * seconds))
