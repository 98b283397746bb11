"""Checks that look at both sides. They run in the mount, which stack.py puts beside the host's."""

import errno
import mmap
import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import describe, error_of
from stand_in import HOST, OTHER, notices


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


def dot_entries_and_links_are_kept_for_kernels():
    (HOST / ".env").write_text("secret")
    assert os.listdir() == []
    assert not os.path.exists(".env")
    assert notices() == [("hidden", ".env")]
    Path(".env").write_text("mine")
    assert ("shadows", ".env") in notices()
    os.makedirs(".work/.git/hooks")
    Path(".work/.git/hooks/pre-commit").write_text("hook")
    Path(".work/readme").write_text("text")
    os.symlink("/etc", ".work/link")
    before = describe(".work")
    os.rename(".work", "work")
    assert describe("work") == describe(OTHER / "work") == before
    assert sorted(os.listdir(HOST)) == [".env", ".space-kernels", "work"]
    assert sorted(os.listdir(HOST / "work")) == [".space-kernels", "readme"]
    os.rename("work", ".work")
    assert describe(".work") == before
    assert (OTHER / ".env").read_text() == "mine"
    shutil.rmtree(".work")
    os.remove(".env")
    assert os.listdir(HOST) == [".env"]
    assert (HOST / ".env").read_text() == "secret"


def what_is_kept_is_out_of_reach_by_its_own_name():
    os.symlink("target", "link")
    assert error_of(os.listdir, ".space-kernels") == errno.ENOENT
    os.makedirs(".space-kernels")
    Path(".space-kernels/@link").write_text("l/etc")
    assert os.readlink("link") == "target"
    assert sorted(os.listdir()) == [".space-kernels", "link"]


def dot_names_that_are_data_are_ordinary_files():
    names = [".zarray", ".zattrs", ".gitignore", ".gitkeep", ".0001.json.crc"]
    os.mkdir("ours")
    (HOST / "theirs").mkdir()
    for name in names:
        Path("ours", name).write_text(name)
        (HOST / "theirs" / name).write_text(name)
    assert describe(HOST / "ours") == describe("theirs")
    assert sorted(os.listdir("theirs")) == sorted(names)
    assert notices() == []


def a_write_over_a_hidden_folder_is_reported():
    (HOST / ".github/workflows").mkdir(parents=True)
    (HOST / ".github/workflows/ci.yml").write_text("old")
    os.makedirs(".github/workflows")
    Path(".github/workflows/ci.yml").write_text("new")
    assert (HOST / ".github/workflows/ci.yml").read_text() == "old"
    assert ("shadows", ".github") in notices()


def a_link_is_there_for_the_next_kernel_and_never_for_the_host():
    os.makedirs("hf/blobs")
    os.makedirs("hf/snapshots/r")
    Path("hf/blobs/b").write_text("weights")
    os.symlink("../../blobs/b", "hf/snapshots/r/config.json")
    assert (OTHER / "hf/snapshots/r/config.json").read_text() == "weights"
    assert notices() == [("kept", "hf/snapshots/r/config.json")]
    os.rename("hf/snapshots/r", "r")  # where ../../ would lead out
    assert not [path for path in HOST.rglob("*") if path.is_symlink()]


def a_table_commits_by_hard_link():
    Path("t").write_text("commit")
    os.link("t", "u")
    assert os.stat("t").st_nlink == 2
    assert os.path.samefile("t", "u")
    assert error_of(os.link, "t", "u") == errno.EEXIST
    with open("t", "a") as file:
        os.unlink("t")
        os.rename("u", "v")
        file.write("ted")
    assert describe(HOST) == describe(".")
    assert (HOST / "v").read_text() == "committed"


def a_hard_linked_file_changes_only_if_all_its_names_are_in_view():
    (HOST / "f").write_text("a")
    os.link(HOST / "f", HOST / "g")
    with open("f", "a") as file:
        file.write("b")
    assert Path("g").read_text() == "ab"
    for hidden in (HOST / ".secret", HOST.parent / "outside"):
        os.link(HOST / "f", hidden)
        os.link("f", "h")  # no number of names of its own makes up for that one
        assert error_of(open, "h", "a") == error_of(os.chmod, "h", 0o777) == errno.EPERM
        assert ("linked_outside", "h") in notices()
        os.unlink("h")
        hidden.unlink()


def a_folder_that_the_host_makes_anew_shows():
    Path("old").touch()
    shutil.rmtree(HOST)
    assert error_of(os.listdir) == errno.ENOENT
    HOST.mkdir()
    (HOST / "new").touch()
    assert os.listdir() == ["new"]


def an_open_file_that_the_host_takes_away_is_reported():
    with open("log", "ab", buffering=0) as log:
        (HOST / "log").unlink()
        assert not os.path.exists("log")
        assert error_of(log.write, b"lost") == errno.ESTALE
    assert notices() == [("vanished", "log")]


