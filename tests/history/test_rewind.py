"""Files go back with their kernel, and nobody else's work goes with them."""

import contextlib
import errno
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest

from space_kernels.history import rewind, timeline
from space_kernels.history.events import BLOCK, Cause
from space_kernels.history.history import History
from space_kernels.history.sealed_log import SealedLog
from space_kernels.workspace import calls
from tests.history.support import CIPHER, DIRECTORY, host_writes, random_call, rigged, tree


@pytest.fixture
def rig(tmp_path):
    with rigged(tmp_path) as rig:
        yield rig


def stored(rig):
    return sum(each.stat().st_size for each in rig.folder.iterdir())


@pytest.mark.parametrize("seed", range(25))
def test_random_work_by_kernel_and_host_goes_back_as_a_plain_model_says(rig, seed):
    """The host edits files in shared/. One that it wrote last stays, and the rest go back."""
    chance, shared = random.Random(seed), rig.root / "shared"
    shared.mkdir()
    states, touched, hosts = {}, {}, {}  # touched: when the host last wrote; hosts: what it wrote
    undos, redos = [], []

    def point():
        states[(outline := rig.point()).number] = tree(rig.root, times=True)
        return outline

    def go_to(target, cause):
        present = point()
        before, report = states[present.number], rig.finish(target, cause)
        now = states[rig.history.current.number] = tree(rig.root, times=True)
        for name in {*now, *states[target.number]}:
            if name in before and before[name][1:] == hosts.get(name):
                is_restorable = touched[name] < target.number
                assert now.get(name) == before[name] or is_restorable, name
            if name not in touched:
                assert now.get(name) == states[target.number].get(name), name
        assert set(rig.left(report)) <= set(touched)
        return present

    point()
    for _ in range(40):
        step = chance.choice(["cell"] * 5 + ["undo"] * 3 + ["redo"] * 2 + ["any", "host", "tidy"])
        if step == "cell":
            undos, redos = [*undos, rig.history.current.number], []
            rig.begin_cell()
            for _ in range(chance.randrange(40)):
                rig.send(random_call(chance, rig.root))
                rig.send(random_call(chance, shared, "xy", moves=False))
            point()
        elif step == "undo" and undos:
            assert (
                states[rig.to_undo().number].keys() - touched.keys()
                == states[undos[-1]].keys() - touched.keys()
            )
            redos.append((go_to(rig.to_undo(), Cause.UNDO).number, undos.pop()))
        elif step == "redo" and redos:
            present, undone = redos.pop()
            assert rig.to_redo().number == present
            go_to(rig.to_redo(), Cause.REDO)
            undos.append(undone)
        elif step == "any":
            kept = [each for each in rig.history.outlines() if each.start.taken in rig.snapshots]
            go_to(chance.choice(kept), Cause.ROLLBACK_WITH_FILES)
            undos, redos = [], []
        elif step == "host":
            host_writes(rig.root / (name := f"shared/{chance.choice('xy')}"), chance.randbytes(9))
            touched[name] = rig.history.current.number
            hosts[name] = tree(rig.root, times=True)[name][1:]
        elif step == "tidy" and not redos:
            rig.snapshots -= {*chance.sample(sorted(rig.snapshots), len(rig.snapshots) // 2)}
            point()
            rig.history.thin(rig.snapshots, rig.history.current.number)
            rig.reopen()
            undos = []


class Killed(BaseException):
    pass


class Dying:
    """A server whose daemon is killed just before, or just after, one of its calls."""

    def __init__(self, server, moment):
        self._server, self._left = server, moment

    def _step(self):
        self._left -= 1
        if self._left < 0:
            raise Killed

    def handle(self, call):
        self._step()
        answer = self._server.handle(call)
        self._step()
        return answer


def test_an_undo_that_is_cut_short_at_any_call_is_finished_by_the_next_and_can_be_redone(tmp_path):
    for moment in itertools.count():
        (home := tmp_path / str(moment)).mkdir()
        with rigged(home) as rig:
            for name in "abc":
                host_writes(rig.root / name, name.encode() * (BLOCK + 1))
            start, before = rig.point(), tree(rig.root, times=True)
            rig.do(calls.MAKE, "d", mode=DIRECTORY)
            rig.save("d/new", b"new")
            rig.save("a", b"short")
            rig.do(calls.RENAME, "b", "c")
            present, after = rig.point(), tree(rig.root, times=True)

            with contextlib.suppress(Killed):
                rig.finish(start, Cause.UNDO, Dying(rig.view, moment))
                break
            rig.reopen()

            assert not rig.finish(start, Cause.UNDO).left, moment
            assert tree(rig.root, times=True) == before, moment
            assert not rig.go_to(present, Cause.REDO).left, moment
            assert tree(rig.root, times=True) == after, moment
    assert moment > 50


def test_what_someone_else_has_changed_and_the_notebook_are_left_and_named(rig):
    for name in ("edited", "deleted", "mine", "book.ipynb"):
        host_writes(rig.root / name, b"first")
    (rig.root / "link").symlink_to("mine")
    rig.point()
    rig.begin_cell()
    rig.do(calls.MAKE, "made", mode=DIRECTORY)
    for name in ("edited", "mine", "book.ipynb"):
        rig.save(name, b"kernel")
    for name in ("deleted", "link"):
        rig.do(calls.UNLINK, name)
    for name in ("edited", "deleted", "made/theirs"):
        host_writes(rig.root / name, b"host")

    report = rig.undo(notebook="book.ipynb")

    assert rig.left(report) == {
        **dict.fromkeys(("edited", "deleted", "made"), rewind.CHANGED),
        "book.ipynb": rewind.NOTEBOOK,
        "link": rewind.NOW_KEPT,
    }
    contents = {name: each[1] for name, each in tree(rig.root).items() if "." not in name[0]}
    assert contents == {
        **dict.fromkeys(("edited", "deleted", "made/theirs"), b"host"),
        "mine": b"first",
        "book.ipynb": b"kernel",
        "made": None,
    }


def test_it_costs_what_changed_and_is_sealed(rig):
    with (rig.root / "large").open("wb") as file:
        file.write(b"confidential" * 10 + random.randbytes(4 * BLOCK))
        file.truncate(10**10)
    rig.point()
    rig.begin_cell("the first line")

    rig.do(calls.WRITE, "large", b"more", flags=calls.APPEND)
    rig.do(calls.RENAME, "large", "renamed")
    rig.save("new", random.randbytes(10**6))
    assert stored(rig) < 2000
    for _ in range(3):
        rig.do(calls.WRITE, "renamed", b"x")
    assert BLOCK < stored(rig) < BLOCK + 4000

    for words in (b"confidential", b"renamed", b"first line"):
        assert all(words not in each.read_bytes() for each in rig.folder.iterdir())
    assert not rig.undo().left
    with (rig.root / "large").open("rb") as file:
        assert (file.read(12), file.seek(0, os.SEEK_END)) == (b"confidential", 10**10)


def test_a_change_too_large_to_keep_is_made_and_told_of_at_once(tmp_path):
    with rigged(tmp_path, limit=4 * BLOCK) as rig:
        for name, size in ("large", 5 * BLOCK), ("small", 5):
            host_writes(rig.root / name, bytes(size))
        rig.point()
        rig.begin_cell()

        for name in ("large", "small"):
            rig.do(calls.UNLINK, name)
        rig.save("made", random.randbytes(5 * BLOCK))

        assert [(each.reason, Path(each.path).name) for each in rig.notices] == [
            ("not_kept", "large")
        ]
        report = rig.undo()
        assert rig.left(report) == {"large": rewind.TOO_LARGE}
        assert report.irreversible == {str(rig.root / "made")}
        assert [*tree(rig.root)] == ["small"]


def test_a_full_disk_stops_no_cell_and_is_told_of_twice(rig, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    rig.point()
    rig.begin_cell()
    with monkeypatch.context() as patch:
        patch.setattr(SealedLog, "append", full)
        rig.save("file", b"kernel")

    assert {(each.reason, each.detail) for each in rig.notices} == {
        ("not_recorded", "No space left on device")
    }
    assert rig.undo().has_gap
    assert (rig.root / "file").read_bytes() == b"kernel"


def test_a_damaged_block_leaves_its_file_as_it_is(rig):
    host_writes(rig.root / "file", random.randbytes(2 * BLOCK))
    start = rig.point()
    rig.begin_cell()
    rig.save("file", b"kernel")
    with (rig.folder / str(start.number)).open("r+b") as file:
        file.seek(BLOCK + BLOCK // 2)
        file.write(b"damage")

    assert rig.left(rig.undo()) == {"file": "its history is damaged"}
    assert (rig.root / "file").read_bytes() == b"kernel"


def test_it_is_thinned_with_its_snapshots(rig):
    points = []
    for _ in range(10):
        points.append((rig.point(), tree(rig.root)))
        rig.begin_cell()
        rig.save("file", random.randbytes(BLOCK))
    last = rig.point()
    assert stored(rig) > 9 * BLOCK

    rig.snapshots = {points[2][0].start.taken, last.start.taken}
    rig.history.thin(rig.snapshots, last.number)

    assert stored(rig) < 1.1 * BLOCK
    assert len(next(timeline.steps(rig.history.outlines(), rig.snapshots)).cells) == 8
    rig.undo()
    assert tree(rig.root) == points[2][1]


def test_repeated_undos_each_reverse_one_cell(rig):
    for number in range(8):
        rig.point()
        rig.begin_cell(str(number))
        rig.save(str(number), b"x")

    for number in reversed(range(8)):
        assert rig.undo().restored == {os.fsencode(rig.root / str(number))}
        forgotten = timeline.forgotten(rig.history.outlines())
        assert [cell.line for cell in forgotten] == [*map(str, range(number, 8))]
    assert not rig.to_undo()


def test_a_history_of_format_1_is_read(tmp_path):
    """format-1/ was written once and must never be regenerated."""
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "history")

    with contextlib.closing(History(folder, CIPHER, 0)) as history:
        first, _ = history.outlines()
        with history.read(first) as segment:
            (change,) = segment.changes
            assert (change.before.size, segment.log.read(change.blocks[0])) == (3, b"old")
    assert ([cell.line for cell in first.cells], first.files) == (["x = 1"], [b"/tmp/work/file"])
