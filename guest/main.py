"""Process 1 of the guest."""

import os
import signal
import socket
import time
from pathlib import Path

from guest.agent import Agent
from guest.microvm import MicroVm
from guest.mounting import libc
from space_kernels.link.endpoint import VSOCK_PORT

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _open_serial_port() -> int:
    # The driver announces its ports a moment after it loads, and there is no udev to wait on.
    while not (ports := list(Path("/dev").glob("vport*"))):
        time.sleep(0.01)
    return os.open(ports[0], os.O_RDWR)


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("This program mounts disks and sets the clock. It runs only in a guest.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Linux drops such signals for process 1
    # Or glibc would give back each buffer of a transfer, and fault the next one in page by page.
    libc.mallopt(_M_MMAP_THRESHOLD, 2**23)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**24)
    agent = Agent(MicroVm())
    if os.environ["SPACE_LINK"] == "serial":  # from the kernel command line
        agent.transport.attach(_open_serial_port())
    else:
        listener = socket.socket(socket.AF_VSOCK)
        listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
        listener.listen()
        agent.transport.listen(listener)
    agent.run()


if __name__ == "__main__":
    main()
