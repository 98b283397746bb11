"""The manual leads only to things that exist, and cites only tests that `make test` runs."""

import re
import subprocess
import sys

import pytest

from tests.support.cache import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def anchors(text):
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_its_file_heading_or_test(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for label, path, anchor in re.findall(r"\[([^\]]*)\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target.read_text()), f"{path}#{anchor}"
        if label.startswith("test_"):
            assert f"def {label}(" in target.read_text()


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))

    assert listed == {page.name for page in PAGES[1:]}


def cited_in(page):
    text = (REPOSITORY / "docs" / page).read_text()
    cited = {f"{path}::{name}" for name, path in re.findall(r"\[(test_\w+)\]\(\.\./(.+?)\)", text)}
    assert cited
    return cited


def left_out(tests, *lanes):
    """Those that `make test` runs in none of the lanes, in any of their forms."""
    for lane in lanes:
        if tests:
            options = [
                "--collect-only",
                "-q",
                "-m",
                "not (skip or skipif or xfail)",
                "--lane",
                lane,
            ]
            command = [sys.executable, "-m", "pytest", *options, *tests]
            done = subprocess.run(
                command, cwd=REPOSITORY, capture_output=True, text=True, check=False
            )
            assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), done
            tests = tests - {line.partition("[")[0] for line in done.stdout.splitlines()}
    return tests


def test_make_test_runs_every_test_that_holds_a_promise_of_security():
    assert left_out(cited_in("security.md"), "process", "qemu", "firecracker") == set()


def test_make_test_runs_on_firecracker_what_the_manual_says_it_does():
    assert left_out(cited_in("testing.md"), "firecracker") == set()
