"""The extension's decisions, with no server."""

import subprocess
import sys

import pytest

from space_kernels.protocol.calls import EgressDecision
from space_kernels.server import models
from space_kernels.server.labels import Note, Place, Session, fitted, read_note, with_note
from space_kernels.server.renames import renamed

FORMAT_1 = (
    '{"place":{"root":"/home/a","server_name":""},"holder":"ab","kernel_name":"space-python",'
    '"sessions":[{"id":"1","path":"a.ipynb","name":null,"type":"notebook"}],"version":1}'
)
NOTE = Note(
    Place("/home/a", ""), "ab", "space-python", (Session("1", "a.ipynb", None, "notebook"),)
)


def test_a_note_of_format_1_is_read_and_written_beside_other_labels():
    labels = {"team": "a", "jupyter-server": FORMAT_1}

    assert read_note(labels) == NOTE
    assert with_note({"team": "a"}, NOTE) == labels
    assert with_note(labels, None) == {"team": "a"}


@pytest.mark.parametrize("text", ["", "[]", "{}", FORMAT_1.replace('"version":1', '"version":2')])
def test_a_note_that_is_not_understood_is_no_note(text):
    assert read_note({"jupyter-server": text}) is None


@pytest.mark.parametrize(
    ("path", "expected"), [("a", "b"), ("a/a/x", "b/a/x"), ("ab/x", None), ("x/a", None)]
)
def test_a_rename_moves_only_what_is_at_or_below_it(path, expected):
    assert renamed(path, "a", "b") == expected


def test_a_note_with_too_many_consoles_keeps_its_notebook():
    consoles = [Session(str(number), "console" * 9, None, "console") for number in range(99)]

    note = fitted(Note(NOTE.place, "ab", "space-python", (*NOTE.sessions, *consoles)))

    assert note.sessions[:2] == (*NOTE.sessions, consoles[0])
    assert len(with_note({}, note)["jupyter-server"]) <= 4096


def test_blocked_connections_are_counted_and_newest_first():
    rest = {"reason": "", "rule": None, "allowable": False}
    decisions = [
        EgressDecision(time, outcome, what, allowed_now=allowed_now, **rest)
        for time, (what, outcome, allowed_now) in enumerate(
            [
                ("a", "blocked", False),
                ("b", "blocked", False),
                ("a", "blocked", False),
                ("c", "blocked", True),
                ("d", "allowed", False),
                ("e", "failed", False),
            ]
        )
    ]

    assert [(each["what"], each["count"], each["time"]) for each in models.blocked(decisions)] == [
        ("a", 2, "1970-01-01T00:00:02Z"),
        ("b", 1, "1970-01-01T00:00:01Z"),
    ]


def test_the_package_needs_no_jupyter_server():
    code = "import sys, space_kernels.server; sys.exit('jupyter_server' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
