"""A Jupyter client of another uid, with a home that no other process can see.

    visitor.py UID HOME

It evaluates each line of its input, and prints the value as a line of JSON.
"""

import gc
import json
import os
import sys
from pathlib import Path

from space_kernels import SpaceKernelsError
from space_kernels.client.daemon import Client
from space_kernels.config import kernelspecs
from space_kernels.provisioner import launch_request
from tests.fileserver.container import move_in
from tests.support.notebook import Notebook


def refusal_to_share(notebook, folder):
    launch = launch_request(Client(), None, {})
    try:
        Client().call("share", kernel=notebook.id, folder=folder, launch=launch)
    except SpaceKernelsError as error:
        return error


def serve():
    kernelspecs.install(Client().call("kernelspecs"))
    names = {"Client": Client, "Notebook": Notebook, "Path": Path, "os": os}
    names["refusal_to_share"] = refusal_to_share
    gc.disable()  # collecting a client that was never closed can hang in ZMQ
    for line in sys.stdin:
        print(json.dumps(eval(json.loads(line), names), default=str), flush=True)


if __name__ == "__main__":
    move_in(int(sys.argv[1]), sys.argv[2])
    os.chdir(sys.argv[2])
    serve()
