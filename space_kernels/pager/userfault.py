"""Linux's userfaultfd, in terms of a guest's page numbers."""

import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.pager.protocol import Region
from space_kernels.snapshots.layout import PAGE

_DEVICE = Path("/dev/userfaultfd")
_UNREGISTER, _WAKE, _COPY, _ZEROPAGE = 0x8010AA01, 0x8010AA02, 0xC028AA03, 0xC020AA04
_FAULT, _REMOVE = 0x12, 0x15
_EVENT = struct.Struct("=B7xQQ8x")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ioctl.argtypes = (ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)


def obstacle() -> SpaceKernelsError | None:
    """Why a VM that this process starts could not make one."""
    if os.access(_DEVICE, os.R_OK | os.W_OK):
        return None
    cost = "so a resume or a rollback waits until all of a kernel's memory is decrypted."
    if not _DEVICE.exists():
        return SpaceKernelsError(f"There is no {_DEVICE}, {cost}", "Use Linux 6.1 or later.")
    return SpaceKernelsError(
        f"You may not open {_DEVICE}, {cost}",
        "Run `space-kernels admin`, and log in again.",
    )


class Userfault:
    def __init__(self, fd: int, regions: Sequence[Region]) -> None:
        self._fd = fd
        self._regions = [(r.base_host_virt_addr, r.offset // PAGE, r.size // PAGE) for r in regions]

    def read(self) -> tuple[list[int], list[range]]:
        """The pages that the guest waits for, and those that its balloon has given up."""
        faults: list[int] = []
        removed: list[range] = []
        with contextlib.suppress(BlockingIOError):
            for kind, first, second in _EVENT.iter_unpack(os.read(self._fd, 256 * _EVENT.size)):
                if kind == _FAULT:
                    faults += [pages.start for pages in self._pages(second, second + 1)]
                elif kind == _REMOVE:
                    removed += self._pages(first, second)
        return faults, removed

    def copy(self, page: int, count: int, data: bytes, slot: int) -> int:
        """Gives how many of the pages are now there: 0 if there are events to read first."""
        address, size = next(self._addresses(page, count))
        source = (ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0) + slot * PAGE
        return self._fill(_COPY, address, source, size)

    def zero(self, page: int, count: int) -> int:
        """As `copy`."""
        return self._fill(_ZEROPAGE, *next(self._addresses(page, count)))

    def wake(self, page: int, count: int) -> None:
        """Whatever still waits there faults again."""
        self._for_range(_WAKE, page, count)

    def release(self, page: int, count: int) -> None:
        """From now on Linux itself fills what is missing there, with zeros."""
        self._for_range(_UNREGISTER, page, count)
        self.wake(page, count)

    def _fill(self, request: int, *fields: int) -> int:
        argument = (ctypes.c_int64 * (len(fields) + 2))(*fields)
        failure = ctypes.get_errno() if _libc.ioctl(self._fd, request, argument) else 0
        if failure == errno.EEXIST:
            return 1
        if failure not in (0, errno.EAGAIN):
            raise OSError(failure, os.strerror(failure))
        return max(0, int(argument[-1])) // PAGE

    def _for_range(self, request: int, page: int, count: int) -> None:
        for span in self._addresses(page, count):
            if _libc.ioctl(self._fd, request, (ctypes.c_int64 * 2)(*span)):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _addresses(self, page: int, count: int) -> Iterator[tuple[int, int]]:
        """The address and size of the part in each region."""
        for address, first, pages in self._regions:
            start, end = max(page, first), min(page + count, first + pages)
            if start < end:
                yield address + (start - first) * PAGE, (end - start) * PAGE

    def _pages(self, low: int, high: int) -> Iterator[range]:
        for address, first, pages in self._regions:
            start, end = max(0, (low - address) // PAGE), min(pages, -((address - high) // PAGE))
            if start < end:
                yield range(first + start, first + end)
