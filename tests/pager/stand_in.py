"""Stands in for Firecracker, with a real userfaultfd: `python stand_in.py SOCKET SIZE`.

Each line of input is `read`, `write` or `remove`, a page and a count. It answers with their digest.
"""

import ctypes
import fcntl
import hashlib
import json
import mmap
import os
import socket
import struct
import sys

PAGE, USERFAULTFD, USER_MODE_ONLY, EVENT_REMOVE, MISSING = 4096, 323, 1, 8, 1
path, half = sys.argv[1], int(sys.argv[2]) // 2
faults = ctypes.CDLL(None).syscall(USERFAULTFD, os.O_NONBLOCK | USER_MODE_ONLY)
fcntl.ioctl(faults, 0xC018AA3F, struct.pack("3Q", 0xAA, EVENT_REMOVE, 0))
# Two regions, as a guest with more than 3 GiB has.
parts, regions = [mmap.mmap(-1, half, flags=mmap.MAP_PRIVATE) for _ in range(2)], []
for number, part in enumerate(parts):
    address = ctypes.addressof(ctypes.c_char.from_buffer(part))
    fcntl.ioctl(faults, 0xC020AA00, struct.pack("4Q", address, half, MISSING, 0))
    regions.append({"base_host_virt_addr": address, "size": half, "offset": number * half})
with socket.socket(socket.AF_UNIX) as handler:
    handler.connect(path)
    socket.send_fds(handler, [json.dumps(regions).encode()], [faults])

for line in sys.stdin:
    verb, first, count = line.split()
    digest = hashlib.sha256()
    for page in range(int(first), int(first) + int(count)):
        part, offset = parts[page * PAGE // half], page * PAGE % half
        if verb == "remove":
            part.madvise(mmap.MADV_DONTNEED, offset, PAGE)
        elif verb == "write":
            part[offset : offset + PAGE] = b"w" * PAGE
        digest.update(part[offset : offset + PAGE])
    print(digest.hexdigest(), flush=True)
