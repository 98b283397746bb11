"""Compares request paths with those of rules, knowing that servers read paths differently."""

import re
from urllib.parse import unquote

_AMBIGUOUS = re.compile(r"/\.\.?\s*(/|$)|//|[\\;#\x00-\x1f\x7f\ufffd]|%[0-9a-fA-F]{2}|%u")


def is_ambiguous(path: str) -> bool:
    """True if some server would take the path to lie elsewhere than it seems to."""
    return bool(_AMBIGUOUS.search(unquote(path)))


def surely_under(path: str, prefix: str) -> bool:
    return not is_ambiguous(path) and _starts_with(_segments(path), _segments(prefix))


def possibly_under(path: str, prefix: str) -> bool:
    loose_path, loose_prefix = (unquote(each).casefold().split("/") for each in (path, prefix))
    return is_ambiguous(path) or _starts_with(loose_path, loose_prefix)


def _segments(path: str) -> list[str]:
    return [unquote(segment) for segment in path.split("/")]


def _starts_with(path: list[str], prefix: list[str]) -> bool:
    prefix = prefix if prefix[-1] else prefix[:-1]
    return path[: len(prefix)] == prefix
