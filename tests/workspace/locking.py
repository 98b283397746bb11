"""Checks of locks between a kernel, a second kernel and the host. stack.py runs them."""

import contextlib
import errno
import fcntl
import os
import signal
import sqlite3
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from programs import error_of
from stand_in import FOLDER, HOST, OTHER, notices, order

from space_kernels.workspace import calls

_NOW = fcntl.LOCK_EX | fcntl.LOCK_NB
_ADD = """
import sqlite3, sys
sys.stdin.read()
database = sqlite3.connect(sys.argv[1], timeout=float(sys.argv[2]), isolation_level=None)
for _ in range(int(sys.argv[3])):
    database.execute("begin immediate")
    database.execute("insert into t select count(*) from t")
    database.execute("commit")
"""


def _writer(folder, rows=1, timeout=0):
    """It begins when its input ends."""
    command = [sys.executable, "-I", "-c", _ADD, f"{folder}/db", str(timeout), str(rows)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def _add_rows(*arguments):
    return _writer(*arguments).communicate()[1]


def _database(journal="delete"):
    database = sqlite3.connect("db", isolation_level=None)
    database.execute(f"pragma journal_mode={journal}")
    database.execute("create table t (n unique)")
    return database


def _check_rows(count):
    with contextlib.closing(sqlite3.connect(HOST / "db")) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
        assert database.execute("select count(*) from t").fetchone() == (count,)


def _sqlite_error(database, statement):
    try:
        database.execute(statement)
    except sqlite3.OperationalError as error:
        return str(error)


def _is_free(path):
    with open(path) as file:
        return not error_of(fcntl.flock, file, _NOW)


def _ofd(file, command, kind, start, length):
    packed = fcntl.fcntl(file, command, struct.pack("hhqqi4x", kind, 0, start, length, 0))
    kind, _, start, length, _ = struct.unpack("hhqqi4x", packed)
    return kind, start, length


def flock_binds_the_host_and_other_kernels():
    with open("lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert not _is_free(HOST / "lock")
        assert not _is_free(OTHER / "lock")
        fcntl.flock(file, fcntl.LOCK_SH)
        with open(OTHER / "lock") as theirs:
            fcntl.flock(theirs, fcntl.LOCK_SH | fcntl.LOCK_NB)
            assert error_of(fcntl.flock, file, _NOW) == errno.EAGAIN
    with open(HOST / "lock") as hosts:
        fcntl.flock(hosts, fcntl.LOCK_EX)  # it returns once both have let go
        assert not _is_free("lock")


def ranges_are_locked_and_unlocked_in_part():
    with open("file", "w+") as ours, open(HOST / "file", "r+") as hosts:
        fcntl.lockf(ours, fcntl.LOCK_EX, 30, 10)
        fcntl.lockf(ours, fcntl.LOCK_UN, 10, 20)
        assert _ofd(hosts, fcntl.F_OFD_GETLK, fcntl.F_RDLCK, 20, 0) == (fcntl.F_WRLCK, 30, 10)
        _ofd(hosts, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, 20, 10)
        assert _ofd(ours, fcntl.F_GETLK, fcntl.F_RDLCK, 0, 0) == (fcntl.F_WRLCK, 20, 10)
        open("file").close()  # which ends all of this process's locks on the file
        assert _ofd(hosts, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 0, 0)[0] == fcntl.F_UNLCK


def a_wait_ends_when_the_host_lets_go_or_a_signal_comes():
    def give_up(*_):
        raise TimeoutError(errno.ETIMEDOUT, "")

    with open("lock", "w") as ours, open(HOST / "lock") as hosts, ThreadPoolExecutor(1) as pool:
        fcntl.flock(hosts, fcntl.LOCK_EX)
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        assert error_of(fcntl.flock, ours, fcntl.LOCK_EX) == errno.ETIMEDOUT
        os.truncate(FOLDER / "calls", 0)
        waiter = pool.submit(fcntl.flock, ours, fcntl.LOCK_EX)
        while calls.LOCK not in (FOLDER / "calls").read_bytes():
            Path("other work").touch()
        assert not waiter.done()
        fcntl.flock(hosts, fcntl.LOCK_UN)
        waiter.result()
        assert not _is_free(HOST / "lock")


def a_deadlock_within_a_kernel_is_refused():
    code = (
        "import fcntl; f = open('lock', 'r+'); fcntl.lockf(f, fcntl.LOCK_EX, 1, 1); print()\n"
        "try: fcntl.lockf(f, fcntl.LOCK_EX, 1, 0)\n"
        "except OSError as error: exit(error.errno)"
    )
    with open("lock", "w") as ours:
        fcntl.lockf(ours, fcntl.LOCK_EX, 1, 0)
        with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as rival:
            rival.stdout.readline()
            error = error_of(fcntl.lockf, ours, fcntl.LOCK_EX, 1, 1)
            fcntl.lockf(ours, fcntl.LOCK_UN)
    assert sorted([error or 0, rival.returncode]) == [0, errno.EDEADLK]  # whichever came second


def a_wait_that_may_be_a_deadlock_with_the_host_is_reported():
    with open("lock", "w") as ours, open(HOST / "lock", "w") as hosts:
        fcntl.lockf(ours, fcntl.LOCK_EX, 1, 0)
        fcntl.lockf(hosts, fcntl.LOCK_EX, 1, 1)
        with ThreadPoolExecutor(1) as pool:
            waiter = pool.submit(fcntl.lockf, ours, fcntl.LOCK_EX, 1, 1)
            while not (FOLDER / "notices").read_text():
                assert not wait([waiter], 0.1).done
            hosts.close()
        assert (waiter.result(), notices()) == (None, [("long_wait", "lock")])


def a_killed_process_lets_go():
    code = "import fcntl; f = open('lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code], **pipes) as holder:
        holder.stdout.readline()
        with open(HOST / "lock", "w") as hosts:
            assert error_of(fcntl.lockf, hosts, _NOW) == errno.EAGAIN
            holder.kill()
            holder.wait()
            fcntl.lockf(hosts, _NOW)


def a_lock_follows_its_file():
    with open("lock", "w") as first, open("lock") as second, open(HOST / "lock") as hosts:
        fcntl.flock(first, fcntl.LOCK_EX)
        os.rename("lock", "moved")
        order("resume")
        os.link("moved", "twin")
        assert not _is_free("twin")
        for name in ("moved", "twin"):
            os.remove(name)
        assert error_of(fcntl.flock, second, _NOW) == error_of(fcntl.flock, hosts, _NOW)
        assert error_of(fcntl.flock, second, _NOW) == errno.EAGAIN
        fcntl.flock(first, fcntl.LOCK_UN)
        fcntl.flock(hosts, _NOW)


def one_sqlite_writer_locks_out_the_rest():
    database = _database()
    database.execute("begin immediate")
    database.execute("insert into t values (0)")
    assert "database is locked" in _add_rows(OTHER)
    assert "database is locked" in _add_rows(HOST)
    database.execute("commit")
    assert _add_rows(OTHER) == _add_rows(HOST) == ""
    assert database.execute("select count(*) from t").fetchone() == (3,)


def three_sqlite_writers_lose_nothing():
    _database().close()
    with ThreadPoolExecutor(3) as pool:
        errors = pool.map(lambda folder: _add_rows(folder, 40, 120), (".", OTHER, HOST))
        assert list(errors) == [""] * 3
    _check_rows(120)


def sqlite_in_wal_mode_works_from_one_place_at_a_time():
    with contextlib.closing(_database("wal")) as database:
        database.execute("insert into t values (0)")
        assert _add_rows(".") == ""
        with ThreadPoolExecutor(2) as pool:  # SQLite tries for 10 s
            assert all("OperationalError" in e for e in pool.map(_add_rows, (OTHER, HOST)))
        assert ("shared_memory", "db-shm") in notices()
        database.execute("insert into t values (2)")
    assert _add_rows(OTHER) == _add_rows(HOST) == _add_rows(".") == ""
    _check_rows(6)


def a_transaction_outlasts_a_suspend_that_nobody_used():
    database = _database()
    database.execute("begin immediate")
    database.execute("insert into t values (0)")
    order("suspend")
    order("resume")
    os.listdir()
    assert "database is locked" in _add_rows(HOST)
    database.execute("commit")
    _check_rows(1)
    assert notices() == []


def a_transaction_fails_if_another_wrote_during_the_suspend():
    for rows, journal in enumerate(("delete", "wal"), 1):
        with contextlib.closing(_database() if rows == 1 else sqlite3.connect("db")) as database:
            database.execute(f"pragma journal_mode={journal}")
            database.execute("begin immediate")
            database.execute("insert into t values (-1)")
            writer = _writer(HOST)  # a fork of this process would wait for the suspended kernel
            order("suspend")
            assert writer.communicate()[1] == ""
            order("resume")
            assert _sqlite_error(database, "commit") in ("disk I/O error", "locking protocol")
            assert ("lock_lost", "db") in notices()
        _check_rows(rows)
    assert _add_rows(".") == ""


def a_lock_that_another_took_during_a_suspend_guards_nothing():
    with open("lock", "w") as ours, open(HOST / "lock") as hosts:
        fcntl.flock(ours, fcntl.LOCK_EX)
        order("suspend")
        fcntl.flock(hosts, _NOW)
        order("resume")
        assert error_of(Path("guarded").touch) == errno.EIO
        assert notices() == [("lock_lost", "lock")]
        assert os.listdir() == ["lock"]
        fcntl.flock(ours, fcntl.LOCK_UN)
        Path("guarded").touch()


def a_lock_file_that_was_free_for_a_while_is_reported():
    with open("lock", "w") as ours:
        fcntl.flock(ours, fcntl.LOCK_EX)
        order("resume")
        Path("guarded").touch()
        assert not _is_free(HOST / "lock")
        assert notices() == [("lock_retaken", "lock")]


def a_fork_or_a_rollback_loses_every_lock():
    database = _database()
    database.execute("begin immediate")
    database.execute("insert into t values (0)")
    order("rewind")
    assert _sqlite_error(database, "commit") == "disk I/O error"
    assert ("lock_lost", "db") in notices()
    database.close()
    assert _add_rows(".") == ""
    _check_rows(1)
