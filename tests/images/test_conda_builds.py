"""Images from real conda-forge packages, and kernels on them."""

import contextlib
import shutil

import pytest

from tests.support.host import SMALL

pytestmark = pytest.mark.native
PREFIX = "/opt/space/python"
PROFILE = """
[profiles.conda]
image = "conda"
pool = 0
package_index = true
allow = ["allowed.test"]
"""
ENVIRONMENT = """\
# Saved on Windows.
name: survey
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - libxml2  # it has an activation script
  - conda-forge::pyyaml>=6
  - pip:
      - -r requirements.txt
      - -e .
variables:
  GREETING: it's $here
  LEVEL: 3.10
prefix: C:\\Users\\me\\miniforge3\\envs\\survey
"""


@pytest.fixture
def build(host, start):
    """Builds an image, and returns the build's warnings and a kernel on the image."""
    assert shutil.which("micromamba"), "The tests need micromamba on PATH."
    with contextlib.ExitStack() as stack:

        def build(*options, shape=SMALL):
            done = host.cli("image", "build", "conda", *options)
            assert done.returncode == 0, done.stderr
            stack.callback(host.cli, "image", "remove", "conda")
            stack.enter_context(host.also(PROFILE + shape))
            return done.stderr, start("conda")

        yield build


def test_a_kernel_runs_in_the_environment_of_a_real_file(build, tmp_path):
    source = tmp_path / "src/survey.py"
    source.parent.mkdir()
    source.write_text("EDITION = 1")
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "survey"\nversion = "1"')
    (tmp_path / "requirements.txt").write_text("tomli-w")
    (tmp_path / "environment.yml").write_text(ENVIRONMENT, "utf-8-sig", newline="\r\n")

    warnings, notebook = build("--conda", tmp_path / "environment.yml", "--python", "3.12")

    assert "--python 3.12 takes the place of python=3.11" in warnings
    assert notebook.value("sys.version_info[:2], sys.prefix", "import sys") == ((3, 12), PREFIX)
    installer = "importlib.metadata.distribution('pyyaml').read_text('INSTALLER').strip()"
    assert notebook.value(installer, "import importlib.metadata") == "conda"
    converted = "tomli_w.dumps(yaml.load('a: 1', yaml.CLoader))"
    assert notebook.value(converted, "import tomli_w, yaml") == "a = 1\n"

    variables = notebook.value("dict(os.environ)", "import os")
    assert (variables["CONDA_PREFIX"], variables["CONDA_DEFAULT_ENV"]) == (PREFIX, "survey")
    assert (variables["GREETING"], variables["LEVEL"]) == ("it's $here", "3.10")
    assert f"{PREFIX}/etc/xml/catalog" in variables["XML_CATALOG_FILES"]
    assert not [text for text in variables.values() if "/build/" in text]
    assert notebook.run("!which xmllint").stdout.strip() == f"{PREFIX}/bin/xmllint"

    assert "no conda. Use %pip install" in notebook.run("%conda install scipy").stdout
    # Conda's OpenSSL has a bundle of its own.
    fetched = "urllib.request.urlopen('https://allowed.test/').read()"
    assert notebook.value(fetched, "import urllib.request") == b"ok"

    # The image has a copy of the project, and the warning's way round that works.
    source.write_text("EDITION = 2")
    assert notebook.value("survey.EDITION", "import survey") == 1
    assert f"a copy of {tmp_path}," in warnings
    notebook.run(warnings.partition("start the notebook with: ")[2].splitlines()[0])
    assert notebook.value("importlib.reload(survey).EDITION") == 2


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.8", "3.14"])
def test_another_python_takes_requirements_and_debian_packages(build, host, tmp_path, version):
    (tmp_path / "r.txt").write_text("tomli-w")
    options = ("--minimal", "-r", tmp_path / "r.txt", "--apt", "jq", "--run", "python -V > /made")

    _, notebook = build("--python", version, *options)

    assert notebook.value("platform.python_version()", "import platform").startswith(f"{version}.")
    assert notebook.value("tomli_w.dumps({'a': 1})", "import tomli_w") == "a = 1\n"
    assert notebook.run("!cat /made").stdout.startswith(f"Python {version}.")
    assert notebook.run("!jq -Mn 6*7").stdout.strip() == "42"
    assert notebook.value("os.getcwd()", "import os") == str(tmp_path)
    notebook.run("%pip install --disable-pip-version-check demo")
    installed = notebook.value("demo.__file__", "import demo")
    assert installed.startswith(f"{PREFIX}/lib/python{version}/")
    request = notebook.submit("import time; print('begun', flush=True); time.sleep(600)")
    notebook.wait_for_output("begun")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(request).error == "KeyboardInterrupt"


@pytest.mark.slow
def test_another_python_has_the_default_packages_preloaded(build):
    _, notebook = build("--python", "3.12", shape="vcpus = 1\n")

    assert notebook.value("sys.version_info[1], 'pandas' in sys.modules", "import sys") == (
        12,
        True,
    )
    plot = notebook.run("import pandas; pandas.Series([1, 2]).plot();")
    assert "image/png" in plot.of_type("display_data")[0]["content"]["data"]
