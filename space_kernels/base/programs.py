"""Finds and runs the host's programs, and names the package to install when one is missing."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from space_kernels.base.text import last_lines, printable
from space_kernels.errors import SpaceKernelsError

Progress = Callable[[str], None]

PACKAGES = {
    "mke2fs": "e2fsprogs",
    "mksquashfs": "squashfs-tools",
    "unsquashfs": "squashfs-tools",
    "qemu-system-x86_64": "qemu-system-x86",
}


def find(name: str) -> Path | None:
    # Debian leaves the sbin folders off an ordinary user's PATH.
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    return Path(found).absolute() if found else None


def require(name: str) -> Path:
    if path := find(name):
        return path
    raise SpaceKernelsError(
        f"The program {name} is not installed.",
        f"Install it with: sudo apt-get install {PACKAGES.get(name, name)}",
    )


def run(
    what: str,
    command: Sequence[str | Path],
    *,
    fix: str = "Its last output follows.",
    progress: Progress = lambda line: None,
    env: Mapping[str, str] | None = None,
    stdin: BinaryIO | int = subprocess.DEVNULL,
) -> None:
    """Run one step of a build. Each line of output goes to `progress`; a failure shows the last."""
    output = b""
    with subprocess.Popen(
        [require(str(command[0])), *command[1:]],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **(env or {})},
    ) as process:
        assert process.stdout
        for line in process.stdout:
            output = output[-8192:] + line
            progress(printable(line.decode(errors="replace").strip()))
    if process.returncode:
        raise SpaceKernelsError(f"{what} failed.", fix, last_lines(output, 40))
