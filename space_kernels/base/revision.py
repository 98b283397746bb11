"""Tells whether a running daemon has the code that is installed now."""

import functools
import hashlib
from pathlib import Path

from space_kernels.base.paths import shipped


@functools.cache
def revision() -> str:
    sources = sorted({*Path(__file__).parents[1].rglob("*.py"), *shipped("guest").rglob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
