"""The Python names, the commands and the routes of the release are all still there."""

import pytest

from tests.upgrade.interface import interface
from tests.upgrade.released import STORED

LINES = (STORED / "interface.txt").read_text().splitlines()
RELEASED = {part: words.split() for part, _, words in (line.partition(":") for line in LINES)}


def breaks(released, today):
    """What a caller of the release could trip over. Anything optional may be added."""
    for part, before in released.items():
        if part not in today:
            yield f"{part} is gone"
            continue
        # A parameter that could only be named may gain a position too.
        now = {word.rstrip("!") for word in today[part]}
        now |= {word.rpartition(":")[2] for word in now}
        yield from (f"{part} lost {word}" for word in before if word.rstrip("!") not in now)
        needed = (word for word in today[part] if word.endswith("!"))
        yield from (
            f"{part} now needs {word}"
            for word in needed
            if not {word, word.rpartition(":")[2]} & set(before)
        )


def test_all_that_the_release_offered_is_still_offered():
    assert list(breaks(RELEASED, interface())) == []


@pytest.mark.parametrize(
    ("today", "found"),
    [
        ({"run": ["1:code", "2:timeout", "more"], "new": ["1:a!"]}, []),
        ({}, ["run is gone"]),
        ({"run": ["1:code!"]}, ["run lost timeout"]),
        ({"run": ["code!", "timeout"]}, ["run lost 1:code!", "run now needs code!"]),
        ({"run": ["1:code!", "timeout!"]}, ["run now needs timeout!"]),
    ],
)
def test_additions_are_allowed_and_removals_are_not(today, found):
    assert list(breaks({"run": ["1:code!", "timeout"]}, today)) == found
