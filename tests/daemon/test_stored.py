"""What format 1 wrote must open in every later release. Never write these files again."""

import shutil
from pathlib import Path

import msgspec
import pytest

from space_kernels import SpaceKernelsError
from space_kernels.daemon import stored
from space_kernels.daemon.records import Records
from space_kernels.images.library import read_manifest

FORMAT_1 = Path(__file__).with_name("format-1")


def test_the_records_of_format_1_open(tmp_path):
    records = Records(Path(shutil.copy(FORMAT_1 / "records.sqlite", tmp_path)))

    (record,) = records.all()

    assert (record.id, record.key, record.snapshot, record.exact) == ("k", "key", "aa11", True)
    assert record.blueprint.profile.allow == ("a.test",)
    assert records.templates() == {"0123abcd"}


def test_a_snapshots_record_of_format_1_opens():
    moment = stored.decode((FORMAT_1 / "moment").read_bytes(), stored.Moment)

    assert (moment.blueprint.profile.memory, moment.blueprint.share.show) == (2**30, (".git",))
    assert moment.streams == [stored.StreamState(1, b"out", 2, 3, b"in")]


def test_an_images_manifest_of_format_1_opens():
    data = b'{"format":1,"kernel":{"argv":["R"],"language":"R"},"sha256":{},"recipe":""}'

    assert read_manifest(data, "It").kernel.argv == ("R",)


def test_a_later_format_is_refused_with_the_fix():
    with pytest.raises(SpaceKernelsError, match="Upgrade"):
        stored.decode(msgspec.msgpack.encode((2, "anything")), stored.Record)
    with pytest.raises(SpaceKernelsError, match="Upgrade"):
        read_manifest(b'{"format": 2}', "It")
