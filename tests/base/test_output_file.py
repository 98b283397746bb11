"""Rewriting a user's file changes its content and nothing else."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

from space_kernels.base.output_file import OutputFile
from tests.support.system import as_uid


def write(path, data=b"new"):
    with OutputFile(path).writing() as file:
        file.write(data)


def facts(path):
    found = path.stat()
    return stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, path.read_bytes()


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_bytes(b"the old content")
    return tmp_path / "old"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400], ids=oct)
def test_mode_and_owner_are_kept(old, mode):
    old.chmod(mode)
    os.chown(old, 1, 2)
    os.utime(old, (0, 0))

    write(old)

    assert facts(old) == (mode, 1, 2, b"new")
    assert old.stat().st_mtime > 0


def test_a_colleagues_file_stays_theirs():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        (path := Path(folder, "shared")).write_bytes(b"the old content")
        path.chmod(0o666)
        os.chown(path, 2, 2)

        as_uid(1, lambda: write(path))

        assert facts(path) == (0o666, 2, 2, b"new")


def test_a_new_file_follows_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        write(tmp_path / "new")
    finally:
        os.umask(before)

    assert facts(tmp_path / "new")[0] == 0o640


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_stays_one(old, tmp_path, link):
    link(old, tmp_path / "link")

    write(tmp_path / "link")

    assert (old.read_bytes(), old.samefile(tmp_path / "link")) == (b"new", True)
    assert sorted(os.listdir(tmp_path)) == ["link", "old"]


def test_a_link_that_is_planted_meanwhile_is_not_followed(old, tmp_path):
    output = OutputFile(tmp_path / "out")
    (tmp_path / "out").symlink_to(old)

    with output.writing() as file:
        file.write(b"new")

    assert (old.read_bytes(), (tmp_path / "out").read_bytes()) == (b"the old content", b"new")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(tmp_path / "pipe")

        assert reader.read() == b"new"


def test_a_failure_leaves_the_old_content_and_no_draft(old, tmp_path):
    with pytest.raises(TypeError):
        write(old, "not bytes")

    assert (os.listdir(tmp_path), old.read_bytes()) == (["old"], b"the old content")
