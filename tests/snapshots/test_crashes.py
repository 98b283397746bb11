import os
import subprocess
import sys
from pathlib import Path

import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import keys, objects
from space_kernels.snapshots.layout import PAGE
from space_kernels.snapshots.store import Whole
from tests.snapshots.support import MIB, Rig, noise

SIZE = MIB + 4 * PAGE


@pytest.fixture
def start(tmp_path):
    return Rig(tmp_path / "start")


def crashed_homes(start, action):
    root = start.home.parent
    command = [sys.executable, "-m", "tests.snapshots.crash_driver", root, action]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    homes = sorted(root.glob("[0-9]*"), key=lambda home: int(home.name))
    assert len(homes) > 5
    return homes


def check_recovery(rig, images):
    """Returns the names of the snapshots, once all have restored before and after a clean-up."""
    listed = rig.store.list()
    assert all(rig.read(summary) == images[summary.name] for summary in listed)
    rig.whole(b"the store takes new snapshots", name="later")
    rig.store.collect()
    assert all(rig.read(summary) == images[summary.name] for summary in listed)
    rig.store.delete(summary.id for summary in rig.store.list())
    rig.store.collect()
    assert list(rig.contents()) == [rig.folder / "keyring.json"]
    return tuple(summary.name for summary in listed)


def test_the_first_save_killed_at_any_step_is_whole_or_absent(start):
    (start.home / "next").write_bytes(b"data")

    seen = {check_recovery(Rig(home), {"next": b"data"}) for home in crashed_homes(start, "save")}

    assert seen == {(), ("next",)}


def test_a_diff_killed_at_any_step_is_whole_or_absent(start):
    base, change = noise(SIZE), noise(200 * PAGE, 1)
    start.whole(base, name="base")
    start.sparse(SIZE, {0: change}).rename(start.home / "next")
    images = {"base": base, "next": change + base[len(change) :]}

    seen = {check_recovery(Rig(home), images) for home in crashed_homes(start, "save")}

    assert seen == {("base",), ("base", "next")}


def test_a_clean_up_killed_at_any_step_leaves_every_listed_snapshot_restorable(start):
    images = {name: noise(MIB) + name.encode() for name in "abc"}
    for created, (name, image) in enumerate(images.items()):
        start.whole(image, name=name, created=created)

    seen = {check_recovery(Rig(home), images) for home in crashed_homes(start, "prune")}

    assert seen == {("a", "b", "c"), ("b", "c"), ("c",)}


def test_a_rotation_killed_at_any_step_leaves_a_key_file_that_works(start):
    start.whole(b"data", name="base")

    for home in crashed_homes(start, "rotate"):
        rig = Rig(home)
        assert rig.read(rig.store.list()[0]) == b"data"
        rig.store.rotate()
        assert check_recovery(rig, {"base": b"data"}) == ("base",)


def test_a_change_of_key_killed_at_any_step_leaves_one_of_the_two_working(start):
    saved = start.whole(b"data")
    keys.generate_key_file(start.home / "other")

    def opens(home, name):
        try:
            return Rig(home, f"file:{name}").read(saved) == b"data"
        except SpaceKernelsError:
            return False

    seen = {(opens(home, "key"), opens(home, "other")) for home in crashed_homes(start, "switch")}

    assert seen == {(True, False), (True, True), (False, True)}


@pytest.fixture
def journal(monkeypatch):
    """Records the calls that decide what survives a power cut, with the folder each acts on."""
    events = []

    def record(owner, name, folder_of):
        real = getattr(owner, name)

        def call(*args):
            path = folder_of(*args)
            event = (name.strip("_"), "staging" if "staging" in path.parts else path.name)
            if event not in events[-1:]:
                events.append(event)
            return real(*args)

        monkeypatch.setattr(owner, name, call)

    record(os, "fsync", lambda fd: Path(os.readlink(f"/proc/self/fd/{fd}")))
    record(objects, "_syncfs", Path)
    record(os, "rename", lambda source, target: Path(target).parent)
    record(os, "unlink", lambda path: Path(path).parent)
    return events


@pytest.mark.parametrize(("chunks", "flush"), [(2, "fsync"), (40, "syncfs")])
def test_data_is_durable_before_its_name_and_deletion_goes_in_reverse(rig, journal, chunks, flush):
    rig.whole(b"makes the folders")
    source = rig.sparse(chunks * MIB, {256 * n: noise(PAGE, n) for n in range(chunks)})
    journal.clear()

    rig.store.delete([rig.save(Whole(source)).id])
    rig.store.collect()

    assert journal == [
        (flush, "staging"),
        ("rename", "chunks"),
        ("fsync", "chunks"),
        ("rename", "snapshots"),
        ("fsync", "snapshots"),
        ("unlink", "snapshots"),
        ("fsync", "snapshots"),
        ("unlink", "chunks"),
    ]
