"""Readers that turn one TOML value into a setting, or say what was expected."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from space_kernels.base.text import decode_file
from space_kernels.base.units import MIB, format_size, parse_duration, parse_size
from space_kernels.errors import SpaceKernelsError

# Takes the value and its place, such as "profiles.analysis.memory".
Reader = Callable[[object, str], Any]


def parse_toml(data: bytes) -> dict[str, Any]:
    try:
        text = decode_file(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpaceKernelsError(f"Line {line} is not UTF-8.", "Save the file as UTF-8.") from error
    try:
        document = tomllib.loads(re.sub(r"\r+\n?", "\n", text))
        repr(document)  # an error must be able to quote any value
        return document
    except (ValueError, RecursionError) as error:
        raise SpaceKernelsError(
            f"It is not valid TOML: {error}.",
            'Write each key once, with text in straight quotes, as in memory = "2GiB".',
        ) from error


def wrong(value: object, place: str, expected: str) -> SpaceKernelsError:
    return SpaceKernelsError(f"{place} cannot be {value!r}.", f"Use {expected}.")


def suggestion(word: str, known: Iterable[str]) -> str:
    options = sorted(known)
    close = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(options)}."


def table(value: object, place: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise wrong(value, place, f"a table, such as [{place}]")
    return value


def fields(value: object, place: str, readers: Mapping[str, Reader]) -> dict[str, Any]:
    """Read each key of a table, and refuse any that is unknown."""
    settings = {}
    for key, item in table(value, place).items():
        path = f"{place}.{key}" if place else key
        if key not in readers:
            raise SpaceKernelsError(f"Unknown key {path!r}.", suggestion(key, readers))
        settings[key] = readers[key](item, path)
    return settings


def matching(pattern: str, expected: str) -> Reader:
    def read(value: object, place: str) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value.strip()):
            raise wrong(value, place, expected)
        return value.strip()

    return read


text = matching(r"[^\x00-\x1f]+", "one line of text in quotes")
variable_name = matching(r"[A-Za-z_][A-Za-z0-9_]*", 'a variable name, such as "TZ"')


def choice(*options: str) -> Reader:
    def read(value: object, place: str) -> str:
        if not isinstance(value, str) or value.strip().lower() not in options:
            raise wrong(value, place, "one of " + ", ".join(f'"{option}"' for option in options))
        return value.strip().lower()

    return read


def switch(value: object, place: str) -> bool:
    if str(value).strip().lower() not in ("true", "false"):
        raise wrong(value, place, "true or false")
    return str(value).strip().lower() == "true"


def whole_number(least: int, most: int) -> Reader:
    def read(value: object, place: str) -> int:
        digits = re.fullmatch(r"([0-9]{1,10})(\.0)?", str(value).strip())
        if not digits or not least <= int(digits[1]) <= most:
            raise wrong(value, place, f"a whole number from {least} to {most}")
        return int(digits[1])

    return read


def size(least: int) -> Reader:
    def read(value: object, place: str) -> int:
        parsed = parse_size(value) if isinstance(value, str) else None
        if parsed is None:
            raise wrong(value, place, 'a number and a unit in quotes, such as "512MiB" or "2GiB"')
        if parsed < least:
            raise wrong(value, place, f'at least "{format_size(least)}"')
        return parsed // MIB * MIB

    return read


def duration(*, can_be_off: bool) -> Reader:
    expected = 'a time such as "90s", "30m" or "7d"' + (', or "off"' if can_be_off else "")

    def read(value: object, place: str) -> float:
        if can_be_off and str(value).strip().lower() in ("off", "never", "false", "0"):
            return 0.0
        seconds = parse_duration(value) if isinstance(value, str) else None
        if seconds is None or not (seconds or can_be_off):
            raise wrong(value, place, expected)
        return seconds

    return read


def list_of(item: Reader) -> Reader:
    def read(value: object, place: str) -> tuple[Any, ...]:
        values = value if isinstance(value, list) else [value]
        return tuple(item(each, f"{place}[{index}]") for index, each in enumerate(values))

    return read


def environment(value: object, place: str) -> dict[str, str]:
    variables = {}
    for name, item in table(value, place).items():
        if not isinstance(item, str | int) or "\0" in str(item):
            raise wrong(item, f"{place}.{name}", "text in quotes")
        spelt = str(item).lower() if isinstance(item, bool) else str(item)
        variables[variable_name(name, f"A name in {place}")] = spelt
    return variables
