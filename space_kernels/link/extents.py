"""The parts of the guest's disk that have changed, as the agent reports them to the host."""

import itertools
from collections.abc import Iterable, Sequence

Extent = tuple[int, int]  # the first page, and the one after the last
MOST_EXTENTS = 2**14


def merged(extents: Iterable[Extent], most: int = MOST_EXTENTS) -> list[Extent]:
    """In order and apart. If there would be more than `most`, the narrowest gaps are filled."""
    result, gap = sorted(extents), 0
    while True:
        parts, result = result, []
        for start, end in parts:
            if result and start <= result[-1][1] + gap:
                result[-1] = result[-1][0], max(end, result[-1][1])
            else:
                result.append((start, end))
        if len(result) <= most:
            return result
        gaps = sorted(after[0] - before[1] for before, after in itertools.pairwise(result))
        gap = gaps[-most]


def to_edges(extents: Iterable[Extent]) -> list[int]:
    return [edge for extent in extents for edge in extent]


def from_edges(edges: Sequence[int], pages: int) -> list[Extent]:
    """Raises ValueError unless they are few, in order, apart and within that many pages."""
    bounded = itertools.pairwise((-1, *edges, pages + 1))
    if len(edges) > 2 * MOST_EXTENTS or any(before >= after for before, after in bounded):
        raise ValueError("the extents are too many, or out of order")
    return list(zip(edges[::2], edges[1::2], strict=True))
