"""What a daemon and a page server tell each other. Each may be of an earlier release."""

from typing import NamedTuple

import msgspec

from space_kernels.snapshots.layout import Layout

FORMAT = 1
SOCKET = "pager.sock"  # in the VM's folder, for as long as the VM needs its server
LONGEST_MESSAGE = 64

# A message is one of these bytes. The first two come from the server, followed by a chunk's id.
NEEDED = b"n"  # it cannot read a chunk, and the guest waits for it
SKIPPED = b"s"  # it cannot read a chunk that the guest has not asked for yet
FILES = b"1"  # carries the server's descriptors
RETRY = b"r"  # from the daemon: that chunk is whole now
FILL = b"f"  # from the daemon: all chunks are on this host


class Region(msgspec.Struct, frozen=True):
    """A part of the guest's memory, as Firecracker describes it."""

    base_host_virt_addr: int
    size: int
    offset: int


class Job(msgspec.Struct, frozen=True):
    format: int
    key: bytes  # the store's cipher key
    store: bytes  # its folder
    template: bytes  # where the memory that the VM began as may still be
    layout: Layout
    regions: list[Region]


class Files(NamedTuple):
    """All that a server has, so that another can take its place."""

    job: int
    pending: int  # a byte for each page, which is 1 until the VM has that page
    faults: int  # the userfaultfd
    vm: int  # a pidfd
    folder: int
    listener: int  # at SOCKET, for the next daemon
