"""The manual's commands and code do what it says."""

import os
import re
import shlex
import sys

import click
import nbformat
import pytest

from space_kernels.cli.main import main
from tests.support.cache import REPOSITORY
from tests.support.cli import write_notebook
from tests.support.host import SMALL

PAGES = [*REPOSITORY.glob("*.md"), *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_has_the_flags_and_each_make_target_exists(page):
    script = "".join(blocks(page, "sh"))
    for line in re.findall(r"^space-kernels (.*[^\\\n])$", script, re.M):
        command, words = main, shlex.split(line, comments=True)
        for word in words:
            if word.startswith("-"):
                assert any(word in each.opts for each in command.params), line
            elif isinstance(command, click.Group):
                command = command.commands[word]
    for target in re.findall(r"^make ([\w-]+)", script, re.M):
        assert f"\n{target}:" in (REPOSITORY / "Makefile").read_text()


def test_each_message_that_troubleshooting_quotes_is_one_of_ours():
    source = "".join(each.read_text() for each in (REPOSITORY / "space_kernels").rglob("*.py"))
    joined = re.sub(r'"\n\s*f?"', "", source)
    quoted = re.findall(
        r"^\| `(.+?)` \|", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.M
    )

    assert len(quoted) > 20 and [each for each in quoted if each not in joined] == []


@pytest.mark.native
def test_getting_started_leads_to_a_project_with_its_data_packages_and_key(host, tmp_path):
    def local(text):
        return text.replace("api.example.org", "allowed.test").replace("~/", f"{tmp_path}/")

    page = "docs/getting-started.md"
    for name, text in {
        "survey/requirements.txt": "demo",
        "survey-data/answers.csv": "a\nb",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    cells = [*map(local, blocks(page, "python")), "import demo"]
    notebook = write_notebook(tmp_path / "survey/a.ipynb", *cells, kernel="space-survey")
    env = host.env | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}

    with host.also(f"{local(*blocks(page, 'toml'))}{SMALL}pool = 0"):
        stored = host.run("sh", "-ec", blocks(page, "sh")[2], env=env, input="the-key\n")
        done = host.cli("run", notebook)
    host.cli("secret", "remove", "API_KEY")

    assert "space-survey" in stored.stdout, stored.stderr
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["200"]), done
    assert host.world.allowed.requests[-1].headers["Authorization"] == "the-key"
    assert (tmp_path / "survey/count.txt").read_text() == "2 answers"


@pytest.mark.native
def test_the_readmes_program_prints_what_its_comments_say(host, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (code,) = blocks("README.md", "python")

    done = host.run(sys.executable, "-c", code, cwd=tmp_path)

    assert done.stdout.splitlines() == re.findall(r"print\(.*# (.*)", code), done.stderr
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.native
def test_the_tour_runs_and_shows_a_blocked_request(host, tmp_path):
    (tour := tmp_path / "tour.ipynb").write_bytes((REPOSITORY / "examples/tour.ipynb").read_bytes())

    done = host.cli("run", tour, "--output", tour)

    assert done.returncode == 0, done.stderr
    assert "space-kernels egress allow" in done.stdout + done.stderr
    outputs = [each for cell in nbformat.read(tour, 4).cells for each in cell.get("outputs", ())]
    assert any("image/png" in each.get("data", {}) for each in outputs)
    assert os.listdir(tmp_path) == ["tour.ipynb"]
