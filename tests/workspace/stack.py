"""Runs one check on real FUSE mounts. Start it in a private mount namespace.

    stack.py FOLDER OPTIONS_AS_JSON MODULE FUNCTION [ARGUMENT_AS_JSON ...]

The check runs in FOLDER/mount, which shows FOLDER/host as one kernel sees it. FOLDER/other is a
second kernel's view.
"""

import ctypes
import importlib
import json
import os
import sys

import stand_in

from guest.mount.session import mount_options


def mount(kind, target, options):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"workspace", bytes(target), kind.encode(), 0, options.encode()):
        raise OSError(ctypes.get_errno(), f"Cannot mount {kind}")


def main(folder, options, module, function, *arguments):
    options = json.loads(options)
    if size := options.pop("host_size", None):
        mount("tmpfs", stand_in.HOST, f"size={size}")
    for name in ("mount", "other"):
        device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        mount("fuse", stand_in.FOLDER / name, mount_options(device))
        stand_in.start(name, device, **options)
    check = getattr(importlib.import_module(module), function)
    os.chdir(stand_in.FOLDER / "mount")
    check(*map(json.loads, arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
