"""Puts the host's time zone into the image, which may have no tz database or an older one."""

import contextlib
import os


def _present_rule(data: bytes) -> bytes:
    return data[:-1].rpartition(b"\n")[2]


def _has(path: str, data: bytes) -> bool:
    try:
        with open(path, "rb") as file:
            return _present_rule(file.read(2**16)) == _present_rule(data)
    except OSError:
        return False


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def install(root: str, name: str, data: bytes) -> None:
    """/etc/localtime is a link where the zone has a name, which ICU and tzlocal read from it."""
    localtime = "/etc/localtime"
    file = f"/usr/share/zoneinfo/{name}" if name else localtime
    if not (name and _has(root + file, data)):
        os.makedirs(os.path.dirname(root + file), exist_ok=True)
        _remove(root + file)
        with open(root + file, "wb") as new:
            new.write(data)
    if name:
        _remove(root + localtime)
        os.symlink(file, root + localtime)
        if os.path.isfile(root + "/etc/timezone"):  # older programs read this first
            _remove(root + "/etc/timezone")
            with open(root + "/etc/timezone", "w") as older:
                print(name, file=older)
