"""`files`."""

import errno
import os
import sys

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.sdk import worker
from tests.history.support import tree

not_on_firecracker = pytest.mark.slow("firecracker")
not_in_vms = pytest.mark.slow("qemu", "firecracker")
STREAMING = """
import resource, space_kernels, sys
with space_kernels.start("small") as kernel:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    kernel.files.upload("large", "there")
    kernel.files.download("there", "back")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10)
"""


def test_files_are_written_read_listed_and_removed(shared):
    files, data = shared.files, os.urandom(worker.PIECE * 2 + 1)
    files.write("~/a/b/c.bin", data)
    files.write("~/a/é\udcff.txt", "naïve")
    files.write("in-workspace", b"")

    assert files.read("~/a/b/c.bin") == data
    assert shared.exec("cat ~/a/*.txt in-workspace").stdout == "naïve"
    listed = [(each.name, each.is_dir) for each in files.list("~/a")]
    assert listed == [("b", True), ("é\udcff.txt", False)]
    assert files.stat("~/a/b/c.bin").size == len(data)
    files.write("~/a/b/c.bin", "shorter")
    assert files.read("~/a/b/c.bin") == b"shorter"
    files.remove("~/a")
    with pytest.raises(FileNotFoundError, match="~/a"):
        files.list("~/a")


@not_on_firecracker
def test_failures_are_pythons_own(shared):
    shared.exec("cd; mkdir folder; echo 12 > file; mkfifo pipe")
    cases = [
        (FileNotFoundError, lambda files: files.read("~/missing")),
        (FileNotFoundError, lambda files: files.remove("~/missing")),
        (IsADirectoryError, lambda files: files.read("~/folder")),
        (IsADirectoryError, lambda files: files.write("~/folder", "")),
        (NotADirectoryError, lambda files: files.list("~/file")),
        (NotADirectoryError, lambda files: files.write("~/file/below", "")),
        (FileExistsError, lambda files: files.mkdir("~/file")),
        (OSError, lambda files: files.read("~/pipe")),
        (OSError, lambda files: files.read("~/file", max_size=2)),
        (ValueError, lambda files: files.read("a\0")),
    ]
    for kind, call in cases:
        with pytest.raises(kind):
            call(shared.files)


@not_in_vms
def test_a_long_listing_is_whole(kernel, tmp_path):
    names = [f"{number:0100}" for number in range(3000)]
    for name in names:
        (tmp_path / name).touch()

    assert [each.name for each in kernel.files.list()] == names


def test_a_folder_goes_there_and_back(shared, tmp_path):
    (source := tmp_path / "source/empty").mkdir(parents=True)
    (source := source.parent).joinpath(".env").write_bytes(os.urandom(2**20))
    (source / "run").touch(0o755)
    (source / "link").symlink_to("run")

    shared.files.upload(source, "~/copy")
    shared.files.download("~/copy", tmp_path / "new/back")

    assert tree(tmp_path / "new/back") == tree(source)


@not_on_firecracker
def test_a_download_writes_nothing_outside_its_target(shared, tmp_path, caplog):
    (outside := tmp_path / "outside").mkdir()
    (outside / "precious").write_text("kept")
    (target := tmp_path / "target").mkdir()
    (target / "file").symlink_to(outside / "precious")
    (target / "folder").symlink_to(outside)
    shared.exec(
        f"mkdir -p ~/bait/a; cd ~/bait; ln -s {outside} whole; ln -s ../outside up; ln -s .. a/top;"
        "ln -s top/.. a/through; mkfifo pipe; echo guest > file; chmod 6755 file"
    )

    shared.files.download("~/bait", target)

    assert sorted(os.listdir(target)) == ["a", "file", "folder"]
    assert os.listdir(target / "a") == ["top"]
    assert (target / "file").lstat().st_mode & 0o177000 == 0o100000
    assert caplog.text.count("was not downloaded") == 4
    shared.files.write("~/bait/folder/precious", "guest")
    with pytest.raises(NotADirectoryError):
        shared.files.download("~/bait", target)
    assert [each.read_text() for each in outside.iterdir()] == ["kept"]


@not_in_vms
@pytest.mark.parametrize("path", ["/a/..", "/a/.", "/a/", "/a/b\0"])
def test_a_download_refuses_a_name_that_no_folder_can_hold(shared, tmp_path, monkeypatch, path):
    check = worker.checked

    def with_the_name(answer, kind, asked):
        if asked == "~/names" and answer["entries"] and not answer["entries"][0]["is_dir"]:
            answer["entries"][0]["path"] = path
        return check(answer, kind, asked)

    shared.files.write("~/names/b", "guest")
    monkeypatch.setattr(worker, "checked", with_the_name)

    with pytest.raises(SpaceKernelsError, match="malformed"):
        shared.files.download("~/names", tmp_path / "target")
    assert [*tmp_path.rglob("*")] == [tmp_path / "target"]


@pytest.mark.native
def test_the_limits_of_the_start_bind_commands_and_files(begin, tmp_path):
    (tmp_path / ".env").write_text("SECRET=1")
    (tmp_path / "data").write_text("data")
    kernel = begin("small", workspace="ro")

    assert kernel.files.read("data") == b"data"
    with pytest.raises(FileNotFoundError):
        kernel.files.read(".env")
    with pytest.raises(OSError) as refusal:
        kernel.files.write("data", "changed")
    assert refusal.value.errno == errno.EROFS
    assert kernel.exec("rm data").exit_code == 1
    hidden = kernel.exec("cat .env")
    assert hidden.stderr == "cat: .env: No such file or directory\n"
    assert "workspace_show" in hidden.notices[0]
    (tmp_path / "large").write_bytes(b"1" * 2**27)
    with pytest.raises(OSError, match="No space"):
        kernel.files.upload(tmp_path / "large", "/var/large")


@pytest.mark.lanes("process")
def test_a_gigabyte_streams_in_bounded_memory(host, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.seek(10**9 - 3)
        file.write(b"end")

    done = host.run(sys.executable, "-c", STREAMING, cwd=tmp_path)

    assert int(done.stdout or 999) < 64, done.stderr
    assert host.run("cmp", "large", "back", cwd=tmp_path).returncode == 0
    for name in ("there", "back"):
        (tmp_path / name).unlink()
