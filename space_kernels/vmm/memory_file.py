"""Files that exist only in RAM, so that a guest's memory never lies on a disk in the clear."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from space_kernels.base import files
from space_kernels.base.threads import in_own_thread
from space_kernels.vmm import mounts

PAGE = 4096


class MemoryFile:
    def __init__(self, fd: int | None = None) -> None:
        fd = os.memfd_create("space-kernels") if fd is None else fd
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115
        self.fd = self._file.fileno()
        self.path = Path(f"/proc/self/fd/{self.fd}")  # true in a child that inherits it, too

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


class RamFiles:
    """Memory files for VMs to start from. A jail can show only files that have a path, so for one
    they lie in a tmpfs at `mount_point`, in a mount namespace that lasts as long as this does.
    """

    def __init__(self, names: Sequence[str], mount_point: Path | None = None) -> None:
        self.files: dict[str, MemoryFile] = {}
        self.namespace: int | None = None
        self._mount_point = mount_point
        try:
            if mount_point:
                in_own_thread(lambda: self._mount(names, mount_point)).result()
            else:
                self.files.update((name, MemoryFile()) for name in names)
        except BaseException:
            self.close()
            raise

    def _mount(self, names: Sequence[str], point: Path) -> None:
        mounts.detach_thread()
        mounts.mount_ram(point)
        self.namespace = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)
        for name in names:
            self.files[name] = MemoryFile(os.open(point / name, os.O_RDWR | os.O_CREAT, 0o444))

    def link_into(self, folder: Path) -> None:
        for name, file in self.files.items():
            (folder / name).symlink_to(self._mount_point / name if self._mount_point else file.path)

    def close(self) -> None:
        for file in self.files.values():
            file.close()
        if self.namespace is not None:
            os.close(self.namespace)
            self.namespace = None


@functools.cache
def holes_are_exact() -> bool:
    """False where shared memory uses huge pages, which would turn a diff's holes into zeros."""
    with contextlib.closing(MemoryFile()) as file:
        os.ftruncate(file.fd, 2**23)
        os.pwrite(file.fd, b"x", 2**22 + PAGE)
        return list(files.data_extents(file.fd)) == [(2**22 + PAGE, 2**22 + 2 * PAGE)]
