"""A real file server that enlists with a test's socket: `stand_in.py SOCKET LINGER [UID FOLDER]`.

With a uid it runs as that user, and FOLDER is a file system that only it can see.
"""

import socket
import sys

from space_kernels.fileserver.main import FileServer
from tests.fileserver.container import move_in


def main(address, linger, uid=None, folder=None):
    def enlist():
        daemon = socket.socket(socket.AF_UNIX)
        daemon.connect(address)
        return daemon

    if uid:
        move_in(int(uid), folder)
    FileServer(socket.socket(fileno=0), enlist, lambda: float(linger)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
