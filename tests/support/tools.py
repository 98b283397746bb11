"""The programs that scripts/install-tool provides."""

import shutil
import sys
from pathlib import Path


def tool(name):
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    assert found, f"This test needs {name}. Run: scripts/install-tool .venv/bin/{name}"
    return Path(found).resolve()
