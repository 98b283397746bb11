"""Reads a conda environment.yml."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import yaml

from space_kernels.base.text import decode_file
from space_kernels.base.units import format_size
from space_kernels.errors import SpaceKernelsError

_LARGEST = 2**20
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SELECTORS = {"sel(linux)": True, "sel(unix)": True, "sel(osx)": False, "sel(win)": False}
_NO_USE_HERE = ("prefix", "platforms", "category")
_EXAMPLE = "Write it as `conda env export` does: a list under `dependencies:`, and `- pip:` in it."


@dataclass(frozen=True)
class Environment:
    specs: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()  # the lines of a requirements file
    variables: dict[str, str] = field(default_factory=dict)
    name: str = ""


class _File(msgspec.Struct):
    dependencies: list[str | dict[str, str | list[str]]]
    channels: list[str] = []
    variables: dict[str, str] = {}
    name: str = ""


class _Loader(yaml.BaseLoader):  # type: ignore[misc]
    """Leaves each value as it was typed, so 3.10 does not become 3.1, and drops none."""

    def construct_scalar(self, node: Any) -> str:
        if "\0" in node.value or "\ufffd" in node.value:
            raise yaml.YAMLError(f"A NUL, or text that is not UTF-8:\n{node.start_mark}")
        return str(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"It has {key.value} twice:\n{key.start_mark}")
            seen.add(key.value)
        return mapping


def _text(path: Path) -> str:
    fix = "Give the path of an environment.yml."
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise SpaceKernelsError(f"Cannot read {path}: {error.strerror}.", fix) from error
    if len(data) > _LARGEST:
        raise SpaceKernelsError(f"{path} is larger than {format_size(_LARGEST)}.", fix)
    return decode_file(data, errors="replace")


def _load(path: Path, warn: Callable[[str], None]) -> _File:
    text = _text(path)
    try:
        content = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        fix = "Correct it."
        before, found, _ = text.partition("\N{NO-BREAK SPACE}")
        if found:  # it comes from web pages, cannot be seen, and YAML blames another line
            line = before.count("\n") + 1
            fix = f"Line {line} has a no-break space: type a plain one there."
        raise SpaceKernelsError(f"{path} is not valid YAML.", fix, str(error)) from error
    if isinstance(content, dict):
        if unknown := [key for key in content if key not in _File.__struct_fields__ + _NO_USE_HERE]:
            warn(f"{path} has keys that are ignored: {', '.join(unknown)}")
        content = {key: value for key, value in content.items() if value not in ("", "null", "~")}
    try:
        return msgspec.convert(content, _File)
    except msgspec.ValidationError as error:
        raise SpaceKernelsError(f"{path} is not a conda environment: {error}.", _EXAMPLE) from error


def _dependencies(path: Path, file: _File) -> Iterator[tuple[str, str]]:
    """Each that applies to Linux, after the name of its installer."""
    for entry in file.dependencies:
        for key, value in ({"sel(linux)": entry} if isinstance(entry, str) else entry).items():
            if key == "pip" and (isinstance(value, list) or not value):
                yield from (("pip", line) for line in value)
            elif key not in _SELECTORS or not isinstance(value, str):
                raise SpaceKernelsError(f"{path} has {entry} among its dependencies.", _EXAMPLE)
            elif _SELECTORS[key] and value:
                yield "conda", value


def _channel(path: Path, name: str) -> str:
    name = os.path.expandvars(name)
    return str((path.parent / name).resolve()) if name.startswith(".") else name


def read_environment(path: Path, warn: Callable[[str], None]) -> Environment:
    file = _load(path, warn)
    for name in file.variables:
        if not _VARIABLE.fullmatch(name):
            raise SpaceKernelsError(
                f"{path} has the variable {name!r}, which a shell cannot hold.",
                "Name it with letters, digits and underscores.",
            )
    if file.variables.pop("PATH", None) is not None:
        warn(f"{path} sets PATH, which is ignored: it would hide the environment's programs.")
    found = list(_dependencies(path, file))
    return Environment(
        specs=tuple(text for installer, text in found if installer == "conda"),
        channels=tuple(_channel(path, name) for name in file.channels if name),
        pip=tuple(text for installer, text in found if installer == "pip"),
        variables=file.variables,
        name=file.name,
    )
