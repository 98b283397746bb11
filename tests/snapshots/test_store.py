import os
import random
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.layout import PAGE
from space_kernels.snapshots.store import Changes, NoSuchSnapshot, Unchanged, Whole
from tests.snapshots.support import MIB, Rig, noise

PAGES = 600
SIZE = PAGES * PAGE - 100

writes = st.lists(
    st.tuples(
        st.integers(0, PAGES - 1),
        st.sampled_from([1, 2, 7, 150, 300]),
        st.sampled_from(["zeros", "text", "noise", "noise"]),
    ),
    max_size=6,
)
steps = st.lists(
    st.tuples(
        st.sampled_from(["diff", "diff", "diff", "whole", "unchanged", "delete"]),
        st.integers(0, 3),
        writes,
    ),
    min_size=4,
    max_size=14,
)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
@given(steps)
def test_any_chain_of_diffs_and_deletions_restores_like_a_plain_copy(steps):
    with tempfile.TemporaryDirectory() as home:
        rig = Rig(Path(home))
        model = {rig.whole(noise(SIZE)): noise(SIZE)}
        for seed, (action, back, changes) in enumerate(steps, start=1):
            chosen = list(model)[-1 - back % len(model)]
            image = bytearray(SIZE if action == "whole" else model[chosen])
            written = {}
            for page, count, kind in {change[0]: change for change in changes}.values():
                size = min(count * PAGE, SIZE - page * PAGE)
                fills = {"zeros": bytes(size), "text": b"%x" % seed * size}
                written[page] = fills.get(kind) or noise(size, seed * PAGES + page)
                image[page * PAGE : page * PAGE + size] = written[page]
            if action == "diff":
                model[rig.diff(chosen, SIZE, written)] = image
            elif action == "whole":
                model[rig.save(Whole(rig.sparse(SIZE, written)))] = image
            elif action == "unchanged":
                model[rig.save(Unchanged(), chosen)] = model[chosen]
            elif len(model) > 1:
                del model[chosen]
                rig.store.delete([chosen.id])
                rig.store.collect()

        assert set(rig.store.list()) == set(model)
        assert all(rig.read(summary) == image for summary, image in model.items())
        rig.store.delete(summary.id for summary in model)
        rig.store.collect()
        assert rig.store.usage() == 0


@pytest.mark.parametrize("size", [0, 1, PAGE, PAGE + 1, MIB, 2 * MIB + 5])
def test_a_file_and_a_record_of_any_size_come_back_exactly(rig, size):
    saved = rig.whole(noise(size), meta=noise(size, 1))

    assert rig.read(saved) == noise(size)
    assert rig.store.meta(saved.id) == noise(size, 1)


