"""Tells whether a running daemon has the code that is installed now."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def revision() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
