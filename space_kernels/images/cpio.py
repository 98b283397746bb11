"""Writes the "newc" archives that Linux unpacks as its initramfs."""

import mmap
import stat
from collections.abc import Mapping
from pathlib import PurePosixPath


def _entry(name: str, mode: int, data: bytes) -> bytes:
    encoded = name.encode() + b"\0"
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(encoded), 0)
    head = b"070701" + b"".join(b"%08x" % field for field in fields) + encoded
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


def archive(files: Mapping[str, bytes]) -> bytes:
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    return b"".join(
        [
            *(_entry(name, stat.S_IFDIR | 0o755, b"") for name in sorted(folders)),
            *(_entry(name, stat.S_IFREG | 0o755, files[name]) for name in sorted(files)),
            _entry("TRAILER!!!", 0, b""),
        ]
    )


def joined(*archives: bytes) -> bytes:
    """Linux unpacks archives that follow one another, and skips the zeros that fill the last page.

    QEMU's microvm loads any other size into the last page of memory, over its ACPI tables.
    """
    whole = b"".join(archives)
    return whole + bytes(-len(whole) % mmap.PAGESIZE)
