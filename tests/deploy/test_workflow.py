import re
import subprocess

from tests.support.cache import REPOSITORY
from tests.support.tools import tool

WORKFLOW = REPOSITORY / ".github/workflows/test.yml"


def test_the_workflow_is_valid_and_its_targets_exist():
    done = subprocess.run(
        [tool("actionlint"), WORKFLOW], capture_output=True, text=True, check=False
    )

    assert done.returncode == 0, done.stdout
    targets = re.search(r"target: \[(.*)\]", WORKFLOW.read_text())[1].split(", ")
    assert all(f"\n{each}:" in (REPOSITORY / "Makefile").read_text() for each in targets)
