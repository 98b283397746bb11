"""The boundary around several folders, with links and locks, whatever the guest sends."""

import errno
import fcntl
import gc
import os
import random
import stat
import struct
import tracemalloc

import pytest

from space_kernels.workspace import calls, hard_links, locks
from space_kernels.workspace.calls import pack
from space_kernels.workspace.host import names
from space_kernels.workspace.host.shares import Share
from space_kernels.workspace.host.view import View
from tests.workspace.test_server import DIRECTORY, FILE, code, descriptors_into, snapshot

SECRET = b"not for kernels"
SHARES = {"work": True, "work/raw/data": False, "models": False, "models/cache": True, "out": True}
UNSEEN = ("outside/secret", "work/.env", "work/.git/config", "work/venv/python")
FIXED = (*UNSEEN, "work/raw/data/file", "models/file")
HOSTS_LINKS = {"work/away": "../outside", "work/leak": "../outside/secret", "work/d/up": "../file"}
LINK, WRITE_LOCK = stat.S_IFLNK | 0o777, fcntl.F_WRLCK


class Guest:
    """Makes calls with paths relative to `top`, which holds all the folders."""

    def __init__(self, top):
        self.top = top
        for name in (*FIXED, "work/file", "work/d/file", "models/cache/file", "out/file"):
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_bytes(SECRET if name in UNSEEN else b"text")
        for name, target in HOSTS_LINKS.items():
            (top / name).symlink_to(target)
        (top / "work/twin").hardlink_to(top / "models/file")
        (top / "out/twin").hardlink_to(top / "work/raw/data/file")
        (top / "work/raw/twin").hardlink_to(top / "work/raw/data/file")
        (top / "work/raw/data/other").write_text("text")
        (top / "work/other").hardlink_to(top / "work/raw/data/other")
        conceal = (str(top / "work/venv"),)
        self.view = View([Share(str(top / at), write, (), conceal) for at, write in SHARES.items()])

    def path(self, name):
        return os.fsencode(f"{self.top}/{name}")

    def call(self, operation, name, data=b"", **fields):
        data = self.path(data) if isinstance(data, str) else data
        return self.view.handle([*pack(operation, self.path(name), data, **fields), b""])[0]


@pytest.fixture
def guest(tmp_path):
    guest = Guest(tmp_path)
    yield guest
    guest.view.close()
    assert descriptors_into(tmp_path) == []


def is_free(path, kind=WRITE_LOCK):
    with open(path, "r+b") as file:
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, 0, 0, 0))
            if kind == WRITE_LOCK:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


REFUSALS = {
    "link a read-only file in": (calls.LINK, "models/file", "work/new", errno.EXDEV),
    "link a nested read-only file": (calls.LINK, "work/raw/data/file", "work/new", errno.EXDEV),
    "link into a read-only folder": (calls.LINK, "models/file", "models/new", errno.EROFS),
    "link an unshared file in": (calls.LINK, "outside/secret", "work/new", errno.EROFS),
    "link a file out": (calls.LINK, "work/file", "outside/new", errno.EROFS),
    "link a hidden file": (calls.LINK, "work/.env", "work/new", errno.ENOENT),
    "link a concealed file": (calls.LINK, "work/venv/python", "work/new", errno.ENOENT),
    "link into a concealed folder": (calls.LINK, "work/file", "work/venv/new", errno.ENOENT),
    "link the host's symlink": (calls.LINK, "work/leak", "work/d/new", errno.EPERM),
    "link through a symlink": (calls.LINK, "work/away/secret", "work/new", errno.ESTALE),
    "link out through a symlink": (calls.LINK, "work/file", "work/away/new", errno.ESTALE),
    "link out by dot dot": (calls.LINK, "work/file", "work/../outside/new", errno.EINVAL),
    "write a read-only file's twin": (calls.WRITE, "work/twin", b"x", errno.EPERM),
    "write a nested one's twin": (calls.WRITE, "work/other", b"x", errno.EPERM),
    "write a nested read-only file": (calls.WRITE, "work/raw/data/file", b"x", errno.EROFS),
    "move out of a read-only folder": (calls.RENAME, "models/file", "work/new", errno.EROFS),
    "move into a read-only folder": (calls.RENAME, "work/file", "models/file", errno.EROFS),
    "move out of every folder": (calls.RENAME, "work/file", "new", errno.EROFS),
    "move a shared folder": (calls.RENAME, "models/cache", "work/new", errno.EBUSY),
    "move the way to one": (calls.RENAME, "work/raw", "work/new", errno.EBUSY),
    "replace a shared folder": (calls.RENAME, "work/d", "out", errno.EBUSY),
    "replace the way to one": (calls.RENAME, "work/d", "work/raw", errno.EBUSY),
    "carry a symlink to another folder": (calls.RENAME, "work/d", "out/d", errno.EPERM),
    "remove a shared folder": (calls.RMDIR, "models/cache", b"", errno.EBUSY),
    "read beside the folders": (calls.READ, "outside/secret", b"", errno.ENOENT),
    "lock an unshared file": (calls.LOCK, "outside/secret", b"1", errno.ENOENT),
    "lock a hidden file": (calls.LOCK, "work/.env", b"1", errno.ENOENT),
    "lock a concealed file": (calls.LOCK, "work/venv/python", b"1", errno.ENOENT),
    "lock a symlink's target": (calls.LOCK, "work/leak", b"1", errno.ESTALE),
    "lock through a symlink": (calls.LOCK, "work/away/secret", b"1", errno.ESTALE),
    "lock readers out of a read-only file": (calls.LOCK, "models/file", b"1", errno.EBADF),
    "lock them out by its twin": (calls.LOCK, "work/twin", b"1", errno.EBADF),
    "lock under a long name": (calls.LOCK, "work/file", bytes(17), errno.EINVAL),
    "test a hidden file's lock": (calls.TEST_LOCK, "work/.env", b"1", errno.ENOENT),
    "forge a notice": (calls.TELL, "outside", b"write_outside", errno.EINVAL),
}


