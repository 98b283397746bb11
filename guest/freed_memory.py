"""Tells the host how much memory the kernel has freed, which is how much a balloon should take.

Linux hands out what was freed last, so a balloon of that size gets the pages that the host holds.
"""

import os
from pathlib import Path

_DRIVER = Path("/sys/bus/virtio/drivers/virtio_balloon")
_RESERVE = 16 * 2**20  # with less than this free, Linux would begin to drop its caches


def _numbers(path: str) -> dict[str, int]:
    lines = Path(path).read_text().splitlines()
    return {words[0]: int(words[1]) for words in map(str.split, lines)}


class FreedMemory:
    def __init__(self, cgroup: Path) -> None:
        self._current = cgroup / "memory.current"
        self._peak = os.open(cgroup / "memory.peak", os.O_RDWR)

    def report(self) -> dict[str, int]:
        """What the balloon should hold and what it does, in bytes."""
        if not any(_DRIVER.glob("virtio*")):
            return {"wanted": 0, "held": 0}
        events = _numbers("/proc/vmstat")
        held = (events["balloon_inflate"] - events["balloon_deflate"]) * os.sysconf("SC_PAGESIZE")
        free = _numbers("/proc/meminfo")["MemFree:"] * 1024
        freed = int(os.pread(self._peak, 32, 0)) - int(self._current.read_text())
        return {"wanted": min(freed, held + free - _RESERVE), "held": held}

    def forget(self) -> None:
        os.write(self._peak, b"reset")
