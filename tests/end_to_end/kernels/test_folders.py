"""What a real project does with files. tests/end_to_end/system runs all of it again."""

import contextlib
import fcntl
import os
import shlex
import shutil
import sqlite3
import subprocess
from types import SimpleNamespace

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.client.daemon import Client
from space_kernels.provisioner import launch_request
from tests.support.host import SMALL
from tests.support.notebook import attach
from tests.support.pair import IMPORTS, two_kernels

pytestmark = pytest.mark.vm
PROFILE = "python-pip"  # small, and with a workspace on both kinds of daemon
GIT = "git -c user.name=A -c user.email=a@example.org"


def do(call, notebook, **arguments):
    return Client().call(call, kernel=notebook.id, **arguments)


def share(notebook, folder, **options):
    launch = launch_request(Client(), None, {})
    return do("share", notebook, folder=str(folder), launch=launch, **options)


def step(notebook, folder, *flags):
    return shlex.join(["space-kernels", "share", notebook.id, str(folder), *flags])


def failure(notebook, code):
    result = notebook.attempt(code)
    return result.reply["content"].get("evalue"), result.stderr.splitlines()


def on_host(script, cwd):
    return subprocess.check_output(["sh", "-ec", script], cwd=cwd, text=True)


@pytest.fixture(scope="module")
def pair(host, tmp_path_factory):
    root = tmp_path_factory.mktemp("project") / "notebooks"
    root.mkdir()
    with two_kernels(PROFILE, root) as kernels:
        yield kernels


@pytest.fixture
def project(tmp_path):
    for name in ("notebooks", "data", ".git"):
        (tmp_path / name).mkdir()
    (tmp_path / "data/x.csv").write_text("1,2")
    return tmp_path


def test_a_write_beside_the_workspace_fails_with_the_step_that_allows_it(a, here):
    beside = here.parent.parent
    code = "os.makedirs('../../out'); open('../../out/r.csv', 'w').close()"

    error, (notice,) = failure(a, code)

    assert "Read-only file system" in error
    assert notice.endswith(step(a, beside, "--write"))
    assert os.listdir(beside) == ["notebooks"]
    own = f"Path('/tmp/{here.name}').touch(); Path('~/own').expanduser().touch()"
    assert a.run(own).stderr == ""
    assert not os.path.exists(f"/tmp/{here.name}")


def test_a_link_to_another_disk_names_the_folder_to_share(a, here, tmp_path):
    (tmp_path / "x.csv").write_text("1,2")
    (here / "data").symlink_to(tmp_path)

    error, (notice,) = failure(a, "open('data/x.csv')")
    assert "No such file" in error
    assert notice.endswith(step(a, tmp_path))

    share(a, tmp_path)
    assert a.value("open('data/x.csv').read()") == "1,2"


def test_a_shared_folder_is_read_only_unless_asked_and_stays_with_its_kernel(host, start, project):
    notebook, data = start(PROFILE, cwd=str(project / "notebooks")), project / "data"
    read, write = "open('../data/x.csv').read()", "open('../data/y.csv', 'w').close()"
    assert failure(notebook, read)[1][0].endswith(step(notebook, data))

    assert share(notebook, data) == str(data)
    assert notebook.value(read) == "1,2"
    error, (notice,) = failure(notebook, write)
    assert "Read-only file system" in error
    assert notice.endswith(step(notebook, data, "--write"))

    share(notebook, data, write=True)
    do("suspend", notebook)
    assert notebook.run(write).stderr == ""
    assert (data / "y.csv").exists()
    (fork,) = do("fork", notebook)
    with attach(SimpleNamespace(client=Client()), fork) as forked:
        assert forked.value(read) == "1,2"
    notebook.manager.restart_kernel(now=True)
    assert notebook.value(read) == "1,2"


def test_no_kernel_is_given_our_own_folders_or_the_guests_system(a):
    os.makedirs(private := Client().paths.data / "images", exist_ok=True)
    for folder, error in [
        (private, "may not see"),
        ("/usr", "own system"),
        ("/no/such", "/no/such"),
    ]:
        with pytest.raises(SpaceKernelsError, match=error):
            share(a, folder)


@pytest.mark.slow("firecracker")
def test_a_restart_takes_the_profile_as_it_is_now(host, start, project, tmp_path_factory):
    models, out = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("out")
    (models / "weights").write_text("w")
    profile = f"[profiles.changing]\n{SMALL}pool = 0\n"
    with host.also(profile):
        notebook = start("changing", cwd=str(project / "notebooks"))
        assert notebook.value("os.listdir('..')", IMPORTS) == ["notebooks"]

    mounts = f'mounts = ["{models}", {{ path = "{out}", write = true }}]'
    with host.also(profile.replace("384", "512") + f'workspace_root = "project"\n{mounts}'):
        notebook.manager.restart_kernel(now=True)

        assert "a restart cannot apply: memory." in notebook.run(IMPORTS).stderr
        assert notebook.value("open('../data/x.csv').read()") == "1,2"
        notebook.run(f"Path('{out}/copy').write_text(Path('{models}/weights').read_text())")
        assert "Read-only" in failure(notebook, f"os.remove('{models}/weights')")[0]
    assert (out / "copy").read_text() == "w"


