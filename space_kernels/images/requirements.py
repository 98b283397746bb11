"""Turns a requirements.txt, or a virtual environment, into requirements that a build can use."""

import importlib.metadata
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from space_kernels.base.text import decode_file
from space_kernels.errors import SpaceKernelsError

# The name under which each local file or folder is copied into the build.
Attachments = dict[str, Path]
_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links)\b)[ =]*(.*)")
# Where a requirement comes from, among all that pip allows around that.
_REQUIREMENT = re.compile(
    r"""(?:\w[\w.-]*\s*(?P<named_extras>\[[^]]*\])?\s*@\s*)?
    ["']?(?P<place>.*?)(?P<extras>\[[^]]*\])?["']?
    (?P<rest>\s*;.*|\s+--.*)?""",
    re.VERBOSE,
)
_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
_PROJECT_FILES = ("pyproject.toml", "setup.py")


def _lines(path: Path) -> list[str]:
    try:
        text = decode_file(path.read_bytes(), errors="replace")
    except OSError as error:
        raise SpaceKernelsError(
            f"Cannot read {path}: {error.strerror}.", "Give the path of a requirements file."
        ) from error
    return re.sub(r"\\\n", " ", "\n".join(text.splitlines())).split("\n")


def read_requirements(path: Path, attachments: Attachments) -> str:
    """One text with included files in place. Local paths are added to `attachments`."""
    return "\n".join(_expand(_lines(path), (path,), Path(), attachments))


def read_lines(lines: Iterable[str], origin: Path, attachments: Attachments) -> str:
    """The same for an environment.yml's lines. Conda runs pip in that file's folder."""
    return "\n".join(_expand(lines, (origin,), origin.parent, attachments))


def _is_project(path: Path) -> bool:
    return any((path / name).is_file() for name in _PROJECT_FILES)


def projects(attachments: Attachments) -> list[Path]:
    """The folders of source code, of which the image holds only a copy."""
    return [path.resolve() for path in attachments.values() if _is_project(path)]


def in_place(text: str, attachments: Attachments) -> str:
    """`text` for a pip that can see the host's files."""
    for name, path in attachments.items():
        text = text.replace(f"./{name}", path.resolve().as_uri())
    return text


def _local_path(place: str) -> str | None:
    """The path in `place`, unless that is another machine's URL."""
    # PDM writes this for the folder that pip runs in.
    place = os.path.expandvars(place.replace("file:///${PROJECT_ROOT}", "file:."))
    if place.startswith("file:"):
        url = urlsplit(place)
        inner = re.search(r"subdirectory=([^&]*)", url.fragment)
        return os.path.join(unquote(url.path), inner[1] if inner else "")
    return None if "://" in place else os.path.expanduser(place)


def _attach(local: Path, origin: Path, attachments: Attachments) -> str:
    if not local.exists():
        raise SpaceKernelsError(f"{origin} names {local}, which is missing.", "Correct the line.")
    for name, known in attachments.items():
        if known.samefile(local):  # pip would take two copies for rival packages
            return f"./{name}"
    safe = re.sub(r"[^\w.+!-]", "_", local.resolve().name)
    attachments[name := f"local/{len(attachments)}/{safe}"] = local
    return f"./{name}"


def _requirement(
    line: str, editable: bool, origin: Path, cwd: Path, attachments: Attachments
) -> str:
    parts = _REQUIREMENT.fullmatch(line)
    assert parts
    place = parts["place"]
    if place.startswith("git+file:"):
        raise SpaceKernelsError(
            f"{origin} names {place}, and a build cannot reach this host's repositories.",
            "Name the folder of a checkout, or the repository's https address.",
        )
    local = _local_path(place)
    looks_local = editable or place.startswith((".", "~", "file:")) or "/" in place
    if local is None or line.startswith("-") or not (looks_local or place.endswith(_ARCHIVES)):
        return line
    # pip starts from the folder that it runs in, as for `-e .` in requirements/dev.txt.
    options = (origin.parent / local, cwd / local)
    path = next((each for each in options if each.is_file() or _is_project(each)), options[0])
    if path.is_dir() and not _is_project(path):
        raise SpaceKernelsError(
            f"{origin} names {path.resolve()}, which has no pyproject.toml or setup.py.",
            "Correct the line, or build from the folder where you would run pip.",
        )
    extras = parts["extras"] or parts["named_extras"] or ""
    return _attach(path, origin, attachments) + extras + (parts["rest"] or "")


def _expand(
    lines: Iterable[str], including: tuple[Path, ...], cwd: Path, attachments: Attachments
) -> Iterator[str]:
    origin = including[-1]
    lines = "\n".join(lines).splitlines()  # one entry in YAML can hold several
    for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
        match = _OPTION.fullmatch(line)
        option, value = (match[1].lstrip("-")[0], match[2]) if match else ("", line)
        if option in ("", "e"):
            yield _requirement(value, option == "e", origin, cwd, attachments)
        elif (local := _local_path(value.strip("\"'"))) is None:
            yield line
        elif option != "r":
            yield f"-{option} {_attach(origin.parent / local, origin, attachments)}"
        elif (path := origin.parent / local).resolve() in map(Path.resolve, including):
            raise SpaceKernelsError(f"{path} includes itself.", "Remove the -r line that does so.")
        else:
            yield from _expand(_lines(path), (*including, path), cwd, attachments)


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
