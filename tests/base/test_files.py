"""File operations that several packages share."""

import errno
import os

import pytest

from space_kernels.base import files


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def disk_is_full(fd):
        raise OSError(errno.ENOSPC, "full")

    files.write_atomically(tmp_path / "note", b"old")
    monkeypatch.setattr(os, "fsync", disk_is_full)

    with pytest.raises(OSError, match="full"):
        files.write_atomically(tmp_path / "note", b"new", durable=True)

    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("note", b"old")]
