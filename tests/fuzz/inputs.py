"""Inputs that are nearly right, since those get furthest into a parser."""

import copy

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

SHORT, LONG = 40, 600
PHASES = [Phase.generate]  # shrinking would take minutes, and these inputs are small already


def fuzzed(*strategies):
    """As `given`: a short run by default, and a long one under `slow`. Both are seeded."""

    def decorate(check):
        @pytest.mark.parametrize("examples", [SHORT, pytest.param(LONG, marks=pytest.mark.slow)])
        def test(examples):
            chosen = settings(
                max_examples=examples, phases=PHASES, suppress_health_check=list(HealthCheck)
            )
            chosen(given(*strategies)(check))()

        return test

    return decorate


NASTY = [
    *("", " ", "\0", "\n", "é", "İ", "²", "٣", "~nobody-here/x", "../..", "*", "[", "'", "%"),
    *("9" * 400 + "g", "9" * 400 + "s", "9" * 30 + "g", "9" * 5000, "http://[", "http://a:b"),
    *("s3://", "file:", "a.test:" + "9" * 5000, "a" * 300, "file:~nobody-here", "command:'", "::"),
]
TEXT = st.sampled_from(NASTY) | st.text(max_size=8)
SCALARS = TEXT | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats()


def values(scalars=SCALARS):
    def nest(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3)

    return scalars | st.recursive(scalars, nest, max_leaves=5)


def _places(document, above=()):
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield (*above, key)
            yield from _places(document[key], (*above, key))


def _alter(document, place, action, value, name=None):
    whole = parent = copy.deepcopy(document)
    for key in place[:-1]:
        parent = parent[key]
    if action == "replace":
        parent[place[-1]] = value
    else:
        taken = parent.pop(place[-1])
        if action == "rename" and isinstance(parent, dict):
            parent[name] = taken
    return whole


def altered(document, replacements):
    """The document with one value replaced or left out, or one key renamed."""
    places = st.sampled_from(list(_places(document)))
    actions = st.sampled_from(["replace"] * 4 + ["remove", "rename"])
    return st.builds(_alter, st.just(document), places, actions, replacements, TEXT)


def each_replaced(document, value):
    return (_alter(document, place, "replace", value) for place in _places(document))


def damaged(data):
    """The bytes with a few runs overwritten, put in or cut out."""

    def damage(edits):
        result = bytearray(data)
        for start, length, run in edits:
            result[start : start + length] = run
        return bytes(result)

    runs = st.binary(max_size=4) | st.sampled_from([b"\xff" * 8, b"\xed\xa0\x80", b"[" * 5000])
    edit = st.tuples(st.integers(0, len(data)), st.sampled_from([0, 1, 1, 2, 8, len(data)]), runs)
    return st.lists(edit, min_size=1, max_size=3).map(damage)
