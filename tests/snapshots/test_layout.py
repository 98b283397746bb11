import random

import pytest

from space_kernels.snapshots import layout
from space_kernels.snapshots.layout import CHUNK_PAGES, PAGE, Piece, Span

PAGES = 768
CONTENT = memoryview(b"x" * PAGE)


def pieces_of(pages):
    packs = layout.pack(Span(page, CONTENT) for page in pages)
    return [Piece(b"", len(pack.data) // PAGE, pack.packed_runs) for pack in packs]


@pytest.mark.parametrize(
    ("diffs", "choose_pages"),
    [
        (2000, lambda rng, step: [step % PAGES]),
        (1000, lambda rng, step: rng.sample(range(PAGES), 3)),
        (300, lambda rng, step: rng.sample(range(PAGES), 100)),
        (300, lambda rng, step: [*range(CHUNK_PAGES - 1), CHUNK_PAGES + step]),
    ],
    ids=["a page at a time", "a few pages", "many pages", "a hot set and one cold page"],
)
def test_a_long_chain_keeps_chunks_dead_space_and_each_save_bounded(diffs, choose_pages):
    rng, pieces = random.Random(0), pieces_of(range(PAGES))
    for step in range(diffs):
        pages, dirty = choose_pages(rng, step), bytearray(PAGES)
        for page in pages:
            dirty[page] = 1
        kept, moved = layout.choose_repack(layout.without_pages(pieces, dirty), len(pages))
        survivors = [p + i for piece in moved for p, _, n in piece.runs() for i in range(n)]
        pieces = kept + pieces_of(survivors) + pieces_of(pages)

        assert len(survivors) <= len(pages) + CHUNK_PAGES
        assert sum(piece.pages for piece in pieces) <= 2 * PAGES + CHUNK_PAGES
        assert len(pieces) <= PAGES // layout.SMALL_PAGES + layout.SMALL_ALLOWED
    assert sum(piece.live_pages() for piece in pieces) == PAGES
