"""What format 1 wrote must open in every later release. Never write these files again."""

import shutil
from pathlib import Path

import msgspec
import pytest

from space_kernels import SpaceKernelsError
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.kernel_table import KernelTable
from space_kernels.images.library import read_manifest

FORMAT_1 = Path(__file__).with_name("format-1")


def test_the_records_of_format_1_open(tmp_path):
    records = KernelTable(Path(shutil.copy(FORMAT_1 / "records.sqlite", tmp_path)))

    (record,), damaged = records.read()

    assert (record.id, record.key, record.snapshot, record.exact) == ("k", "key", "aa11", True)
    assert record.spec.profile.allow == ("a.test",)
    assert (records.templates(), damaged) == ({"0123abcd"}, {})


def test_a_snapshots_record_of_format_1_opens():
    moment = formats.decode((FORMAT_1 / "moment").read_bytes(), formats.SnapshotMeta)

    assert (moment.spec.profile.memory, moment.spec.share.show) == (2**30, (".git",))
    assert moment.streams == [formats.StreamState(1, b"out", 2, 3, b"in")]


def test_the_note_of_a_running_vm_of_format_1_opens():
    note = formats.decode((FORMAT_1 / "note").read_bytes(), formats.RunningVm)

    assert (note.user, note.vm, note.paused, note.client) == ("user", "folder", True, 7)
    assert (note.record.labels, note.record.owner) == ({"a": "b"}, 1000)


def test_an_images_manifest_of_format_1_opens():
    data = b'{"format":1,"kernel":{"argv":["R"],"language":"R"},"sha256":{},"recipe":""}'

    assert read_manifest(data, "It").kernel.argv == ("R",)


def test_a_later_format_is_refused_with_the_fix():
    with pytest.raises(SpaceKernelsError, match="Upgrade"):
        formats.decode(msgspec.msgpack.encode((2, "anything")), formats.Record)
    with pytest.raises(SpaceKernelsError, match="Upgrade"):
        read_manifest(b'{"format": 2}', "It")