@pytest.mark.parametrize(("operation", "name", "data", "error"), REFUSALS.values(), ids=REFUSALS)
def test_a_call_across_the_boundary_is_refused_and_changes_nothing(
    guest, operation, name, data, error
):
    before = snapshot(guest.top)

    assert code(guest.call(operation, name, data, mode=WRITE_LOCK, size=99)) == error
    assert snapshot(guest.top) == before
    assert all(is_free(guest.top / each) for each in FIXED)


def test_a_guests_locks_are_bounded_and_end_with_its_server(guest):
    def lock(holder, offset):
        fields = {"mode": WRITE_LOCK, "offset": 2 * offset, "size": 1}
        return code(guest.call(calls.LOCK, "work/file", b"%d" % holder, **fields))

    holders = [lock(number, number) for number in range(locks.MOST_HOLDERS + 1)]
    assert holders == [0] * locks.MOST_HOLDERS + [errno.ENOLCK]
    more = range(locks.MOST_HOLDERS, locks.MOST_RANGES + 1)
    ranges = [lock(number % locks.MOST_HOLDERS, number) for number in more]
    assert ranges == [0] * (len(more) - 1) + [errno.ENOLCK]
    assert not is_free(guest.top / "work/file")

    guest.view.close()
    assert is_free(guest.top / "work/file")


def test_the_names_of_hard_links_take_bounded_memory(guest, monkeypatch):
    monkeypatch.setattr(hard_links, "MOST_ADDED_BYTES", 20_000)
    tracemalloc.start()
    for number in range(1000):
        assert code(guest.call(calls.LINK, "out/file", f"out/{number:0250}")) == 0
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 100_000

    monkeypatch.setattr(hard_links, "MOST_SEARCHED_BYTES", 20_000)
    assert code(guest.call(calls.WRITE, "out/file", b"x")) == errno.EPERM  # not all were found


NAMES = (
    *("file", "twin", "other", "d", "new", "db-shm", "away", "leak", "up", "secret", "raw", "data"),
    *("cache", "venv", ".env", ".git", ".gitignore", ".space-kernels", "_git", "@new", ".."),
)
BUSIEST = (calls.MAKE, calls.LINK, calls.RENAME, calls.LOCK, calls.WRITE)


def random_call(chance, guest, known):
    """Mostly sensible, since those calls get furthest."""

    def name():
        return chance.choice(known) + chance.choice(["", "/" + chance.choice(NAMES)])

    def number():
        return chance.choice([0, 1, 99, chance.randrange(1000), -1, 2**63 - 1])

    operation = chance.choice([*BUSIEST * 4, *range(calls.TELL + 2)])
    data, mode = {
        calls.MAKE: (name(), chance.choice([FILE | 0o6000, DIRECTORY, LINK, stat.S_IFIFO])),
        calls.CHANGE: (calls.TIMES.pack(1, 2, 3, 4), 0o6777),
        calls.TELL: (chance.choice(calls.DIFFERENCES), 0),
    }.get(operation, (name(), 0))
    if operation in (calls.LOCK, calls.TEST_LOCK, calls.RELEASE):
        data, mode = b"%d" % chance.randrange(20), chance.randrange(4)
    flags = chance.choice([0, chance.randrange(256)])
    flags &= ~calls.RETAKE if operation == calls.LOCK else 255  # which would wait for its turn
    size = chance.randrange(99) if flags & calls.RESIZE else number()
    path, fields = name(), {"flags": flags, "mode": mode, "offset": number(), "size": size}
    reply = guest.call(operation, path, data, **fields)
    if not reply[0] and operation in (calls.MAKE, calls.LINK, calls.RENAME):
        known.append(path if operation == calls.MAKE else data)
    return operation, reply


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]
)
def test_random_calls_reach_nothing_protected_and_leave_no_trap(guest, seed):
    chance, top = random.Random(seed), guest.top
    protected = ("outside", "work/.env", "work/.git", "work/venv", "work/raw/data", "models/file")
    before = snapshot(*(top / each for each in protected))
    known, succeeded = [*SHARES, *FIXED, *HOSTS_LINKS, "outside", "work/file", "work/d"], set()

    for _ in range(3000):
        operation, reply = random_call(chance, guest, known)
        assert reply[0] == calls.OK or len(reply) == len(reply[0]) == 1
        assert not any(SECRET in part for part in reply)
        succeeded |= set() if reply[0] else {operation}

    assert succeeded > set(BUSIEST)
    assert all(is_free(top / each) for each in UNSEEN)
    assert snapshot(*(top / each for each in protected)) == before
    assert sorted(os.listdir(top)) == ["models", "out", "outside", "work"]
    assert sorted(os.listdir(top / "models")) == ["cache", "file"]
    for path in set(top.rglob("*")) - set(before):
        name, mode = str(path.relative_to(top)), path.lstat().st_mode
        assert stat.S_ISREG(mode) or stat.S_ISDIR(mode) or name in HOSTS_LINKS
        assert not mode & (stat.S_ISUID | stat.S_ISGID)
        assert path.name[0] != "." or path.name in (".gitignore", os.fsdecode(names.KEPT))
