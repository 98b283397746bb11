"""Stops each VMM whose time runs out, whatever has become of the daemon. Run as a script.

A message on standard input is a pid and a deadline, with a pidfd. Only this process stops and
continues the VMMs, so a renewal and a deadline cannot cross.
"""

import contextlib
import math
import os
import signal
import socket
import struct
import time

MESSAGE = struct.Struct("id")
_LONGEST_NAP = 0.25  # a timeout does not count the time that the host was asleep


def _signal(handle: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(handle, number)


def _watch(orders: socket.socket, allowed: dict[int, tuple[int, float]]) -> None:
    while True:
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        for pid, (handle, deadline) in list(allowed.items()):
            if deadline <= now:
                _signal(handle, signal.SIGSTOP)
                os.close(allowed.pop(pid)[0])
        waits = [min(deadline - now, _LONGEST_NAP) for _, deadline in allowed.values()]
        orders.settimeout(min(waits, default=None))
        with contextlib.suppress(TimeoutError):
            message, handles, _, _ = socket.recv_fds(orders, MESSAGE.size, 1)
            if not message:
                return
            pid, deadline = MESSAGE.unpack(message)
            if pid in allowed:
                os.close(allowed.pop(pid)[0])
            if deadline > time.clock_gettime(time.CLOCK_BOOTTIME):
                _signal(handles[0], signal.SIGCONT)
            if math.isinf(deadline):
                os.close(handles[0])
            else:
                allowed[pid] = handles[0], deadline


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it must outlast a daemon that is draining
    allowed: dict[int, tuple[int, float]] = {}
    try:
        _watch(socket.socket(fileno=0), allowed)
    finally:
        for handle, _ in allowed.values():
            _signal(handle, signal.SIGSTOP)


if __name__ == "__main__":
    main()
