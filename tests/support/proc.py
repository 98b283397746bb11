"""Reads /proc, whose entries come and go meanwhile."""

import contextlib
import os
from pathlib import Path


def links_in(folder):
    for entry in Path(folder).iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(entry)
