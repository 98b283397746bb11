import subprocess
import sys

import pytest

PUNCH = """
import os, sys
from space_kernels.vmm import no_holes
if sys.argv[2] == "True":
    no_holes.ignore_punches()
os.execvp("fallocate", ["fallocate", "--punch-hole", "--length", "4096", sys.argv[1]])
"""


@pytest.mark.parametrize(("confined", "byte"), [(False, b"\0"), (True, b"x")])
def test_a_confined_programs_punch_succeeds_and_changes_nothing(tmp_path, confined, byte):
    (file := tmp_path / "memory").write_bytes(b"x" * 4096)

    subprocess.run([sys.executable, "-c", PUNCH, file, str(confined)], check=True)

    assert file.read_bytes() == byte * 4096
