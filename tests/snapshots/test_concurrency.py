import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from space_kernels.snapshots.chunks import ChunkReader
from space_kernels.snapshots.keys import FileKey
from space_kernels.snapshots.layout import PAGE
from space_kernels.snapshots.manifest import Manifest
from space_kernels.snapshots.objects import Batch, Folder
from space_kernels.snapshots.store import NoSuchSnapshot
from tests.snapshots.support import MIB, Rig, noise


@contextlib.contextmanager
def stopped_at(owner, method, work):
    """Holds `work` at its first call of the method while the block runs. Gives its future."""
    real, reached, resume = getattr(owner, method), threading.Event(), threading.Event()

    def gate(*args, **kwargs):
        if not reached.is_set():
            reached.set()
            resume.wait()
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(owner, method, gate)
        future = pool.submit(work)
        future.add_done_callback(lambda _: reached.set())
        reached.wait()
        try:
            assert not future.done(), future.result()
            yield future
        finally:
            resume.set()


def test_a_save_in_progress_blocks_nothing_and_keeps_the_chunks_it_reuses(rig):
    old = rig.whole(noise(MIB))
    image = noise(MIB) + b"new"

    with stopped_at(Batch, "commit", lambda: rig.whole(image)) as saving:
        other = Rig(rig.home)
        assert other.store.list() == [old]
        assert other.read(old) == noise(MIB)
        other.store.delete([old.id])
        other.store.collect()

    assert rig.read(saving.result()) == image


def test_a_diff_survives_the_deletion_of_its_parent_while_it_is_saved(rig):
    parent = rig.whole(noise(MIB))

    with stopped_at(Batch, "put", lambda: rig.diff(parent, MIB, {0: b"x" * PAGE})) as saving:
        rig.store.delete([parent.id])
        rig.store.collect()

    assert rig.read(saving.result()) == b"x" * PAGE + noise(MIB)[PAGE:]


def test_a_restore_survives_the_deletion_of_its_snapshot(rig):
    saved = rig.whole(noise(MIB))

    with stopped_at(ChunkReader, "read", lambda: rig.read(saved)) as reading:
        rig.store.delete([saved.id])
        rig.store.collect()

    assert reading.result() == noise(MIB)


def test_a_snapshot_deleted_just_as_it_is_opened_is_absent_and_not_damaged(rig):
    saved = rig.whole(noise(MIB))

    with stopped_at(Manifest, "chunks", lambda: rig.read(saved)) as reading:
        rig.store.delete([saved.id])
        rig.store.collect()

    assert isinstance(reading.exception(), NoSuchSnapshot)


def test_a_clean_up_spares_a_chunk_that_was_reused_after_it_read_the_manifests(rig):
    rig.store.delete([rig.whole(noise(MIB)).id])

    with stopped_at(Folder, "flush", rig.store.collect) as collecting:
        saved = rig.whole(noise(MIB))

    collecting.result()
    assert rig.read(saved) == noise(MIB)


def test_a_restore_survives_a_rotation_between_its_reads_of_keyring_and_key(rig):
    saved = rig.whole(b"data")

    with stopped_at(FileKey, "unwrap", lambda: rig.read(saved)) as reading:
        rig.store.rotate()

    assert reading.result() == b"data"


def test_saves_restores_clean_ups_and_rotations_run_together_from_the_first_use(rig):
    def kernel(name):
        image = bytearray(noise(64 * PAGE))
        last = rig.whole(image, kernel=name)
        for step in range(12):
            # Every kernel writes the same bytes, so they all contend for the same chunks.
            change = image[step * PAGE : (step + 40) * PAGE] = noise(40 * PAGE, step)
            parent, last = last, rig.diff(last, len(image), {step: change}, kernel=name)
            rig.store.delete([parent.id])
            assert rig.store.list(name) == [last]
            assert rig.read(last) == image

    with ThreadPoolExecutor(3) as pool:
        kernels = [pool.submit(kernel, name) for name in "abc"]
        while not all(future.done() for future in kernels):
            rig.store.collect()
            rig.store.rotate()
    for future in kernels:
        future.result()
