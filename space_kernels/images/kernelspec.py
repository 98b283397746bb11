"""Finds the Jupyter kernel inside an image's disk."""

import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

import msgspec

from space_kernels.base import programs
from space_kernels.errors import SpaceKernelsError
from space_kernels.images.library import GuestKernel

_SPEC = re.compile(r"^(/.*share/jupyter/kernels/([^/\n]+))/kernel\.json$", re.MULTILINE)


def _unsquash(*arguments: str | Path) -> bytes:
    command = [programs.require("unsquashfs"), *arguments]
    return subprocess.run(command, capture_output=True, check=False).stdout


def read_file(disk: Path, path: str) -> bytes:
    return _unsquash("-no-wildcards", "-cat", disk, path)


def choose_spec(listing: str, name: str | None) -> str:
    """The folder of the kernelspec called `name`, or else of python3, or else of the only one."""
    # The shortest path wins: longer ones are copies in package caches.
    matches = sorted(_SPEC.findall(listing), key=lambda match: -len(match[0]))
    folders: dict[str, str] = {found.lower(): folder for folder, found in matches}
    wanted = name.lower() if name else next(iter(folders)) if len(folders) == 1 else "python3"
    if wanted in folders:
        return folders[wanted]
    if not folders:
        raise SpaceKernelsError(
            "The image has no Jupyter kernel.", "Install one in it, such as ipykernel."
        )
    raise SpaceKernelsError(
        f"The image has no kernel named {wanted!r}.",
        f"Give --kernel one of: {', '.join(sorted(folders))}.",
    )


def find_kernel(disk: Path, name: str | None, env: Mapping[str, str]) -> GuestKernel:
    listing = _unsquash("-lc", "-d", "", disk).decode(errors="replace")
    folder = choose_spec(listing, name)
    try:
        spec = msgspec.json.decode(read_file(disk, f"{folder}/kernel.json"), type=GuestKernel)
    except msgspec.DecodeError as error:
        raise SpaceKernelsError(
            f"{folder}/kernel.json in the image is not a kernelspec: {error}.", "Correct it."
        ) from error
    argv = tuple(word.replace("{resource_dir}", folder) for word in spec.argv)
    return msgspec.structs.replace(spec, argv=argv, env={**env, **spec.env})
