"""A stock client that holds a kernel until it is killed: `client.py KERNEL OPTIONS_AS_JSON`.

It prints whether the kernel is alive, at the start and for each line of its input.
"""

import json
import sys

from jupyter_client import KernelManager

from space_kernels.client.daemon import Client


def start_no_daemon(client):
    sys.exit("The daemon under test is gone.")


if __name__ == "__main__":
    Client._start_daemon = start_no_daemon
    manager = KernelManager(kernel_name="space-small")
    manager.start_kernel(kernel_id=sys.argv[1], space=json.loads(sys.argv[2]))
    print(manager.is_alive(), flush=True)
    for _ in sys.stdin:
        print(manager.is_alive(), flush=True)
