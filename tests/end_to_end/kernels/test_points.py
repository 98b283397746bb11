"""Points that are taken between a stock client's cells, and undo through faults."""

import itertools
import json

import pytest

from space_kernels import SpaceKernelsError
from tests.end_to_end.kernels.test_adoption import replace_daemon
from tests.history.support import host_writes
from tests.support.events import poll_until
from tests.support.host import SMALL

pytestmark = [pytest.mark.vm, pytest.mark.slow("firecracker")]


@pytest.fixture
def notebook(host, start):
    profile = f'[profiles.undoing]\n{SMALL}pool = 0\nundo = true\nallow = ["allowed.test"]'
    with host.also(profile):
        yield think(host, start("undoing"), 0)


def think(host, notebook, taken):
    """Waits until there are more snapshots than that."""
    poll_until(lambda: len(host.do("snapshots", notebook)) > taken)
    return notebook


def lines(cells):
    return [cell["line"] for cell in cells]


def test_cells_that_run_with_no_pause_go_back_together_and_the_network_is_named(host, notebook):
    notebook.run("import os; x = 1")
    think(host, notebook, 1)
    cells = ["x = 2", "assert not os.system('curl -sf http://allowed.test/')", "x = 3"]
    for request in [notebook.submit(f"\n{code}\n# more") for code in cells]:
        notebook.finish(request)

    steps = host.do("timeline", notebook)["steps"]
    assert [lines(step["cells"]) for step in steps] == [cells, ["import os; x = 1"]]
    done = host.cli("undo", notebook.id)

    assert done.stdout.count("Undone:") == 3
    assert "cannot be taken back: allowed.test" in done.stderr
    assert notebook.run("print(x)").stdout == "1\n"


def test_a_cell_that_still_runs_or_has_killed_its_kernel_can_be_undone(host, notebook, tmp_path):
    notebook.run("import os, time; x = 1")
    think(host, notebook, 1)
    request = notebook.submit(
        "open('made', 'w').close(); print('made', flush=True); time.sleep(600)"
    )
    notebook.wait_for_output("made")

    host.do("undo", notebook)

    assert notebook.finish(request).error == "KernelRewound"
    assert notebook.attempt("open('made', 'w').close(); os._exit(1)").error == "KernelDied"
    host.do("undo", notebook)
    assert (notebook.value("x"), [*tmp_path.iterdir()]) == (1, [])


def test_the_open_notebook_is_never_rewound(host, notebook, tmp_path):
    note = json.dumps({"sessions": [{"path": f"{tmp_path.name}/open.ipynb", "type": "notebook"}]})
    host.do("mark", notebook, labels={"jupyter-server": note})
    notebook.run("for name in 'open', 'other': open(f'{name}.ipynb', 'w').close()")

    assert [*host.do("undo", notebook)["left"].values()] == ["it is the open notebook"]
    assert [each.name for each in tmp_path.iterdir()] == ["open.ipynb"]


def test_a_daemon_that_is_killed_leaves_an_undo_finished_or_not_begun(host, notebook, tmp_path):
    host_writes(file := tmp_path / "file", b"before")
    notebook.run("x = 'before'")
    outcomes = []

    for step in itertools.count(0, 2):
        if outcomes[-1:] != ["after"]:
            host.do("point", notebook)
            notebook.run("x = 'after'; open('file', 'w').write(x)")
        host.do("point", notebook)
        host.do("snapshots", notebook)  # waits for any clean-up
        host.client.call("die_at", step=step)
        try:
            host.do("undo", notebook)
            host.client.call("die_at", step=-1)
            break
        except SpaceKernelsError:
            replace_daemon(host)
        host.do("resume", notebook)
        # A silent request is no cell, so the next undo has the same one to take back.
        asked = notebook.submit("", silent=True, user_expressions={"x": "x"})
        value = notebook.finish(asked).reply["content"]["user_expressions"]["x"]["data"]
        outcomes.append(file.read_text())
        assert value["text/plain"] == repr(outcomes[-1]), step

    assert {*outcomes} == {"before", "after"}
