"""The disk's changes, as the agent reports them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space_kernels.link.extents import MOST_EXTENTS, from_edges, merged, to_edges

extents = st.lists(st.tuples(st.integers(0, 200), st.integers(1, 9))).map(
    lambda runs: [(start, start + count) for start, count in runs]
)


def pages(extents):
    return {page for extent in extents for page in range(*extent)}


@given(extents)
def test_merged_extents_cover_the_same_pages_and_are_accepted(extents):
    assert pages(from_edges(to_edges(merged(extents)), 209)) == pages(extents)


@given(extents, st.integers(1, 5))
def test_too_many_extents_become_fewer_that_miss_no_page(extents, most):
    assert len(fewer := merged(extents, most)) <= most
    assert pages(fewer) >= pages(extents)


def test_the_narrowest_gaps_are_filled_first():
    assert merged([(0, 1), (2, 3), (50, 51), (54, 55)], 3) == [(0, 3), (50, 51), (54, 55)]


@pytest.mark.parametrize(
    "edges",
    [[1], [-1, 2], [2, 2], [3, 2], [0, 5, 4, 8], [0, 2**20 + 1], range(2 * MOST_EXTENTS + 2)],
    ids=str,
)
def test_a_report_cannot_make_the_host_copy_more_than_the_disk(edges):
    with pytest.raises(ValueError, match=r"out of order|shorter"):
        from_edges(edges, 2**20)
