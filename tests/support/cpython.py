"""CPython's own tests, from Debian's package for the guests' Python, in a host folder."""

import shutil
import tempfile
from pathlib import Path

from space_kernels.base import files
from space_kernels.images import bootstrap, unpacked
from space_kernels.images.host_settings import PYTHON
from tests.support import libraries

MODULES = ("test_fcntl", "test_os", "test_pathlib", "test_shutil", "test_tempfile")


def _others(folder, names):
    is_top = Path(folder).name == "test"
    return [n for n in names if is_top and n.startswith("test_") and Path(n).stem not in MODULES]


def install():
    """The folder that holds the package `test`."""
    folder = libraries.install() / "cpython"
    with files.locked(libraries.FOLDER / "cpython.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=libraries.FOLDER) as scratch:
                root, made = Path(scratch, "root"), Path(scratch, "made")
                options = [*bootstrap.AS_FILES, f"--include=libpython{PYTHON}-testsuite"]
                bootstrap.mmdebstrap("Fetching CPython's tests", root, options, {}, lambda _: None)
                shutil.copytree(
                    root / f"usr/lib/python{PYTHON}/test", made / "test", ignore=_others
                )
                unpacked.compile_bytecode(libraries.FOLDER, str(made))
                made.rename(folder)
    return folder
