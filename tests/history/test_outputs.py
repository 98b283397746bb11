import contextlib
import shutil
from pathlib import Path

import pytest

from space_kernels.history import outputs
from space_kernels.history.outputs import BEGAN, ENDED, Outputs
from tests.history.support import CIPHER


@pytest.fixture
def kept(tmp_path):
    with contextlib.closing(Outputs(tmp_path, CIPHER)) as kept:
        yield kept


def contents(kept, id):
    found, first = [], 0
    while page := kept.read(kept.runs[id], first):
        found += [each.content for each in page if each.type == "stream"]
        first = page[-1].number + 1
    return found


def test_each_cells_latest_run_is_kept_sealed_for_the_next_daemon(kept, tmp_path):
    for id, cell in ("old", "a"), ("other", "b"), ("new", "a"):
        kept.begin(id, cell, "confidential code")
        kept.add(id, BEGAN, b"7")
        kept.add(id, "stream", f"confidential {id}".encode())
    kept.forget(["other"])

    with contextlib.closing(Outputs(tmp_path, CIPHER)) as later:
        later.add("new", "stream", b"more")
        assert [(id, run.count, run.has_ended) for id, run in later.runs.items()] == [
            ("new", 7, False)
        ]
        assert contents(later, "new") == [b"confidential new", b"more"]
    (file,) = tmp_path.iterdir()
    assert b"confidential" not in file.read_bytes()


def test_of_endless_output_the_start_and_the_end_are_kept(kept, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "HEAD", 3000)
    monkeypatch.setattr(outputs, "TAIL", 2000)
    lines = [b"%900d" % number for number in range(100)]
    kept.begin("id", "cell", "")

    for line in lines:
        kept.add("id", "stream", line)

    assert contents(kept, "id") == lines[:3] + lines[-2:]
    kept.add("id", ENDED, b"")
    assert contents(Outputs(tmp_path, CIPHER), "id") == lines[:3] + lines[-2:]


def test_the_oldest_runs_make_way(kept, monkeypatch):
    monkeypatch.setattr(outputs, "MOST_BYTES", 3000)

    for id in "abcde":
        kept.begin(id, id, "")
        kept.add(id, "stream", bytes(1000))
        kept.add(id, ENDED, b"")

    assert [*kept.runs] == ["d", "e"]


def test_output_of_format_1_is_read(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "history")

    assert contents(Outputs(folder, CIPHER), "request") == [b'{"name":"stdout","text":"1"}']