def test_one_sqlite_writer_and_one_flock_lock_out_other_kernels_and_the_host(a, b, here):
    connect = "db = sqlite3.connect('db', timeout=0, isolation_level=None); lock = open('l', 'w')"
    a.run(f"{connect}; db.execute('create table t (n)'); db.execute('begin immediate')")
    a.run("db.execute('insert into t values (1)'); fcntl.flock(lock, fcntl.LOCK_EX)")

    assert failure(b, f"{connect}; db.execute('begin immediate')")[0] == "database is locked"
    assert b.attempt("fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)").error == "BlockingIOError"
    with pytest.raises(sqlite3.OperationalError, match="database is locked"):
        sqlite3.connect(here / "db", timeout=0).execute("begin immediate")
    with open(here / "l") as hosts, pytest.raises(BlockingIOError):
        fcntl.flock(hosts, fcntl.LOCK_EX | fcntl.LOCK_NB)

    waiting = b.submit("fcntl.flock(lock, fcntl.LOCK_EX); lock.close()")
    a.run("db.execute('commit'); lock.close()")
    assert b.finish(waiting).error is None
    assert b.value("db.execute('select * from t').fetchall()") == [(1,)]


def test_sqlite_in_wal_mode_is_refused_from_a_second_place(a, b, here):
    connect = "db = sqlite3.connect('db', isolation_level=None)"
    a.run(f"{connect}; db.executescript('pragma journal_mode=wal; create table t (n)')")

    result = b.attempt(f"{connect}; db.execute('insert into t values (1)')")

    assert result.error == "OperationalError"
    assert "from one place at a time" in result.stderr
    a.run("db.close()")
    b.run("db.execute('insert into t values (2)'); db.close()")
    with contextlib.closing(sqlite3.connect(here / "db")) as hosts:
        assert hosts.execute("select * from t").fetchall() == [(2,)]


def test_a_lock_has_one_holder_through_a_suspend_a_fork_and_a_rollback(start, tmp_path):
    notebook = start(PROFILE)
    begin = "db.execute('begin immediate'); db.execute('insert into t values (1)')"
    notebook.run(f"{IMPORTS}; db = sqlite3.connect('db', isolation_level=None)")
    notebook.run(f"db.execute('create table t (n)'); {begin}")
    do("suspend", notebook)

    (fork,) = do("fork", notebook)
    with attach(SimpleNamespace(client=Client()), fork) as forked:
        error, notices = failure(forked, "db.execute('commit')")
    assert error == "disk I/O error"
    assert "has lost its lock" in notices[0]
    assert notebook.run("db.execute('commit')").stderr == ""

    do("rollback", notebook, snapshot=do("snapshots", notebook)[0]["id"])
    assert failure(notebook, "db.execute('commit')")[0] == "disk I/O error"
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as hosts:
        assert hosts.execute("select * from t").fetchall() == [(1,)]


def test_hard_links_work_within_the_workspace(a, here, tmp_path):
    a.run("Path('t').write_text('1'); os.link('t', 'u'); os.unlink('t'); Path('t').touch()")
    assert a.attempt("os.link('t', 'u')").error == "FileExistsError"

    os.link(here / "u", here / "v")
    a.run("with open('u', 'a') as file: file.write('2')")
    assert (here / "v").read_text() == "12"

    os.link(here / "u", tmp_path / "outside")
    assert "another hard link" in a.attempt("open('u', 'w')").stderr
    assert (tmp_path / "outside").read_text() == "12"


def test_dot_names_that_are_data_are_ordinary_files(a, here):
    (here / ".gitignore").write_text("*.tmp")

    result = a.run("os.mkdir('z'); Path('z/.zarray').write_text(Path('.gitignore').read_text())")

    assert (result.stderr, (here / "z/.zarray").read_text()) == ("", "*.tmp")


def test_links_and_dot_entries_are_kept_for_other_kernels(a, b, here):
    result = a.run(
        "os.makedirs('hf/s/r'); os.mkdir('hf/blobs'); Path('hf/blobs/b').write_text('{}')\n"
        "os.symlink('../../blobs/b', 'hf/s/r/config.json')\n"
        "os.mkdir('.git'); Path('.git/HEAD').write_text('main')"
    )

    assert result.stderr.count("the host's programs do not see") == 2
    assert b.value("open('hf/s/r/config.json').read(), open('.git/HEAD').read()") == ("{}", "main")
    assert not [each for each in here.rglob("*") if each.is_symlink() or each.name == ".git"]


