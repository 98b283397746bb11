"""The time zone that the C library would give a program, in a form that fits another machine."""

import os
import re
import zoneinfo
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

LOCALTIME = "/etc/localtime"
_LARGEST_FILE = 2**14
_NAME = r"[A-Za-z0-9_+-]{1,40}(/[A-Za-z0-9_+-]{1,40}){0,3}"


class Zone(Struct, frozen=True):
    """A zone's file in hex, and its name in the tz database if it has one."""

    data: Annotated[str, Meta(pattern=r"\A([0-9a-f]{2})+\Z", max_length=2 * _LARGEST_FILE)]
    name: Annotated[str, Meta(pattern=rf"\A({_NAME})?\Z")] = ""

    @property
    def rule(self) -> str:
        """Its present rule as a value of TZ, which needs no file. The file ends with it."""
        found = re.search(rb"\n([!-~]+)\n\Z", bytes.fromhex(self.data))
        return found[1].decode() if found else ""


def _read(path: Path, name: str) -> Zone | None:
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            return None
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE)
    except (OSError, ValueError):
        return None
    if not data.startswith(b"TZif"):
        return None
    return Zone(data.hex(), name if re.fullmatch(_NAME, name) else "")


def named_zone(tz: str) -> Zone | None:
    """Reads nothing outside the tz database, whoever chose `tz`."""
    if not re.fullmatch(_NAME, name := tz.removeprefix(":")):
        return None
    return next(filter(None, (_read(Path(root, name), name) for root in zoneinfo.TZPATH)), None)


def local_zone(env: Mapping[str, str], localtime: str = LOCALTIME) -> Zone | None:
    """None where no file holds it: TZ is a POSIX rule, or the zone is UTC for want of a file."""
    tz = env.get("TZ", localtime).removeprefix(":")
    if not tz.startswith("/"):
        return _read(Path(env["TZDIR"], tz), tz) if env.get("TZDIR") else named_zone(tz)
    if not (zone := _read(Path(tz), os.path.realpath(tz).partition("/zoneinfo/")[2])):
        return None
    # A container that is given the host's /etc/localtime gets it over the file of UTC.
    return Zone(zone.data) if zone.name.endswith("UTC") and zone.rule != "UTC0" else zone
