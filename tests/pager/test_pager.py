"""What a resumed guest sees of its memory, whatever happens to its page server or the store."""

import asyncio
import functools
import os
import signal

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.snapshots.files import MemoryChanges, Template
from space_kernels.snapshots.layout import CHUNK_PAGES, PAGE, Kind
from space_kernels.snapshots.manifest import chunk_name
from tests.pager.rig import resumed
from tests.snapshots.support import MIB, Rig, noise
from tests.snapshots.test_bucket_store import Site

SIZE = 16 * MIB
DATA = 1800  # the first page of 4 MiB, which lie across both of the guest's regions
SCATTERED = {page: noise(PAGE, page) for page in (5, 300, 3900)}


class Saved:
    """A kernel that began as a template, and then wrote data and a few single pages."""

    def __init__(self, rig):
        self.rig, self.template = rig, rig.sparse(SIZE, {0: noise(2 * MIB, 1)})
        changes = rig.sparse(SIZE, {DATA: noise(4 * MIB, 2), **SCATTERED})
        source = MemoryChanges(changes, self.template, has_reads=False)
        self.summary = rig.save(source, rig.save(Template(self.template)), created=2e9)
        self.memory = rig.read(self.summary)

    def resumed(self, rig=None):
        rig = rig or self.rig
        return resumed(rig.store, self.summary.id, rig.home / "vm", self.memory, self.template)

    def chunk_with(self, page):
        (piece,) = (
            piece
            for piece in self.rig.store.layout(self.summary.id, "memory").pieces
            if any(first <= page < first + count for first, _, count in piece.runs())
        )
        return self.rig.folder / chunk_name(piece.chunk)

    def damage(self, page):
        """Gives the function that repairs it."""
        good = (file := self.chunk_with(page)).read_bytes()
        file.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        return functools.partial(file.write_bytes, good)


@pytest.fixture
def saved(tmp_path):
    return Saved(Rig(tmp_path))


@pytest.fixture
def elsewhere(place, tmp_path):
    """A snapshot in a bucket, and a host that has none of it."""
    saved = Saved(Site(tmp_path / "a", *place()))
    saved.rig.send(saved.summary)
    saved.template.unlink()
    return saved, Site(tmp_path / "b", *place())


def asynchronous(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@asynchronous
async def test_the_rest_arrives_behind_what_is_touched_and_undoes_no_write_or_balloon(saved):
    async with saved.resumed() as guest:
        assert await guest.does("write", DATA + 3, 2)
        assert await guest.does("remove", DATA + CHUNK_PAGES + 9, 300)
        assert await guest.does("write", 1000, 1)  # in a hole
        assert await guest.does("remove", 5, 1)

        assert await guest.is_loaded()

        assert await guest.sees_all()
        assert guest.warnings.empty()


@asynchronous
async def test_a_server_that_is_killed_is_replaced(saved):
    repair = saved.damage(DATA)  # so that the server cannot finish first
    async with saved.resumed() as guest:
        for page in range(DATA + CHUNK_PAGES, DATA + 4 * CHUNK_PAGES, CHUNK_PAGES):
            assert await guest.does("remove", page, 1)
            await guest.kill_server()
            assert await guest.does("read", page, CHUNK_PAGES)
        repair()

        assert await guest.sees_all()


@asynchronous
async def test_a_server_outlives_its_daemon_and_the_next_one_can_replace_it(saved):
    repair = saved.damage(DATA)
    async with saved.resumed() as guest:
        assert await guest.does("read", 5, 1)
        await guest.lose_daemon()
        assert await guest.does("read", DATA + CHUNK_PAGES, CHUNK_PAGES)

        guest.pager = guest.new_pager()
        assert await guest.pager.adopt(guest.folder)
        await guest.kill_server()
        repair()

        assert await guest.sees_all()


@asynchronous
async def test_a_vm_whose_server_and_daemon_both_died_is_not_adopted(saved):
    async with saved.resumed() as guest:
        assert await guest.does("read", 5, 1)
        await guest.lose_daemon()
        await guest.kill_server()

        assert not await guest.new_pager().adopt(guest.folder)


@asynchronous
async def test_a_damaged_chunk_is_announced_and_ends_the_vm_only_once_it_is_touched(saved):
    saved.damage(DATA)
    before = saved.rig.contents()
    async with saved.resumed() as guest:
        assert "write what you need to files now" in await guest.warnings.get()
        assert await guest.does("read", DATA + CHUNK_PAGES, 3 * CHUNK_PAGES)

        assert not await guest.does("read", DATA, 1)

        assert await guest.process.wait() == -signal.SIGKILL
        assert f"{saved.chunk_with(DATA)} is damaged" in guest.pager.failure.cause
    assert saved.rig.contents() == before
    with pytest.raises(SpaceKernelsError, match="is damaged"):
        saved.rig.store.open_on_demand(saved.summary.id, "memory")


@asynchronous
async def test_a_chunk_that_is_swapped_for_another_never_reaches_the_guest(saved):
    saved.chunk_with(5).write_bytes(saved.chunk_with(DATA).read_bytes())
    async with saved.resumed() as guest:
        assert await guest.process.wait() == -signal.SIGKILL
        assert "is damaged" in guest.pager.failure.cause


@asynchronous
async def test_the_templates_pages_need_no_chunk(saved):
    saved.damage(0)
    async with saved.resumed() as guest:
        assert await guest.sees_all()


@pytest.mark.parametrize("change", ["rebuilt", "rewritten", "deleted"])
@asynchronous
async def test_a_snapshot_opens_whatever_became_of_its_template(saved, change):
    if change == "rewritten":
        saved.template.write_bytes(noise(SIZE, 9))
    elif change == "rebuilt":
        os.replace(saved.rig.sparse(SIZE, {0: noise(2 * MIB, 9)}), saved.template)
    else:
        saved.template.unlink()

    async with saved.resumed() as guest:
        assert await guest.sees_all()


@asynchronous
async def test_from_a_bucket_a_resume_waits_for_the_hot_pages_alone(elsewhere):
    saved, site = elsewhere
    site.store.begin(saved.summary.id)
    layout = site.store.open_on_demand(saved.summary.id, "memory")

    hot = [piece.chunk.hex() for piece in layout.pieces if piece.kind == Kind.HOT]
    assert [each.name for each in site.objects("chunks")] == hot != []
    async with saved.resumed(site) as guest:
        assert await guest.sees_all()
        assert await guest.is_loaded()
    assert site.store.list() == [saved.summary]


@asynchronous
async def test_a_guest_waits_out_an_outage_of_the_bucket_and_its_user_is_told(elsewhere):
    saved, site = elsewhere
    site.gate.after(MIB // 2, site.gate.cut)
    async with saved.resumed(site) as guest:
        reading = asyncio.create_task(guest.sees_all())
        assert "waits for part of its memory" in await guest.warnings.get()

        site.gate.mend()

        assert await reading


@asynchronous
async def test_a_key_that_is_withdrawn_before_all_has_arrived_ends_the_vm_by_name(elsewhere):
    saved, site = elsewhere
    site.gate.after(MIB // 2, site.gate.cut)
    async with saved.resumed(site) as guest:
        reading = asyncio.create_task(guest.sees_all())
        await guest.warnings.get()

        (site.home / "key").write_text("cd" * 32)
        site.gate.mend()

        assert not await reading
        assert "key" in guest.pager.failure.cause
    assert saved.rig.read(saved.summary) == saved.memory
