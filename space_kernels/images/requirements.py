"""Turns a requirements.txt, or a virtual environment, into requirements that a build can use."""

import importlib.metadata
import json
import re
from collections.abc import Iterator
from pathlib import Path

from space_kernels.base.text import decode_file
from space_kernels.errors import SpaceKernelsError

# The name under which each local file or folder is copied into the build.
Attachments = dict[str, Path]
_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links)\b)[ =]*(.*)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


def _lines(path: Path) -> list[str]:
    try:
        text = decode_file(path.read_bytes(), errors="replace")
    except OSError as error:
        raise SpaceKernelsError(
            f"Cannot read {path}: {error.strerror}.", "Give the path of a requirements file."
        ) from error
    joined = re.sub(r"\\\n", " ", "\n".join(text.splitlines()))
    return [kept for line in joined.split("\n") if (kept := re.sub(r"(^|\s)#.*", "", line).strip())]


def read_requirements(path: Path, attachments: Attachments) -> str:
    """One text with included files in place. Local paths are added to `attachments`."""
    return "\n".join(_expand(path, attachments, ()))


def _expand(path: Path, attachments: Attachments, including: tuple[Path, ...]) -> Iterator[str]:
    if path.resolve() in including:
        raise SpaceKernelsError(f"{path} includes itself.", "Remove the -r line that does so.")

    def attach(local: Path) -> str:
        if not local.exists():
            raise SpaceKernelsError(f"{path} names {local}, which is missing.", "Correct the line.")
        name = f"local/{len(attachments)}/{local.resolve().name.replace(' ', '_')}"
        attachments[name] = local
        return f"./{name}"

    for line in _lines(path):
        match = _OPTION.fullmatch(line)
        option, value = (match[1].lstrip("-")[0], match[2]) if match else ("e", line)
        local, bracket, extras = value.partition("[")
        if "://" in value:
            yield line if option != "e" else value
        elif option == "r":
            yield from _expand(path.parent / value, attachments, (*including, path.resolve()))
        elif option != "e":
            yield f"-{option} {attach(path.parent / value)}"
        elif local.startswith((".", "/")) or local.endswith(_ARCHIVES):
            yield attach(path.parent / local) + bracket + extras
        else:
            yield line


def frozen(environment: Path) -> tuple[str, list[str]]:
    """An environment's packages, pinned, and the names of those that only its host has."""
    folders = [str(folder) for folder in environment.glob("lib/python3*/site-packages")]
    if not folders:
        raise SpaceKernelsError(
            f"{environment} is not a virtual environment.", "Activate one, and run this again."
        )
    pins, left_out = set(), set()
    for package in importlib.metadata.distributions(path=folders):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if package.name == "space-kernels":
            continue
        if vcs := origin.get("vcs_info"):
            inner = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
            pins.add(f"{package.name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{inner}")
        elif (
            origin.get("url", "").startswith("file:") and package.read_text("INSTALLER") != "conda"
        ):
            left_out.add(package.name)
        else:
            pins.add(f"{package.name}=={package.version}")
    return "\n".join(sorted(pins)), sorted(left_out)
