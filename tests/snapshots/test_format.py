"""Each format-N/ was written once and must never be regenerated: users have stores just like it."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import store
from space_kernels.snapshots.layout import PAGE, Kind
from tests.snapshots.support import Rig

A, B, ZEROS = b"a" * PAGE, b"b" * PAGE, bytes(PAGE)
INCOMPRESSIBLE = hashlib.shake_128(b"").digest(PAGE)


@pytest.fixture
def old(tmp_path):
    return Rig(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))


def test_a_store_of_format_1_is_read_and_built_on(old):
    full, diff = old.store.list()

    assert (full.kernel, full.name, full.created) == ("k", "baseline", 1.5)
    assert (diff.kernel, diff.name, diff.created) == ("k", None, 2.5)
    assert old.store.meta(full.id) == b"record"
    assert old.read(full) == A + ZEROS + A + B + b"tail"
    assert old.read(diff) == ZEROS + INCOMPRESSIBLE + A + B + b"tail"
    later = old.diff(diff, 4 * PAGE + 4, {0: B})
    assert old.read(later) == B + INCOMPRESSIBLE + A + B + b"tail"


def test_a_newer_format_is_refused_and_left_alone(old):
    (old.folder / "keyring.json").write_text(json.dumps({"format": 2, "slots": {"new": "shape"}}))
    before = old.contents()

    for call in (old.store.list, old.store.collect, old.store.rotate, lambda: old.whole(b"data")):
        with pytest.raises(SpaceKernelsError, match=r"has format 2.*Upgrade"):
            call()

    assert old.contents() == before


def test_a_store_of_format_2_is_read_and_built_on(tmp_path):
    rig = Rig(shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "old"))
    _, diff = rig.store.list()

    pieces = rig.store.layout(diff.id, "memory").pieces
    assert [piece.kind for piece in pieces] == [Kind.TEMPLATE, Kind.HOT]
    assert rig.read(diff) == A + INCOMPRESSIBLE + B
    assert rig.read(rig.diff(diff, 3 * PAGE, {0: B})) == B + INCOMPRESSIBLE + B


def test_a_snapshot_of_a_newer_format_is_refused_and_keeps_its_chunks(old, monkeypatch):
    monkeypatch.setattr(store, "FORMAT", 3)
    newer = old.whole(b"data")
    before = old.contents()

    for call in (lambda: old.store.meta(newer.id), old.store.collect):
        with pytest.raises(SpaceKernelsError, match=r"has format 3.*Upgrade"):
            call()

    assert old.contents() == before
