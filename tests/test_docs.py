"""The manual leads only to things that exist."""

import re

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
