"""Undo and drafts, through the Python API. system/test_undo.py runs them on a system daemon."""

import contextlib
import logging
import random
import sqlite3

import pytest

import space_kernels
from space_kernels import NotFound, SpaceKernelsError
from space_kernels.client.daemon import Client
from tests.history.support import host_writes, tree

pytestmark = pytest.mark.vm

IMPORTS = "import os, shutil, sqlite3, subprocess; from pathlib import Path"


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work/data").mkdir(parents=True)
    for name in ("notes.txt", "data/a.csv", "data/b.csv"):
        host_writes(folder.parent / name, f"{name}\n".encode())
    return folder.parent


@pytest.fixture
def begin(host, work):
    with contextlib.ExitStack() as stack:

        def begin(**options):
            kernel = stack.enter_context(space_kernels.start("python-pip", cwd=work, **options))
            run(kernel, IMPORTS)
            return kernel

        yield begin


def run(kernel, code):
    result = kernel.run(code)
    assert not result.error, result.error
    return result.text.strip()


def test_undo_takes_back_variables_processes_the_disk_and_files_and_can_be_redone(begin, work):
    kernel = begin(undo=True)
    look = "print(x, child.poll(), os.path.exists('/var/own'), sorted(os.listdir()))"
    run(kernel, "x, child = 1, subprocess.Popen(['sleep', '9999'])")
    first = tree(work, times=True)
    run(kernel, "x = 2; Path('notes.txt').write_text('new'); Path('made').touch()")
    second = tree(work, times=True)
    run(kernel, "del x; child.kill(); Path('/var/own').touch(); shutil.rmtree('data')")
    third = tree(work, times=True)

    undone = kernel.undo()

    assert (undone.cells[0][:5], undone.warnings) == ("del x", [])
    assert undone.files == [str(work / name) for name in ("data", "data/a.csv", "data/b.csv")]
    assert tree(work, times=True) == second
    kernel.redo()
    assert tree(work, times=True) == third
    with pytest.raises(NotFound, match="nothing to redo"):
        kernel.redo()

    kernel.undo()
    host_writes(work / "made", b"the user's")
    undone = kernel.undo()

    assert [*undone.left] == [str(work / "made")]
    assert str(work / "made") in undone.warnings[0]
    (work / "made").unlink()
    assert tree(work, times=True) == first
    assert run(kernel, look) == "1 None False ['data', 'notes.txt']"


@pytest.mark.slow("firecracker")
def test_only_a_rollback_with_files_rewinds_them_even_across_a_suspend(begin, work):
    kernel, before = begin(undo=True), tree(work)
    kernel.checkpoint("start")
    run(kernel, "db = sqlite3.connect('db'); db.executescript('create table t (x)')")
    run(kernel, "db.close(); os.rename('data', 'moved')")
    after = tree(work)
    kernel.suspend()

    kernel.rollback("start")
    assert tree(work) == after
    present = kernel.rollback("start", files=True)
    assert tree(work) == before
    kernel.rollback(present, files=True)
    assert tree(work) == after

    with pytest.raises(SpaceKernelsError, match="undo=True"):
        begin().undo()


def test_forks_each_try_a_draft_and_only_the_one_that_is_applied_reaches_the_host(begin, work):
    kernel, before = begin(workspace="draft"), tree(work)
    run(kernel, "os.remove('data/b.csv')")
    host_writes(work / "data/live.csv", b"live")

    with contextlib.ExitStack() as stack:
        forks = [stack.enter_context(each) for each in kernel.fork(2)]
        for number, fork in enumerate(forks):
            run(fork, f"print({number}, file=open('notes.txt', 'a'), flush=True)")
        listed = "print(sorted(os.listdir('data')), Path('notes.txt').read_text().split())"
        assert run(forks[0], listed) == "['a.csv', 'live.csv'] ['notes.txt', '0']"
        (work / "data/live.csv").unlink()
        assert tree(work) == before

        deleted, modified = forks[1].changes()
        assert (deleted.path, deleted.kind) == ("data/b.csv", "deleted")
        assert (modified.path, modified.diff.splitlines()[-1]) == ("notes.txt", "+1")
        assert forks[1].apply("notes.txt") == ["notes.txt"]
        assert (work / "data/b.csv").exists()

        with pytest.raises(SpaceKernelsError, match=r"notes\.txt.*the host has changed it"):
            forks[0].apply()
        assert (work / "notes.txt").read_text() == "notes.txt\n1\n"
        assert not (work / "data/b.csv").exists()
        assert forks[1].changes() == []


