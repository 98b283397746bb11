"""A preloaded module is the one that a local kernel would import, or the notebook says why not."""

import shutil

import pytest
from markupsafe import _speedups

in_process = pytest.mark.lanes("process")
LIBRARY = {
    "frames/__init__.py": (
        "import os, dates, arrays\n"
        "try: import speedy\n"
        "except ImportError: speedy = None\n"
        "MODE = os.environ.get('FRAMES_MODE')\n"
    ),
    "dates/__init__.py": "from .rules import VERSION",
    "dates/rules.py": "VERSION = 1",
    "arrays/__init__.py": "from . import _speedups",
}


@pytest.fixture
def site(host, tmp_path_factory):
    """The packages that the profile `ahead` preloads. `arrays` has compiled code."""
    site = tmp_path_factory.mktemp("site")
    for name, text in LIBRARY.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    shutil.copy(_speedups.__file__, site / "arrays")
    env = f'env = {{ PYTHONPATH = "{site}", PYTHONDONTWRITEBYTECODE = "1" }}'
    with host.also(f'[profiles.ahead]\npool = 0\npreload = ["frames"]\n{env}'):
        yield site


def replace(package):
    (package / "__init__.py").write_text("VERSION = 2")


@in_process
def test_replaced_compiled_code_is_refused_with_all_that_needs_it_until_a_restart(site, start):
    notebook = start("ahead")
    replace(site / "arrays")

    for code in ("import arrays", "from frames import MODE", "import_module('arrays._speedups')"):
        error = notebook.attempt(f"from importlib import import_module; {code}").reply["content"]
        assert error["ename"] == "ImportError"
        assert all(word in error["evalue"] for word in ("arrays", "`preload`", "Restart"))
    shutil.move(site / "arrays", site / "aside")
    assert notebook.attempt("import arrays").error == "ModuleNotFoundError"
    shutil.move(site / "aside", site / "arrays")

    notebook.manager.restart_kernel(now=True)
    assert notebook.value("frames.arrays.VERSION", "import frames") == 2


@in_process
def test_pure_python_is_loaded_anew_and_what_holds_the_old_one_says_so(site, start):
    notebook = start("ahead")
    replace(site / "dates")
    (site / "speedy.py").touch()

    assert notebook.value("dates.VERSION", "import dates") == 2
    said = notebook.run("import frames").stderr

    assert "dates has been replaced, and speedy has been installed" in said
    assert notebook.run("import frames").stderr == ""


@in_process
def test_what_was_imported_before_a_change_stays_as_in_a_local_kernel(site, start):
    notebook = start("ahead")
    assert notebook.run("import os; os.environ['UNREAD'] = '1'; import frames").stderr == ""
    replace(site / "dates"), replace(site / "arrays")

    again = notebook.run("import frames, arrays, dates; print(dates.VERSION)")

    assert (again.stdout, again.stderr) == ("1\n", "")


@in_process
def test_tracebacks_and_warnings_point_at_the_cell_and_late_variables_are_named(
    site, start, tmp_path
):
    (tmp_path / "old.py").write_text("import warnings; warnings.warn('x', DeprecationWarning, 2)")
    notebook = start("ahead")

    assert "import old" in notebook.run("import old").stderr
    notebook.run("try: import missing\nexcept ImportError as error: trace = error.__traceback__")
    assert notebook.value("trace.tb_next") is None
    said = notebook.run("import os; os.environ['FRAMES_MODE'] = 'x'; import frames").stderr
    assert "has not seen FRAMES_MODE" in said


@pytest.mark.slow("firecracker")
def test_the_workspace_and_a_cells_variables_count_for_the_shipped_packages(start, tmp_path):
    (tmp_path / "pandas.py").write_text("MINE = True")
    (tmp_path / "matplotlibrc").write_text("lines.linewidth: 7")
    notebook = start()
    notebook.run("import os; os.environ.update(OMP_NUM_THREADS='1', MPLBACKEND='svg')")

    assert notebook.value("pandas.MINE", "import pandas")
    assert "has not seen OMP_NUM_THREADS" in notebook.run("import numpy").stderr
    assert notebook.run("import matplotlib.pyplot as plt").stderr == ""
    assert notebook.value("plt.get_backend(), plt.rcParams['lines.linewidth']") == ("svg", 7)
