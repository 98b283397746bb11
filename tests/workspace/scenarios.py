"""Checks that look at both sides. They run in the mount, which stack.py puts beside the host's."""

import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import describe, error_of

HOST = Path("../host")


def the_hosts_changes_show_at_once():
    (HOST / "sub").mkdir()
    ours, theirs = Path("sub/utils.py"), HOST / "sub/utils.py"
    for size in (1, 100_000):
        assert not ours.exists()
        for version in "abc":
            theirs.write_text(version * size)
            assert ours.stat().st_mtime_ns == theirs.stat().st_mtime_ns
            assert ours.read_text() == version * size
        (HOST / "new").write_text("replaced")
        (HOST / "new").rename(theirs)
        assert ours.read_text() == "replaced"
        assert os.listdir("sub") == ["utils.py"]
        theirs.unlink()
        assert error_of(ours.read_text) == errno.ENOENT
        assert os.listdir("sub") == []


def a_directory_that_the_host_replaces_shows_at_once():
    for look in (os.stat, os.listdir, os.chdir, os.statvfs):
        os.mkdir("name")
        (HOST / "name").rmdir()
        assert error_of(look, "name") == errno.ENOENT
    os.mkdir("name")
    (HOST / "name").rmdir()
    (HOST / "name").write_text("a file")
    assert Path("name").read_text() == "a file"


def a_write_is_on_the_host_when_it_returns():
    with open("log", "ab", buffering=0) as log:
        log.write(b"guest ")
        with open(HOST / "log", "ab") as theirs:
            theirs.write(b"host ")
        log.write(b"guest")
        assert (HOST / "log").read_bytes() == b"guest host guest"


def dot_entries_and_links_stay_in_the_guest():
    (HOST / ".env").write_text("secret")
    assert os.listdir() == []
    assert not os.path.exists(".env")
    Path(".env").write_text("mine")
    os.makedirs(".work/.git/hooks")
    Path(".work/.git/hooks/pre-commit").write_text("hook")
    Path(".work/readme").write_text("text")
    os.symlink("/etc", ".work/link")
    before = describe(".work")
    os.rename(".work", "work")
    assert describe("work") == before
    assert sorted(os.listdir(HOST)) == [".env", "work"]
    assert os.listdir(HOST / "work") == ["readme"]
    os.rename("work", ".work")
    assert describe(".work") == before
    assert os.listdir(HOST) == [".env"]
    assert (HOST / ".env").read_text() == "secret"


def the_hosts_hidden_entries_survive():
    (HOST / "repo/.git").mkdir(parents=True)
    (HOST / "repo/file").touch()
    assert error_of(os.rename, "repo", ".repo") == errno.EPERM
    os.rename("repo", "moved")
    assert os.listdir("moved") == ["file"]
    assert error_of(shutil.rmtree, "moved") == errno.ENOTEMPTY
    assert os.listdir(HOST / "moved") == [".git"]


def a_new_directory_inherits_no_private_entries():
    os.makedirs("repo/.git")
    (HOST / "repo").rmdir()
    os.mkdir("repo")
    assert os.listdir("repo") == []


def setuid_and_hard_links_do_not_reach_the_host():
    Path(".tool").touch()
    os.chmod(".tool", 0o6755)
    os.rename(".tool", "tool")
    assert stat.S_IMODE((HOST / "tool").stat().st_mode) == 0o755
    assert error_of(os.link, "tool", "twin") == errno.EPERM


def the_hosts_permissions_apply():
    (HOST / "locked").touch(0o000)
    (HOST / "closed").mkdir(0o500)
    assert error_of(open, "locked") == errno.EACCES
    assert error_of(open, "locked", "w") == errno.EACCES
    assert error_of(open, "closed/new", "w") == errno.EACCES


def threads_write_while_their_directory_is_renamed():
    os.mkdir("0")
    fds = [os.open(f"0/{n}", os.O_WRONLY | os.O_CREAT | os.O_APPEND) for n in range(3)]
    with ThreadPoolExecutor(3) as pool:
        writes = pool.map(lambda fd: [os.write(fd, b"x") for _ in range(200)], fds)
        for n in range(50):
            os.rename(str(n), str(n + 1))
        list(writes)
    assert [(HOST / f"50/{n}").read_bytes() for n in range(3)] == [b"x" * 200] * 3


def small_files_take_few_round_trips():
    def calls():
        return os.path.getsize(log)

    log = os.path.abspath("../calls")
    start = calls()
    fd = os.open("file", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(fd, b"content")
    os.close(fd)
    assert calls() - start == 3
    fd = os.open("file", os.O_RDONLY)
    assert os.read(fd, 7) == b"content"
    os.close(fd)
    # On a busy machine the attributes expire before the read, which then asks for both.
    assert calls() - start - 3 in (1, 3)


def shown_names_are_shared():
    os.mkdir(".git")
    Path(".git/config").write_text("shared")
    Path(".git/.other").touch()
    assert os.listdir(HOST / ".git") == ["config"]
    assert sorted(os.listdir(".git")) == [".other", "config"]


def nothing_can_change():
    (HOST / "file").write_text("text")
    assert Path("file").read_text() == "text"
    assert not os.access("file", os.W_OK)
    for action, *arguments in [
        *((open, name, "w") for name in ("file", "new", ".new")),
        (os.remove, "file"),
        (os.rename, "file", ".file"),
        (os.symlink, "file", "link"),
    ]:
        assert error_of(action, *arguments) == errno.EROFS
    assert os.listdir() == ["file"]


def a_full_disk_is_reported_and_loses_nothing():
    data = b"x" * (2 << 20)
    assert error_of(Path("big").write_bytes, data) == errno.ENOSPC
    Path("big").write_text("old")
    Path(".big").write_bytes(data)
    assert error_of(os.rename, ".big", "big") == errno.ENOSPC
    assert Path(".big").read_bytes() == data
    assert os.listdir(HOST) == ["big"]
    assert Path("big").read_text() == "old"
