"""Sizes and durations as people write them."""

import re

MIB = 2**20
GIB = 2**30

_TOO_MUCH = 2**63  # to be stored
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])(?:i?b|i)?")
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*")
_SECONDS = {
    word: seconds
    for words, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for word in words.split()
}


def parse_size(text: str) -> int | None:
    """Bytes. Every unit is binary, as with RAM: 2g, 2 GB and 2GiB are one size."""
    match = _SIZE.fullmatch(text.strip().lower())
    size = float(match[1]) * 1024 ** (1 + "kmgt".index(match[2])) if match else _TOO_MUCH
    return int(size) if size < _TOO_MUCH else None


def format_size(size: int) -> str:
    return f"{round(size / GIB, 1):g}GiB" if size >= GIB else f"{size // MIB}MiB"


def parse_duration(text: str) -> float | None:
    """Seconds, from forms such as 90s, 1h30m and 7 days."""
    text = text.strip().lower()
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    return seconds if seconds < _TOO_MUCH else None
