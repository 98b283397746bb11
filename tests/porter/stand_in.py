"""A real porter that enlists with a test's socket: `stand_in.py SOCKET LINGER [UID FOLDER]`.

With a uid it runs as that user, and FOLDER is a file system that only it can see.
"""

import ctypes
import os
import socket
import sys

from space_kernels.porter.main import Porter

CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000


def move_in(uid, folder):
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWNS) == 0
    assert libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None) == 0
    assert libc.mount(b"home", os.fsencode(folder), b"tmpfs", 0, b"uid=%d,mode=700" % uid) == 0
    with open(os.open(f"{folder}/roots", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write("secret")
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    libc.prctl(4, 1)  # PR_SET_DUMPABLE, as after an exec: /proc/self/fd is ours again


def main(address, linger, uid=None, folder=None):
    def enlist():
        daemon = socket.socket(socket.AF_UNIX)
        daemon.connect(address)
        return daemon

    if uid:
        move_in(int(uid), folder)
    Porter(socket.socket(fileno=0), enlist, float(linger)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
