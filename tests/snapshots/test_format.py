"""format-1/ was written once and must never be regenerated: users have stores just like it."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.layout import PAGE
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