@pytest.mark.slow("firecracker")
def test_a_draft_outlasts_its_kernel_with_a_warning(begin, work, caplog):
    with contextlib.closing(sqlite3.connect(work / "db")) as db:
        db.executescript("create table t (x)")
    kernel, clean = begin(workspace="draft", undo=True), begin(workspace="draft")
    run(kernel, "db = sqlite3.connect('db'); db.executescript('insert into t values (1)')")
    run(kernel, "os.rename('data', 'moved')")
    run(kernel, "shutil.rmtree('moved')")
    kernel.undo()

    with caplog.at_level(logging.WARNING):
        for each in (clean, kernel):
            each.suspend()
            each.stop()

    assert f"space-kernels changes {kernel.id}" in caplog.text
    assert clean.id not in caplog.text
    client = Client()
    assert len(client.call("changes", kernel=kernel.id)) == 5
    assert not client.call("apply", kernel=kernel.id)["refused"]
    assert sorted(tree(work)) == ["db", "moved", "moved/a.csv", "moved/b.csv", "notes.txt"]
    with contextlib.closing(sqlite3.connect(work / "db")) as db:
        assert db.execute("select * from t").fetchall() == [(1,)]
    assert client.call("changes", kernel=kernel.id) == []


def random_operation(chance):
    """Code that does the same in the kernel and in a plain folder, or fails in both."""
    one, other = ("/".join(chance.choices("abc", k=chance.choice([1, 1, 2]))) for _ in range(2))
    text = str(chance.random())
    return chance.choice(
        [
            *[f"Path({one!r}).write_text({text!r})"] * 2,
            f"with open({one!r}, 'a') as file: file.write({text!r})",
            f"os.truncate({one!r}, 3)",
            f"os.mkdir({one!r})",
            f"os.remove({one!r})",
            f"shutil.rmtree({one!r})",
            *[f"os.rename({one!r}, {other!r})"] * 2,
        ]
    )


@pytest.mark.slow("firecracker")
@pytest.mark.parametrize("workspace", ["rw", "draft"])
def test_random_work_with_undo_redo_fork_and_apply_matches_a_plain_folder(
    begin, work, tmp_path, workspace
):
    chance, model, names = random.Random(1), tmp_path / "model", {}
    read = "print(sorted((str(p), p.is_dir() or p.read_text()) for p in Path().rglob('*')))"
    exec(IMPORTS, names)
    names["shutil"].copytree(work, model)
    kernel, past, future = begin(undo=True, workspace=workspace), [], []

    def keep():
        return names["shutil"].copytree(model, tmp_path / f"state{chance.random()}")

    def return_to(state):
        names["shutil"].rmtree(model)
        names["shutil"].copytree(state, model)

    def state_of(folder):
        found = ((str(p.relative_to(folder)), p) for p in folder.rglob("*"))
        return sorted((name, p.is_dir() or p.read_text()) for name, p in found)

    with contextlib.ExitStack() as stack:
        for step in (
            "cell cell undo cell cell undo undo redo fork cell apply cell undo " * 2
        ).split():
            if step == "cell":
                past, future = [*past, keep()], []
                operations = (random_operation(chance) for _ in range(15))
                code = "".join(f"try:\n {each}\nexcept OSError: pass\n" for each in operations)
                run(kernel, code)
                with contextlib.chdir(model):
                    exec(code, names)
            elif step in ("undo", "redo"):
                source, target = (past, future) if step == "undo" else (future, past)
                assert not getattr(kernel, step)().left
                target.append(keep())
                return_to(source.pop())
            elif step == "fork":
                kernel = stack.enter_context(kernel.fork()[0])
            elif workspace == "draft":
                kernel.apply()
            for folder in (work, model):
                host_writes(folder / "hosts", step.encode())
            if workspace == "rw" or step == "apply":
                assert state_of(work) == state_of(model), step
        assert run(kernel, read) == str(state_of(model))
