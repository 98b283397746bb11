"""The released commit, installed from this repository's history, beside today's dependencies."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cache import CACHE, REPOSITORY

COMMIT = "c69b1d6"
SITE = CACHE / "released" / COMMIT
# What that commit wrote. Users have files just like these, so they are never written again.
STORED = Path(__file__).with_name(COMMIT)


def install():
    """Gives the folder for PYTHONPATH."""
    if SITE.exists():
        return SITE
    SITE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SITE.parent) as scratch:
        archive, site = Path(scratch, "source.tar"), Path(scratch, "site")
        export = ["git", "-C", REPOSITORY, "archive", "--prefix=source/", "-o", archive, COMMIT]
        if subprocess.run(export, check=False).returncode:
            raise RuntimeError(
                f"Cannot read commit {COMMIT} from the history of {REPOSITORY}. "
                "In a shallow clone, run: git fetch --unshallow"
            )
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", site, archive], check=True)
        site.rename(SITE)
    return SITE
