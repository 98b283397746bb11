"""Forks a page server for each VM, so that no resume waits for a Python to start.

It ends with its daemon, whose socket is its standard input. The servers run on.
"""

import os
import signal
import socket
import sys

import msgspec

from space_kernels.base.pidfd import ends_within
from space_kernels.pager import protocol
from space_kernels.pager.protocol import Files, Job
from space_kernels.pager.server import Server
from space_kernels.snapshots.layout import CHUNK_BYTES
from space_kernels.snapshots.sealing import Cipher

_EXIT_SECONDS = 2


def _serve(channel: int, files: Files) -> None:
    os.fchdir(files.folder)  # which shows whose it is
    job = msgspec.msgpack.decode(os.pread(files.job, os.fstat(files.job).st_size, 0), type=Job)
    if job.format != protocol.FORMAT:
        sys.exit(f"A page server cannot take over a job of format {job.format}.")
    try:
        Server(job, files, socket.socket(fileno=channel)).run()
    except OSError as error:
        # Linux answers ENOMEM, among others, for a VM that is on its way out.
        if not (isinstance(error, ProcessLookupError) or ends_within(files.vm, _EXIT_SECONDS)):
            raise


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Each server is spared loading the cipher, and raising glibc's trim threshold.
    cipher = Cipher(bytes(32))
    cipher.open("", cipher.seal("", bytes(4 * CHUNK_BYTES)), 4 * CHUNK_BYTES)
    with socket.socket(fileno=0) as daemon:
        while fds := socket.recv_fds(daemon, 1, 1 + len(Files._fields))[1]:
            if not os.fork():
                daemon.close()
                _serve(fds[0], Files(*fds[1:]))
                os._exit(0)
            for fd in fds:
                os.close(fd)


if __name__ == "__main__":
    main()