def test_a_hidden_name_gets_one_notice_with_the_setting_that_shows_it(a, here):
    (here / ".env").write_text("TOKEN=1")
    (here / ".github").mkdir()
    (here / ".github/ci.yml").write_text("old")

    (notice,) = a.run("assert not os.path.isfile('.env')").stderr.splitlines()
    assert 'add ".env" to profiles.python-pip.workspace_show' in notice
    assert "profiles.python-pip.secrets" in notice
    assert a.run("os.path.isfile('.env')").stderr == ""

    result = a.run("os.makedirs('.github'); Path('.github/ci.yml').write_text('new')")
    assert "The host has its own" in result.stderr
    assert (here / ".github/ci.yml").read_text() == "old"


def test_git_in_the_hosts_repository_names_the_setting_that_shows_it(a, here):
    on_host("git init -q", here)

    result = a.run("!git status")

    assert "not a git repository" in result.stdout
    assert 'add ".git" to profiles.python-pip.workspace_show' in result.stderr


@pytest.mark.slow
def test_where_git_is_shown_a_commit_holds_what_the_hosts_would(host, start, tmp_path):
    on_host("echo .env | tee .gitignore .env .hidden; git init -q; git add -A", tmp_path)
    on_host(f"{GIT} commit -qm one", tmp_path)
    with host.also(f'[profiles.git]\n{SMALL}pool = 0\nworkspace_show = [".git", ".env"]'):
        start("git").run(f"!touch new.py && git add -A && {GIT} commit -qm two")

    assert on_host("git show --name-status --format=%s", tmp_path) == "two\n\nA\tnew.py\n"
    assert on_host("git status --porcelain", tmp_path) == ""


@pytest.mark.slow
def test_a_clone_outlasts_its_kernel(start, tmp_path):
    on_host(f"git init -q; {GIT} commit --allow-empty -qm first; git clone -q --bare . o", tmp_path)
    first = start(PROFILE)
    first.run("!git clone o clone")
    first.manager.shutdown_kernel()

    assert start(PROFILE).run("!git -C clone --no-pager log --format=%s").stdout.split() == [
        "first"
    ]


def test_uses_that_the_host_never_sees_get_a_notice(a, here):
    (here / "read").write_text("old")
    (here / "store").mkdir()
    a.run("import ctypes, mmap, time; Path('written').write_text('1')")
    request = a.submit(
        "libc = ctypes.CDLL(None)\n"
        "libc.inotify_add_watch(watcher := libc.inotify_init(), b'.', 2); os.close(watcher)\n"
        "fcntl.flock(fd := os.open('store', os.O_RDONLY), fcntl.LOCK_SH); os.close(fd)\n"
        "with open('written', 'r+') as file: written = mmap.mmap(file.fileno(), 0)\n"
        "with open('read') as file: read = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)\n"
        "assert read[:] == b'old'\n"
        "os.mkfifo('pipe'); os.chown('read', 5, 5); Path('/opt/result.csv').touch()\n"
        "while read[:] == b'old': time.sleep(0.1)\n"
        "read.close(); written.close()"
    )
    missing = {f"{here}/store is a directory"}
    missing |= {f"{here}/written is mapped", f"{here}/pipe is a pipe"}
    missing |= {"with inotify", "another owner", "/opt/result.csv is on this kernel's own disk"}
    while missing:
        text = a.next_output()["content"].get("text", "")
        missing = {each for each in missing if each not in text}

    with open(here / "read", "r+") as hosts:
        hosts.write("new")
    assert a.finish(request).error is None
    request = a.submit("fcntl.flock(os.open('..', os.O_RDONLY), fcntl.LOCK_SH); time.sleep(600)")
    a.wait_for_output(f"{here.parent} is a directory")
    a.manager.interrupt_kernel()
    a.finish(request)


def test_watches_and_locks_on_the_guests_own_disk_get_no_notice(b):
    result = b.run(
        "import ctypes; libc = ctypes.CDLL(None); os.listdir()\n"
        "assert libc.inotify_add_watch(libc.inotify_init(), b'/tmp', 2) > 0\n"
        "fcntl.flock(os.open('/tmp', os.O_RDONLY), fcntl.LOCK_EX); os.listdir()"
    )

    assert result.stderr == ""


@pytest.mark.slow("firecracker")
def test_a_workspace_that_the_host_makes_anew_shows(start, tmp_path):
    notebook = start(PROFILE)
    assert notebook.value("os.listdir()", IMPORTS) == []

    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    (tmp_path / "new").touch()

    assert notebook.value("os.listdir()") == ["new"]
