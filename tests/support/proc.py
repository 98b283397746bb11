"""Reads /proc, whose entries come and go meanwhile."""

import contextlib
import os
from pathlib import Path


def anonymous_memory(pid):
    """Of a VMM, this is all that its guest has written."""
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def links_in(folder):
    for entry in Path(folder).iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(entry)