def test_a_new_process_lists_the_same_summaries_oldest_first(tmp_path):
    rig = Rig(tmp_path)
    late = rig.whole(b"1", kernel="a", name="before the fit", created=20.5)
    early = rig.whole(b"2", kernel="b", created=10.0)
    moved = Rig(tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-moved")))

    assert moved.store.list() == [early, late]
    assert moved.store.list("a") == [late]
    assert moved.store.usage() == early.stored + late.stored


def test_holes_and_zeros_cost_nothing_and_come_back_as_holes(rig):
    source = rig.sparse(10 << 30, {0: bytes(4 * MIB), 2_000_000: noise(PAGE)})
    target = rig.sparse(MIB, {0: noise(MIB)})

    saved = rig.save(Whole(source))
    rig.store.restore(saved.id, "memory", target)

    assert saved.stored < 2 * PAGE
    assert target.stat().st_size == 10 << 30
    assert target.stat().st_blocks * 512 < MIB
    with target.open("rb") as file:
        assert os.pread(file.fileno(), PAGE, 2_000_000 * PAGE) == noise(PAGE)


def test_content_is_stored_once_across_kernels(rig):
    rig.whole(noise(4 * MIB), kernel="a")

    assert rig.whole(noise(4 * MIB), kernel="b").stored < 1000
    assert rig.whole(bytes(PAGE) + noise(4 * MIB)[PAGE:], kernel="c").stored < MIB + 1000


def test_compressible_content_is_compressed(rig):
    text = b"".join(b"line %d\n" % number for number in range(200_000))

    assert rig.whole(text).stored < len(text) / 4


def test_scattered_pages_cost_their_own_size_in_few_chunks(rig):
    base = rig.whole(noise(16 * MIB))
    pages = random.Random(0).sample(range(4096), 300)

    saved = rig.diff(base, 16 * MIB, {page: noise(PAGE, page + 1) for page in pages})

    assert saved.stored < 300 * PAGE * 1.02
    assert len(rig.objects("chunks")) == 16 + 2


def test_a_chain_gives_back_the_space_of_pages_that_it_overwrote(rig):
    last = rig.whole(noise(4 * MIB))
    for step in range(1, 30):
        pages = random.Random(step).sample(range(1024), 100)
        changes = {page: noise(PAGE, step * 1024 + page) for page in pages}
        parent, last = last, rig.diff(last, 4 * MIB, changes)
        rig.store.delete([parent.id])
    rig.store.collect()

    assert rig.store.usage() < 2 * 4 * MIB


def test_memory_files_work_as_source_and_target(rig):
    base = rig.whole(noise(3 * PAGE))
    with open(os.memfd_create("diff"), "r+b") as diff, open(os.memfd_create("out"), "rb") as out:
        diff.truncate(3 * PAGE)
        os.pwrite(diff.fileno(), bytes(PAGE), PAGE)

        saved = rig.save(Changes(Path(f"/proc/self/fd/{diff.fileno()}")), base)
        rig.store.restore(saved.id, "memory", Path(f"/proc/self/fd/{out.fileno()}"))

        assert out.read() == noise(3 * PAGE)[:PAGE] + bytes(PAGE) + noise(3 * PAGE)[2 * PAGE :]


def test_memory_use_does_not_grow_with_the_file(rig):
    block = noise(MIB)
    source = rig.sparse(1 << 30, {})
    with source.open("r+b") as file:
        file.writelines(b"%8d" % number + block[8:] for number in range(96))

    tracemalloc.start()
    try:
        saved = rig.save(Changes(source), rig.save(Whole(source)))
        rig.store.restore(saved.id, "memory", source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 32 * MIB


def test_nothing_is_stored_in_the_clear(rig):
    marker = noise(24, 1).hex()
    # Noise is stored without compression, which could otherwise hide the marker by itself.
    data = noise(MIB // 2) + marker.encode() + noise(MIB // 2, 2)
    files = {marker: Whole(rig.sparse(len(data), {0: data}))}

    rig.store.save(kernel=marker, name=marker, meta=data[9:], files=files, parent=None, created=0)

    for path, stored in rig.contents().items():
        assert marker.encode() not in stored + bytes(path)
        assert path.stat().st_mode & 0o077 == 0


def test_two_stores_give_the_same_content_different_names(tmp_path):
    one, other = Rig(tmp_path / "one"), Rig(tmp_path / "other")
    one.whole(b"same")
    other.whole(b"same")

    assert one.objects("chunks")[0].name != other.objects("chunks")[0].name


def test_a_diff_without_a_fitting_parent_is_refused(rig):
    base = rig.whole(noise(PAGE))

    with pytest.raises(SpaceKernelsError, match="Take a full snapshot"):
        rig.diff(base, 2 * PAGE, {})
    with pytest.raises(SpaceKernelsError, match="Take a full snapshot"):
        rig.diff(None, PAGE, {})
    rig.store.delete([base.id])
    with pytest.raises(NoSuchSnapshot):
        rig.diff(base, PAGE, {})


def test_an_unknown_id_or_file_is_refused_and_reaches_nothing_else(rig):
    saved = rig.whole(b"data")

    rig.store.delete(["../keyring.json", "0" * 16])

    with pytest.raises(NoSuchSnapshot):
        rig.store.meta("../keyring.json")
    with pytest.raises(SpaceKernelsError, match="no file named disk"):
        rig.store.restore(saved.id, "disk", rig.home / "disk")
    assert rig.read(saved) == b"data"


def test_reading_a_new_store_creates_nothing(rig):
    rig.store.collect()

    assert (rig.store.list(), rig.store.usage()) == ([], 0)
    with pytest.raises(NoSuchSnapshot):
        rig.store.meta("0" * 16)
    assert not rig.folder.exists()


def test_a_restore_over_any_other_snapshot_gives_the_same_bytes_and_reads_only_what_differs(rig):
    rng, size = random.Random(0), 4 * MIB
    chain = [rig.whole(noise(3 * MIB) + bytes(MIB))]
    for step in range(12):
        contents = (noise(PAGE * rng.randint(1, 9), step), bytes(PAGE * rng.randint(1, 9)))
        writes = {rng.randrange(size // PAGE - 9): rng.choice(contents) for _ in range(8)}
        chain.append(rig.diff(chain[-1], size, writes))
    chain += [rig.whole(noise(MIB) * 4), rig.whole(noise(MIB, 1))]
    target, held = rig.sparse(0, {}), None

    for summary in rng.choices(chain, k=60):
        held = rig.store.restore(summary.id, "memory", target, over=held)
        assert target.read_bytes() == rig.read(summary)

    expected = rig.read(chain[1])
    held = rig.store.restore(chain[0].id, "memory", target)
    for piece in held.pieces:
        (rig.folder / "chunks" / piece.chunk.hex()).unlink()
    rig.store.restore(chain[1].id, "memory", target, over=held)
    assert target.read_bytes() == expected