def the_hosts_hidden_entries_survive():
    (HOST / "repo/.git").mkdir(parents=True)
    (HOST / "repo/file").touch()
    assert error_of(os.rename, "repo", ".repo") == errno.EPERM
    os.rename("repo", "moved")
    assert os.listdir("moved") == ["file"]
    assert error_of(shutil.rmtree, "moved") == errno.ENOTEMPTY
    assert os.listdir(HOST / "moved") == [".git"]


def setuid_does_not_reach_the_host():
    Path(".tool").touch()
    os.chmod(".tool", 0o6755)
    assert ("setuid", ".tool") in notices()
    os.rename(".tool", "tool")
    assert stat.S_IMODE((HOST / "tool").stat().st_mode) == 0o755


def a_setuid_or_setgid_bit_that_is_dropped_is_reported():
    os.mkdir("directory")
    os.chmod("directory", 0o2755)
    os.close(os.open("tool", os.O_CREAT, 0o4755))
    assert notices() == [("setuid", "directory"), ("setuid", "tool")]
    os.chmod(HOST / "directory", 0o2755)
    os.chmod("directory", 0o2775)
    assert notices() == []


def a_umask_that_the_kernel_sets_is_the_only_one():
    os.umask(0o002)
    Path("file").touch()
    os.mkdir("directory")
    os.mkfifo("pipe")
    modes = [stat.S_IMODE(os.stat(name).st_mode) for name in ("file", "directory", "pipe")]
    assert modes == [0o664, 0o775, 0o664]


def a_directorys_time_follows_what_is_kept_in_it():
    os.symlink("target", "first")
    for change in (lambda: os.symlink("target", "second"), lambda: os.remove("second")):
        os.utime(".", (1, 1))
        change()
        assert os.stat(".").st_mtime > 1


def a_pipe_is_reported_in_each_kernel_that_finds_it():
    os.mkfifo("pipe")
    assert ("own_pipe", "pipe") in notices()
    assert (OTHER / "pipe").is_fifo()
    assert notices() == [("own_pipe", "pipe")]


def a_write_through_a_mapping_is_reported_however_brief():
    for name in ("array", "db-shm"):
        Path(name).write_text("old")
        with open(name, "r+") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:] = b"new"
    assert ((HOST / "array").read_text(), notices()) == ("new", [("mapped", "array")])


def a_listing_fails_rather_than_leave_out_what_is_kept():
    os.makedirs("plain/a")
    os.makedirs("keeping/.a")
    for name in ("plain", "keeping"):
        os.chmod(name, 0o600)
    assert (os.listdir("plain"), error_of(os.listdir, "keeping")) == (["a"], errno.EACCES)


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


def git_sees_the_tree_as_the_hosts_git_does():
    def git(*words, cwd):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *words]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout

    (HOST / ".github").mkdir()
    for name in (".gitignore", ".env", ".github/ci.yml", ".pre-commit-config.yaml", "a.py"):
        (HOST / name).write_text(".env\n")
    for words in (["init"], ["add", "-A"], ["commit", "-m", "one"]):
        git(*words, cwd=HOST)
    Path("b.py").touch()
    git("add", "-A", cwd=".")
    git("commit", "-m", "two", cwd=".")
    assert git("show", "--name-status", "--format=", cwd=HOST) == "A\tb.py\n"
    assert git("status", "--porcelain", cwd=HOST) == ""


def only_shared_folders_can_be_written():
    """The kernel is given project/notebooks, and project/data to read."""
    (HOST / "project/src").mkdir()
    (HOST / "project/data/x.csv").write_text("1")
    os.chdir("project/notebooks")
    assert Path("../data/x.csv").read_text() == "1"
    assert sorted(os.listdir("..")) == ["data", "notebooks"]
    notices()
    for action, arguments, code, reason in [
        (os.mkdir, ["../out"], errno.EROFS, ("write_outside", "project/out")),
        (open, ["../../r.csv", "w"], errno.EROFS, ("write_outside", "r.csv")),
        (open, ["../data/x.csv", "a"], errno.EROFS, ("read_only", "project/data/x.csv")),
        (open, ["../src/a.py"], errno.ENOENT, ("read_outside", "project/src")),
    ]:
        assert error_of(action, *arguments) == code
        assert notices() == [reason]
    assert error_of(open, "../typo") == errno.ENOENT
    assert notices() == []
    Path("mine").touch()
    assert error_of(os.rename, "mine", "../mine") == errno.EROFS
    assert error_of(os.rename, "mine", "../data/mine") == errno.EROFS
    assert error_of(os.rename, "../data/x.csv", "x.csv") == errno.EROFS
    assert error_of(os.link, "../data/x.csv", "x.csv") == errno.EXDEV
    assert error_of(os.rmdir, "../notebooks") == error_of(os.rmdir, "../../project") == errno.EBUSY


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
    assert error_of(Path(".big").write_bytes, data) == errno.ENOSPC
    assert Path("big").read_text() == "old"
