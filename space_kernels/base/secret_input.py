"""Reads a secret from a file or a command. No error shows any of it. Every call blocks."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from space_kernels.errors import SpaceKernelsError

_COMMAND_SECONDS = 30


def from_file(path: Path, most: int, origin: str, fix: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise SpaceKernelsError(f"{origin} cannot be read: {error.strerror}.", fix) from None


def from_command(argv: Sequence[str], folder: Path, origin: str, fix: str) -> bytes:
    try:
        return subprocess.run(
            argv,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMMAND_SECONDS,
            check=True,
        ).stdout
    except OSError as error:
        raise SpaceKernelsError(f"{origin} cannot be read: {error.strerror}.", fix) from None
    except subprocess.SubprocessError:
        # Its arguments and output may hold the secret, so neither is shown.
        raise SpaceKernelsError(
            f"{origin} cannot be read: its command failed or took over {_COMMAND_SECONDS} seconds.",
            "Run it by hand as the daemon's user. It must not ask for input.",
        ) from None
