"""What the worker does with files. Each gives an answer and its data, and can be repeated."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from guest.mounting import libc

Answer = tuple[dict[str, Any], bytes]
_PAGE = 2**17  # of a listing, which JSON can make six times as long
_CGROUP = Path("/sys/fs/cgroup/kernel")


def account_of(user: str) -> tuple[int, int, str]:
    """Its uid, gid and home. The C library's look-up would load the image's own libraries."""
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/etc/passwd").read_text(errors="replace").splitlines():
            if len(fields := line.split(":")) == 7 and user in (fields[0], fields[2]):
                return int(fields[2]), int(fields[3]), fields[5]
    if not user.isdigit():
        raise LookupError(f"the image has no user {user!r}")
    return int(user), int(user), "/"


def act_as(user: str | None) -> None:
    """For the rest of this thread's life, which ends with its request."""
    if user is not None:
        uid, gid, _ = account_of(user)
        libc.setfsgid(gid)
        libc.setfsuid(uid)


@contextlib.contextmanager
def _plain_file(path: str, flags: int, mode: int = 0o666) -> Iterator[int]:
    fd = os.open(path, flags | os.O_NONBLOCK, mode)
    try:
        if not stat.S_ISREG(kind := os.fstat(fd).st_mode):
            raise OSError(errno.EISDIR if stat.S_ISDIR(kind) else errno.EINVAL, "")
        yield fd
    finally:
        os.close(fd)


def _read(path: str, _: bytes, offset: int, size: int) -> Answer:
    with _plain_file(path, os.O_RDONLY) as fd:
        data = os.pread(fd, size, offset)
        while len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
            data += more  # as from /proc
        return {}, data


def _write(path: str, data: bytes, offset: int, mode: int | None = None) -> Answer:
    if not offset:
        with contextlib.suppress(FileExistsError):  # a file is in the way, as the open will say
            os.makedirs(os.path.dirname(path), exist_ok=True)
    flags = os.O_WRONLY | (0 if offset else os.O_CREAT | os.O_TRUNC)
    with _plain_file(path, flags, 0o666 if mode is None else mode | 0o200) as fd:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(fd, rest, offset + len(data) - len(rest)) :]
    return {}, b""


def _entry(path: str, *, follow: bool = False) -> dict[str, Any]:
    status = (os.stat if follow else os.lstat)(path)
    is_link = stat.S_ISLNK(status.st_mode)
    return {
        "path": os.path.normpath(path),
        "mode": status.st_mode,
        "size": status.st_size,
        "modified": status.st_mtime,
        "is_dir": os.path.isdir(path) if is_link else stat.S_ISDIR(status.st_mode),
        "link": os.readlink(path) if is_link else None,
    }


def _stat(path: str, _: bytes) -> Answer:
    return {"entries": [_entry(path, follow=True)]}, b""


def _list(path: str, _: bytes, after: str) -> Answer:
    entries, size = [], 0
    for name in sorted(each for each in os.listdir(path) if each > after):
        with contextlib.suppress(FileNotFoundError):
            entries.append(entry := _entry(os.path.join(path, name)))
            if (size := size + len(entry["path"]) + len(entry["link"] or "") + 30) > _PAGE:
                return {"entries": entries, "more": True}, b""
    return {"entries": entries}, b""


def _make_directory(path: str, _: bytes) -> Answer:
    os.makedirs(path, exist_ok=True)
    return {}, b""


def _link(path: str, target: bytes) -> Answer:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    os.symlink(target, path)
    return {}, b""


def _remove(path: str, _: bytes) -> Answer:
    if stat.S_ISDIR(os.lstat(path := path.rstrip("/") or "/").st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)
    return {}, b""


def usage(_: bytes) -> Answer:
    def numbers(name: str) -> dict[str, int]:
        lines = (_CGROUP / name).read_text().splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}

    memory, disk = numbers("memory.stat"), shutil.disk_usage("/")
    return {
        "memory": memory["anon"] + memory["shmem"],
        "memory_limit": int((_CGROUP / "memory.max").read_text()),
        "disk": disk.used,
        "disk_limit": disk.used + disk.free,
        "cpu_seconds": numbers("cpu.stat")["usage_usec"] / 1e6,
    }, b""


OPERATIONS: dict[str, Callable[..., Answer]] = {
    "read": _read,
    "write": _write,
    "stat": _stat,
    "list": _list,
    "make_directory": _make_directory,
    "link": _link,
    "remove": _remove,
}
