"""The version of a file, by which the guest decides whether to keep its cached pages."""

import os

from space_kernels.workspace import records
from space_kernels.workspace.calls import FACTS


def version(path, age_seconds):
    status = os.stat(path)
    now_ns = status.st_ctime_ns + age_seconds * 10**9
    return FACTS.unpack(records.entry(status, readable=True, inode_mark=0, now_ns=now_ns)[1])[2]


def test_a_file_that_could_still_change_within_one_clock_tick_has_no_version(tmp_path):
    (tmp_path / "file").touch()

    assert version(tmp_path / "file", age_seconds=1) == 0


def test_a_version_lasts_until_the_file_changes(tmp_path):
    path = tmp_path / "file"
    path.write_text("one")
    before = version(path, age_seconds=10)
    assert version(path, age_seconds=20) == before != 0

    path.write_text("three")

    assert version(path, age_seconds=10) != before
