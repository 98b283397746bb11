"""What a diff of a guest's memory stores, and which of it a resume fetches first."""

import pytest

from space_kernels.snapshots.files import MemoryChanges, Template
from space_kernels.snapshots.layout import MOST_HOT_PAGES, PAGE, Kind
from tests.snapshots.support import MIB, noise

SIZE = 256 * MIB
ORIGINAL = noise(4 * MIB, 1)


@pytest.fixture
def template(rig):
    return rig.sparse(SIZE, {0: ORIGINAL})


@pytest.fixture
def change(rig, template):
    base = rig.save(Template(template))

    def change(writes, parent=base, *, has_reads=False):
        return rig.save(MemoryChanges(rig.sparse(SIZE, writes), template, has_reads), parent)

    return change


def pages_of(rig, summary, kind):
    pieces = [each for each in rig.store.layout(summary.id, "memory").pieces if each.kind == kind]
    return {page + n for each in pieces for page, _, count in each.runs() for n in range(count)}


def test_pages_that_equal_the_templates_are_not_stored_again(rig, change):
    written = ORIGINAL[: 100 * PAGE] + noise(PAGE, 2) + ORIGINAL[101 * PAGE :]

    summary = change({0: written})

    assert summary.stored < 2 * PAGE
    assert rig.read(summary)[: 4 * MIB] == written


def test_nor_is_data_that_a_resumed_guest_has_only_read(rig, change):
    data = noise(2 * MIB, 2)
    first = change({2000: data})

    second = change({2000: data[:-1] + b"!"}, first, has_reads=True)

    assert second.stored < 2 * PAGE
    assert rig.read(second)[2000 * PAGE :][: len(data)] == data[:-1] + b"!"


def test_a_template_that_was_built_again_is_not_compared_with(rig, change, template):
    other = noise(4 * MIB, 2)
    template.write_bytes(other)

    assert rig.read(change({0: other}))[: 4 * MIB] == other


def test_scattered_pages_are_hot_and_data_is_not(rig, change):
    summary = change({7: noise(PAGE), 2000: noise(MIB), 5000: noise(2 * PAGE)})

    assert pages_of(rig, summary, Kind.HOT) == {7, 5000, 5001}


def test_however_long_the_chain_only_the_newest_pages_are_hot(rig, change):
    summary, step = change({}), MOST_HOT_PAGES // 2
    for turn in range(4):
        pages = range(2000 + turn * 2 * step, 2000 + (turn + 1) * 2 * step, 2)
        summary = change({page: page.to_bytes(4) for page in pages}, summary)

    hot = pages_of(rig, summary, Kind.HOT)
    assert set(pages) <= hot
    assert len(hot) <= MOST_HOT_PAGES
