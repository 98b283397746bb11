"""What ordinary programs do to a folder. Each check acts on the current directory, which is empty.

Only the standard library is used, so that the same checks run inside a guest.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import random
import shutil
import socket
import sqlite3
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def error_of(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return error.errno
    return None


@program
def appends_land_at_the_end():
    with open("log", "ab", buffering=0) as first, open("log", "ab", buffering=0) as second:
        first.write(b"one ")
        second.write(b"two ")
        first.write(b"three")
    assert Path("log").read_bytes() == b"one two three"


@program
def a_reader_sees_what_another_descriptor_writes():
    Path("file").write_bytes(b"a" * 10_000)
    with (
        open("file", "rb", buffering=0) as reader,
        open(os.open("file", os.O_WRONLY), "wb") as writer,
    ):
        for letter in (b"b", b"c", b"d"):
            os.pwrite(writer.fileno(), letter, 5000)
            assert os.pread(reader.fileno(), 3, 4999) == b"a" + letter + b"a"


@program
def rename_replaces_a_file_and_its_reader_keeps_the_old_one():
    for temporary in ("new", ".tmp123"):
        Path("data.csv").write_text("old")
        with open("data.csv") as reader:
            Path(temporary).write_text("newer")
            os.rename(temporary, "data.csv")
            assert reader.read() == "old"
        assert Path("data.csv").read_text() == "newer"
        assert os.listdir() == ["data.csv"]


@program
def truncate_shrinks_and_grows():
    with open("file", "w+b", buffering=0) as file:
        file.write(b"abcdef")
        file.truncate(2)
        os.fsync(file.fileno())
    os.truncate("file", 4)
    assert Path("file").read_bytes() == b"ab\0\0"


@program
def mmap_reads_and_writes():
    data = random.Random(0).randbytes(3_000_001)
    Path("file").write_bytes(data)
    with open("file", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        assert view[:] == data
    with open("file", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        view[5:7] = b"hi"
    assert Path("file").read_bytes() == data[:5] + b"hi" + data[7:]


@program
def sqlite_commits_and_locks_out_other_processes():
    rival = (
        "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('begin immediate')"
    )
    for journal in ("delete", "wal"):
        with contextlib.closing(sqlite3.connect(journal)) as database:
            database.execute(f"pragma journal_mode={journal}")
            database.execute("create table t (n)")
            database.executemany("insert into t values (?)", [(n,) for n in range(1000)])
            result = subprocess.run([sys.executable, "-c", rival, journal], capture_output=True)
            assert b"database is locked" in result.stderr
            database.commit()
        with contextlib.closing(sqlite3.connect(journal)) as database:
            assert database.execute("select count(*) from t").fetchone() == (1000,)
            assert database.execute("pragma integrity_check").fetchone() == ("ok",)


@program
def flock_excludes():
    with open("lock", "w") as first, open("lock") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        assert error_of(fcntl.flock, second, fcntl.LOCK_EX | fcntl.LOCK_NB) == errno.EAGAIN


@program
def copytree_keeps_content_modes_and_times():
    os.makedirs("tree/sub/.cache")
    for name in ("tree/a", "tree/.b", "tree/sub/c", "tree/sub/.cache/d"):
        Path(name).write_text(name)
    os.symlink("../a", "tree/sub/link")
    os.chmod("tree/a", 0o440)
    os.utime("tree/a", ns=(1, 1_234_567_890_123_456_789))
    shutil.copytree("tree", "copy", symlinks=True)
    assert describe("copy") == describe("tree")
    assert os.stat("copy/a").st_mtime_ns == 1_234_567_890_123_456_789
    assert Path("copy/sub/link").read_text() == "tree/a"


@program
def any_name_works():
    names = [name.encode() for name in ("a b", "данные", "数据📈", "a\nb", "-", "\\", "x" * 255)]
    names += [b"\xff\xfe", b"..."]
    for name in names:
        with open(name, "wb") as file:
            file.write(name)
    assert sorted(os.listdir(b".")) == sorted(names)
    assert [Path(os.fsdecode(name)).read_bytes() for name in names] == names
    assert error_of(os.mkdir, "x" * 256) == errno.ENAMETOOLONG


@program
def files_pass_four_gibibytes():
    with open("big", "wb") as file:
        file.seek(5 << 30)
        file.write(b"end")
    with open("big", "rb") as file:
        assert file.seek(-5, os.SEEK_END) == (5 << 30) - 2
        assert file.read() == b"\0\0end"
    os.remove("big")


@program
def open_files_outlive_their_names():
    with tempfile.TemporaryFile(dir=".") as file:
        file.write(b"x" * 200_000)
        assert os.listdir() == []
        file.seek(0)
        assert file.read() == b"x" * 200_000
    os.mkdir("a")
    with open("a/file", "w+b", buffering=0) as file:
        for old, new in [("a", "b"), ("b", ".c"), (".c", "d"), ("d/file", "d/.file")]:
            os.rename(old, new)
            file.write(b"+")
        shutil.rmtree("d")
        file.write(b"!")
        assert os.pread(file.fileno(), 9, 0) == b"++++!"


@program
def a_file_created_read_only_takes_its_first_content():
    fd = os.open("object", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
    os.write(fd, b"content")
    os.close(fd)
    assert describe(".") == {"object": (0o444, b"content")}


@program
def a_script_runs_once_it_is_executable():
    Path("script").write_text("#!/bin/sh\necho hello\n")
    assert error_of(subprocess.run, "./script") == errno.EACCES
    os.chmod("script", 0o755)
    assert subprocess.check_output("./script") == b"hello\n"


@program
def links_pipes_and_sockets_work():
    os.symlink("/bin/sh", "shell")
    assert subprocess.check_output(["./shell", "-c", "echo hello"]) == b"hello\n"
    os.mkfifo("pipe")
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("socket")
        server.listen()
        client.connect("socket")
    assert sorted(os.listdir()) == ["pipe", "shell", "socket"]


@program
def a_virtual_environment_works():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    prefix = subprocess.check_output(["env/bin/python", "-c", "import sys; print(sys.prefix)"])
    assert os.path.samefile(prefix.strip(), "env")


@program
def git_commits_and_clones():
    script = """
        git init -q origin; cd origin; mkdir src; echo one > src/a; echo '*.o' > .gitignore
        git add .; git -c user.name=A -c user.email=a@example.org commit -qm one; cd ..
        git clone -q origin clone; mv clone moved; git -C moved fsck
        test -z "$(git -C moved status --porcelain)"; test "$(cat moved/src/a)" = one
        rm -rf origin moved
    """
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["sh", "-ec", script], check=True, env=environment)
    assert os.listdir() == []


def lists_a_large_folder(count=50_000):
    """Expects the files "0", "1" and so on, which are quicker to make on the host."""
    assert sorted(map(int, os.listdir())) == list(range(count))


def describe(top):
    found = {}
    for entry in os.scandir(top):
        mode = stat.S_IMODE(entry.stat(follow_symlinks=False).st_mode)
        if entry.is_symlink():
            found[entry.name] = os.readlink(entry)
        else:
            content = describe(entry) if entry.is_dir() else Path(entry).read_bytes()
            found[entry.name] = (mode, content)
    return found


def random_operations(seed, steps=400):
    """Makes the same random changes here and in a plain folder, and compares every result."""
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as plain, contextlib.ExitStack() as stack:
        sides = [(".", [], stack), (plain, [], stack)]
        for step in range(steps):
            known = sorted(
                os.path.relpath(os.path.join(directory, name), plain)
                for directory, directories, files in os.walk(plain)
                for name in directories + files
            )
            places = ["", *(name for name in known if os.path.isdir(f"{plain}/{name}"))]
            old, new = (
                chance.choice(known)
                if known and chance.random() < reuse
                else os.path.join(chance.choice(places), chance.choice(["a", "b", "c", ".d", ".e"]))
                for reuse in (0.6, 0.2)
            )
            data = chance.randbytes(chance.choice([0, 5, 5000, 40_000]))
            operation = (chance.choice(_OPERATIONS), old, new, chance.randrange(50_000))
            ours, theirs = (_outcome(*side, *operation, data) for side in sides)
            assert ours == theirs, (seed, step, operation, str(ours)[:80], str(theirs)[:80])
        assert describe(".") == describe(plain), seed


_OPERATIONS = [
    *("write", "append", "read", "truncate", "chmod", "stat", "list", "unlink", "rmdir"),
    *("link", "symlink", "open", "close", "pread", "pwrite", "mkdir", "mkdir", *["rename"] * 4),
]


def _outcome(top, files, stack, operation, old, new, number, data):
    path = Path(top, old)
    try:
        match operation:
            case "write" | "append":
                with open(path, operation[0] + "b") as file:
                    return file.write(data)
            case "read":
                return path.read_bytes()
            case "truncate":
                return os.truncate(path, number)
            case "chmod":
                return path.chmod(0o700 | number & 0o77)
            case "stat":
                return path.lstat().st_mode, path.is_file() and path.stat().st_size
            case "list":
                return sorted(os.listdir(path))
            case "unlink" | "rmdir" | "mkdir":
                return getattr(path, operation)()
            case "symlink":
                return path.symlink_to("/nowhere/at/all")
            case "link":
                return os.link(path, Path(top, new), follow_symlinks=False)
            case "rename":
                return os.rename(path, Path(top, new))
            case "open":
                return files.append(stack.enter_context(path.open("r+b", buffering=0)))
            case "close" if files:
                return files.pop(number % len(files)).close()
            case "pread" if files:
                return os.pread(files[number % len(files)].fileno(), 100_000, 0)
            case "pwrite" if files:
                return os.pwrite(files[number % len(files)].fileno(), data, number)
    except OSError as error:
        return errno.errorcode[error.errno]
