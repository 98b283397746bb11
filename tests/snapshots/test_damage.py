import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.layout import PAGE
from space_kernels.snapshots.retention import Policy
from space_kernels.snapshots.sealing import BrokenSeal, Sealer
from space_kernels.snapshots.store import Unchanged, Whole
from tests.snapshots.support import MIB, Rig, noise


def flip(offset):
    def damage(path, other):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return damage


DAMAGE = {
    "flipped codec": flip(0),
    "flipped nonce": flip(5),
    "flipped body": flip(20),
    "flipped tag": flip(-1),
    "cut": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "cut to its header": lambda path, other: os.truncate(path, 14),
    "emptied": lambda path, other: os.truncate(path, 0),
    "missing": lambda path, other: path.unlink(),
    "swapped": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("kind", ["chunks", "snapshots"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_refused_by_name_and_destroys_nothing(rig, kind, damage):
    sound = rig.whole(noise(PAGE, 1))
    [other] = rig.objects(kind)
    hurt = rig.whole(noise(PAGE, 2))
    [path] = set(rig.objects(kind)) - {other}
    original = path.read_bytes()
    DAMAGE[damage](path, other)
    before = rig.contents()

    with pytest.raises(SpaceKernelsError, match=path.name):
        rig.read(hurt)

    assert rig.contents() == before
    assert rig.read(sound) == noise(PAGE, 1)
    path.write_bytes(original)
    assert rig.read(hurt) == noise(PAGE, 2)


def test_a_failed_restore_leaves_no_half_image(rig):
    saved = rig.whole(noise(3 * MIB))
    rig.objects("chunks")[0].unlink()

    with pytest.raises(SpaceKernelsError, match="missing"):
        rig.store.restore(saved.id, "memory", rig.home / "out")

    assert (rig.home / "out").stat().st_size == 0


@pytest.mark.parametrize("damage", ["missing", "flipped body"])
def test_a_chunk_found_bad_is_not_built_on_and_a_full_save_heals_it(rig, damage):
    hurt = rig.whole(noise(PAGE))
    DAMAGE[damage](rig.objects("chunks")[0], None)
    with pytest.raises(SpaceKernelsError):
        rig.read(hurt)

    with pytest.raises(SpaceKernelsError, match="chunk"):
        rig.diff(hurt, PAGE, {})
    with pytest.raises(SpaceKernelsError, match="chunk"):
        rig.save(Unchanged(), hurt)
    assert rig.read(rig.whole(noise(PAGE))) == rig.read(hurt) == noise(PAGE)


def test_a_damaged_manifest_hides_no_other_and_stops_the_clean_up(rig):
    hurt, old, new = (rig.whole(noise(PAGE, seed), created=seed) for seed in range(3))
    DAMAGE["cut"](rig.folder / "snapshots" / hurt.id, None)
    before = rig.contents()

    with pytest.raises(SpaceKernelsError, match=hurt.id):
        rig.store.collect()
    with pytest.raises(SpaceKernelsError, match=hurt.id):
        rig.store.prune(Policy(keep=100, quota=1), now=3, protected=())

    assert rig.store.list() == [old, new]
    assert rig.contents() == before
    rig.store.delete([hurt.id])
    rig.store.collect()
    assert rig.store.usage() == old.stored + new.stored


def test_a_manifest_on_a_bad_sector_hides_no_other(rig, monkeypatch):
    hurt, sound = rig.whole(b"1"), rig.whole(b"2")
    copy = Rig(shutil.copytree(rig.home, rig.home / "copy"))
    read_bytes = Path.read_bytes

    def failing(path):
        if path.name == hurt.id:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", failing)

    assert copy.store.list() == [sound]


@pytest.mark.parametrize("damage", ["missing", "emptied", "flipped codec"])
def test_a_lost_keyring_is_never_replaced(rig, damage):
    rig.whole(b"data")
    DAMAGE[damage](rig.folder / "keyring.json", None)
    before = rig.contents()

    for call in (lambda: rig.whole(b"more"), rig.store.collect, rig.store.rotate):
        with pytest.raises(SpaceKernelsError, match=r"keyring\.json is missing or damaged"):
            call()

    assert rig.contents() == before


def test_an_object_is_never_expanded_past_its_limit():
    sealer = Sealer(bytes(32))
    sealed = sealer.seal("name", bytes(MIB))

    assert sealer.open("name", sealed, MIB) == bytes(MIB)
    with pytest.raises(BrokenSeal):
        sealer.open("name", sealed, MIB - 1)


def fill_disk(patch, call, after):
    real, count = getattr(os, call), itertools.count()

    def failing(*args):
        if next(count) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    patch.setattr(os, call, failing)


@pytest.mark.parametrize(
    ("call", "after"),
    [("mkdir", 0), ("pwrite", 0), ("pwrite", 2), ("pwrite", 3), ("fsync", 1), ("rename", 0)],
)
def test_a_full_disk_is_named_and_leaves_the_store_as_it_was(rig, call, after):
    earlier = rig.whole(noise(PAGE))
    before = rig.contents()
    diff = rig.sparse(3 * MIB, {0: noise(3 * MIB, 1)})

    with pytest.MonkeyPatch.context() as patch:
        fill_disk(patch, call, after)
        with pytest.raises(SpaceKernelsError, match="disk is full"):
            rig.save(Whole(diff))

    assert rig.contents() == before
    assert rig.objects("staging") == []
    assert rig.store.list() == [earlier]
    assert rig.read(rig.save(Whole(diff))) == diff.read_bytes()


def test_space_can_be_freed_on_a_full_disk(rig, monkeypatch):
    saved = rig.whole(noise(PAGE))
    fill_disk(monkeypatch, "pwrite", 0)
    fill_disk(monkeypatch, "mkdir", 0)

    assert rig.store.prune(Policy(keep=1), now=2, protected=()) == [saved.id]
    assert rig.store.usage() == 0


@pytest.mark.parametrize("after", range(3))
def test_a_full_disk_during_a_rotation_leaves_a_working_key(rig, after):
    saved = rig.whole(b"data")

    with pytest.MonkeyPatch.context() as patch:
        fill_disk(patch, "pwrite", after)
        with pytest.raises(SpaceKernelsError, match="disk is full"):
            rig.store.rotate()

    assert rig.read(saved) == b"data"
