"""The notebook's folder, as a real guest sees it."""

import contextlib
import os
import shutil
import stat

import pytest

from space_kernels import SpaceKernelsError
from tests.support.cache import REPOSITORY
from tests.support.host import SMALL
from tests.support.notebook import Notebook
from tests.workspace import programs

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def shared(host, tmp_path_factory):
    root = tmp_path_factory.mktemp("a földer")
    shutil.copy(REPOSITORY / "tests/workspace/programs.py", root)
    with contextlib.closing(Notebook("python", cwd=str(root))) as notebook:
        notebook.run("import errno, os, programs; from pathlib import Path")
        notebook.root = root
        yield notebook


@pytest.fixture
def guest(shared, request):
    """The shared kernel, in an empty folder that the host knows as `guest.here`."""
    shared.here = shared.root / request.node.name
    shared.here.mkdir()
    shared.run(f"os.chdir({str(shared.here)!r})")
    return shared


def errno_of(notebook, statement):
    setup = (
        f"import errno\ntry: {statement}; name = None\n"
        "except OSError as error: name = errno.errorcode[error.errno]"
    )
    return notebook.value("name", setup)


@pytest.mark.parametrize("name", programs.PROGRAMS)
@pytest.mark.slow("firecracker")
def test_ordinary_programs_work(guest, name):
    assert guest.attempt(f"programs.PROGRAMS[{name!r}]()").reply["content"].get("traceback") is None


@pytest.mark.slow("firecracker")
def test_random_operations_match_a_plain_folder(guest):
    assert guest.attempt("programs.random_operations(7, steps=150)").error is None


@pytest.mark.slow("firecracker")
def test_a_folder_of_fifty_thousand_entries_is_listed(guest):
    for number in range(50_000):
        os.mknod(guest.here / str(number))

    assert guest.value("sorted(map(int, os.listdir())) == list(range(50_000))")


def test_files_are_live_both_ways(guest):
    assert guest.value("os.path.exists('data.csv')") is False
    (guest.here / "data.csv").write_text("a,b\n1,2\n")

    guest.run("import pandas as pd; (pd.read_csv('data.csv') * 2).to_csv('out.csv', index=False)")

    assert (guest.here / "out.csv").read_text() == "a,b\n2,4\n"
    assert (guest.here / "out.csv").stat().st_uid == os.getuid()


@pytest.mark.slow("firecracker")
def test_autoreload_sees_an_edit(guest):
    module = guest.here / "utils.py"
    module.write_text("def answer(): return 1\n")
    os.utime(module, (1, 1))
    assert guest.value("utils.answer()", "%load_ext autoreload\n%autoreload 1\n%aimport utils") == 1

    module.write_text("def answer(): return 22\n")

    assert guest.value("utils.answer()", "%autoreload 0") == 22


@pytest.mark.slow("firecracker")
def test_appends_take_effect_once_while_the_link_is_cut(host, guest):
    code = (
        "with open('log', 'ab', buffering=0) as log:\n"
        "    for n in range(120):\n"
        "        log.write(b'%d\\n' % n); os.mkdir(f'd{n}')\n"
        "        if n % 20 == 0: print('at', n, flush=True)"
    )
    request = guest.submit(code)
    for _ in range(6):
        guest.wait_for_output("at")
        host.client.call("cut_link", kernel=guest.id)

    assert guest.finish(request).error is None
    assert (guest.here / "log").read_text().split() == [str(n) for n in range(120)]


def test_nothing_outside_the_folder_is_reached_and_no_trap_is_left(guest, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("host only")
    (guest.here / "way-out").symlink_to(secret)

    assert errno_of(guest, "open('way-out')") == "ENOENT"
    assert errno_of(guest, f"open({os.path.relpath(secret, guest.here)!r})") == "ENOENT"
    assert errno_of(guest, "os.mknod('disk', 0o60600, os.makedev(8, 0))") == "EPERM"
    guest.run(
        f"os.symlink({str(secret)!r}, 'trap'); Path('tool').touch(); os.chmod('tool', 0o6755)"
    )

    assert sorted(os.listdir(guest.here)) == [".space-kernels", "tool", "way-out"]
    assert not [each for each in (guest.here / ".space-kernels").iterdir() if each.is_symlink()]
    assert stat.S_IMODE((guest.here / "tool").stat().st_mode) == 0o755


def test_the_hosts_dot_entries_are_hidden_and_the_guests_are_kept_apart(guest):
    (guest.here / ".env").write_text("TOKEN=1")
    assert guest.value("(os.listdir(), os.path.exists('.env'))") == ([], False)

    guest.run(
        "Path('.env').write_text('mine'); os.makedirs('.git/hooks')\n"
        "Path('.draft').write_text('done'); os.rename('.draft', 'final')"
    )

    assert sorted(os.listdir(guest.here)) == [".env", ".space-kernels", "final"]
    assert [(guest.here / name).read_text() for name in (".env", "final")] == ["TOKEN=1", "done"]


@pytest.mark.slow("firecracker")
def test_a_profile_can_widen_to_the_project_show_a_dot_entry_and_forbid_writes(
    host, start, tmp_path
):
    for name in (".git/HEAD", ".ssh/key", "data/x.csv", "notes/a.ipynb"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    settings = 'workspace = "ro"\nworkspace_root = "project"\nworkspace_show = [".git"]\npool = 0'

    with host.also(f"[profiles.wide]\n{SMALL}{settings}"):
        notebook = start("wide", cwd=str(tmp_path / "notes"))

    assert notebook.value("os.getcwd()", "import os") == str(tmp_path / "notes")
    assert notebook.value("sorted(os.listdir('..'))") == [".git", "data", "notes"]
    assert notebook.value("open('../data/x.csv').read()") == "data/x.csv"
    assert errno_of(notebook, "open('new', 'w')") == "EROFS"


def test_a_profile_can_turn_the_workspace_off(host, start, tmp_path):
    with host.also(f'[profiles.closed]\n{SMALL}workspace = "none"\npool = 0'):
        notebook = start("closed")

    assert notebook.value(f"(os.getcwd(), os.path.exists({str(tmp_path)!r}))", "import os") == (
        "/root",
        False,
    )


@pytest.mark.slow("firecracker")
def test_jupyters_runtime_folder_and_ours_never_show(host, start, tmp_path, monkeypatch):
    (tmp_path / "runtime").mkdir()
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "runtime"))

    assert start().value("os.listdir()", "import os") == ["data"]
    with pytest.raises(SpaceKernelsError, match="which a kernel may not see"):
        start(cwd=str(host.paths.state))
    with pytest.raises(SpaceKernelsError, match="cover the guest's own system"):
        start(cwd="/")
