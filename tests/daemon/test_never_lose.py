"""Faults that could cost a kernel its work, or a client its answer, one by one."""

import asyncio
import contextlib
import errno
import os
import shutil
import sqlite3
import subprocess
import threading

import pytest

from space_kernels.base.paths import Paths
from space_kernels.client.daemon import Client
from space_kernels.daemon.api import callers, rations
from space_kernels.daemon.daemon import Daemon
from space_kernels.daemon.storage.kernel_table import KernelTable
from space_kernels.errors import NotPermitted, SpaceKernelsError, Unreachable
from space_kernels.protocol import calls
from tests.simulation.checks import check_nothing_leaks, check_states
from tests.simulation.loop import jobs_under_way
from tests.simulation.notebook import LAUNCH
from tests.simulation.world import PROFILE, QUIET, Injected, SimulatedClient, simulated

FULL = OSError(errno.ENOSPC, "injected")
ON_A_HUB = 'system.hub = "http://127.0.0.1:1/hub/api"\n'


async def with_work(host, **options):
    notebook = await host.start(**options)
    return notebook, [(await notebook.run()).word]


async def assert_intact(notebook, words):
    cell = await notebook.run()
    assert (cell.words, cell.notices) == (words, [])


async def on_a_hub(world, config=""):
    """A token is its user's name."""

    async def identify(hub, token):
        return token, frozenset()

    callers._hub_identity = identify
    return await world.host(ON_A_HUB + config + QUIET, system=True)


@simulated
async def test_a_typo_in_the_config_is_reported_and_takes_nothing_from_a_kernel(world):
    host = await world.host('snapshots.store = "elsewhere"\n' + QUIET)
    (saved, _), (unsaved, words) = await with_work(host), await with_work(host)
    await saved.ask(calls.Checkpoint)
    later = (await saved.run()).reply["words"]
    host.configure(QUIET + 'memroy = "2g"\n')

    with pytest.raises(SpaceKernelsError, match="memroy"):
        await host.start()
    assert await host.terminate_daemon() is None
    assert world.vmm.machines == []
    await host.start_daemon()

    await assert_intact(saved, later)
    await assert_intact(unsaved, words)
    assert "the last good one stays" in world.logged()


@pytest.mark.parametrize("step", ["_keep_images", "pause", "capture", "commit", "put"])
@pytest.mark.parametrize("error", [FULL, Injected("injected")], ids=["full", "unforeseen"])
@simulated
async def test_a_kernel_that_cannot_be_saved_is_named_and_left_for_the_next_daemon(
    world, step, error
):
    host = await world.host()
    notebook, words = await with_work(host)
    machine = await world.machine_of(notebook)

    with world.failing(step, error):
        for call in (calls.Drain(), calls.Shutdown()):
            with pytest.raises(SpaceKernelsError, match=f"Kernel {notebook.id} could not be"):
                await host.ask(call)
        await assert_intact(notebook, words)
        assert f"Kernel {notebook.id} could not be" in str(await host.terminate_daemon())
    await host.start_daemon()

    assert await world.machine_of(notebook) is machine
    assert len((await notebook.run()).words) == 2


@simulated
async def test_a_system_daemon_that_is_told_to_end_stays_until_it_has_saved_every_kernel(world):
    host = await on_a_hub(world)
    notebook = await host.notebook(token="ada").start()
    words = [(await notebook.run()).word]

    with world.failing("commit", FULL):
        ending = asyncio.create_task(host.terminate_daemon())
        await asyncio.sleep(600)
        assert not ending.done()
        assert f"Kernel {notebook.id} could not be suspended" in world.logged()

    assert await ending is None
    await host.start_daemon()
    await assert_intact(notebook, words)


@simulated
async def test_a_cell_that_a_daemon_stop_suspends_finishes_when_its_client_is_back(world):
    host = await world.host()
    cell = (await host.start()).run(seconds=10)
    await asyncio.sleep(1)

    await host.ask(calls.Shutdown())
    assert await host.ended is None
    await host.start_daemon()

    assert (await cell).reply["status"] == "ok"


@simulated
async def test_a_save_that_fails_on_an_idle_kernel_is_tried_again_less_and_less_often(world):
    host = await world.host(PROFILE + 'pool = 0\ncheckpoint_every = "10s"\nidle_suspend = "1h"')
    notebook, words = await with_work(host)

    with world.failing("commit", FULL):
        await asyncio.sleep(1000)
    assert 5 < world.logged().count("It will be tried again") < 15
    await asyncio.sleep(301)
    assert len(await host.ask(calls.Snapshots())) == 1
    with world.failing("commit", FULL):
        await asyncio.sleep(3000)
    assert await notebook.state() == "running"
    await asyncio.sleep(301)

    assert await notebook.state() == "suspended"
    cell = await notebook.run()
    assert cell.words == words
    assert ["A snapshot of this kernel failed" in each for each in cell.notices] == [True]


@pytest.mark.parametrize("code", [0, -11])
@pytest.mark.parametrize("daemon_restarts", [False, True])
@simulated
async def test_a_kernel_whose_process_has_ended_is_exited_and_can_be_rolled_back(
    world, code, daemon_restarts
):
    host = await world.host()
    notebook, words = await with_work(host)
    before = await notebook.ask(calls.Checkpoint)
    (await world.machine_of(notebook)).crash_kernel(code)
    await asyncio.sleep(1)
    if daemon_restarts:
        await host.terminate_daemon()
        await host.start_daemon()
        await asyncio.sleep(2)
    assert (await notebook.state(), notebook.exit_code) == ("exited", code)
    assert (await notebook.run()).reply["evalue"].endswith("Restart it, or roll it back.")

    await notebook.ask(calls.Rollback, before.id)

    assert (await notebook.run()).words == words
    assert (await notebook.state(), notebook.exit_code) == ("running", None)


@simulated
async def test_after_several_rollbacks_one_notice_names_the_last(world):
    notebook, words = await with_work(await world.host())
    await notebook.ask(calls.Checkpoint, "A")
    await notebook.run()
    await notebook.ask(calls.Checkpoint, "B")

    for name in "ABA":
        await notebook.ask(calls.Rollback, name)

    cell = await notebook.run()
    assert cell.words == words
    assert ["in the snapshot A." in each for each in cell.notices] == [True]
    assert (await notebook.run()).notices == []


@pytest.mark.parametrize("exits", ["while no daemon runs", "under the next daemon"])
@simulated
async def test_a_kernel_ends_with_its_owner_even_after_a_daemon_stop(world, exits):
    host = await world.host()
    owner = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    notebook = await host.notebook(pid=owner.pid).start()
    await host.ask(calls.Shutdown())
    await host.ended
    notebook.close()

    if exits == "under the next daemon":
        await host.start_daemon()
        await asyncio.sleep(60)
        assert list(await host.listed()) == [notebook.id]
    owner.communicate()
    assert host.daemon or await host.start_daemon()
    await asyncio.sleep(60)

    assert await host.listed() == {}
    assert await host.ask(calls.Snapshots()) == []
    assert Client(host.paths).may_have_kernels()
    await host.terminate_daemon()
    assert not Client(host.paths).may_have_kernels()


@simulated
async def test_forks_that_nobody_was_told_of_are_cleared_up(world):
    host = await world.host()
    notebook, words = await with_work(host)
    restores = world.vmm.restores + 3
    world.loop.before_callback = lambda _: world.vmm.restores < restores or host.kill_daemon()

    with pytest.raises(Unreachable):
        await notebook.ask(calls.Fork, count=3)
    assert len(host.machines) == 3
    world.loop.before_callback = lambda _: None
    await host.start_daemon()
    await asyncio.sleep(60)

    assert list(await host.listed()) == [notebook.id]
    await check_states(host)
    await assert_intact(notebook, words)


@simulated
async def test_only_checked_fields_of_a_guests_kernel_info_are_kept(world):
    host = await on_a_hub(world, 'system.memory = "256m"\n')
    hostile = await host.notebook(token="ada").start()
    (await world.machine_of(hostile)).guest.info |= {"banner": 2**64, "extra": 2**64}
    await hostile.ask(calls.Restart, LAUNCH)

    other = await host.notebook(token="bob").start()  # for which the first must be suspended

    assert (await hostile.state(), await other.state()) == ("suspended", "running")


@simulated
async def test_a_kernel_that_cannot_be_suspended_does_not_keep_others_from_making_room(world):
    host = await on_a_hub(world, 'system.memory = "512m"\n')
    stuck, idle = [await host.notebook(token=name).start() for name in ("ada", "bob")]
    failures = [FULL]

    def fail_once(step):
        if step == "commit" and failures:
            raise failures.pop()

    world.before_step = fail_once
    await host.notebook(token="eve").start()

    assert (await stuck.state(), await idle.state()) == ("running", "suspended")


@simulated
async def test_cells_that_queue_on_a_snapshot_that_cannot_be_restored_cost_one_try(world):
    notebook, words = await with_work(await world.host())
    await notebook.ask(calls.Suspend)
    before = world.vmm.restores

    with world.failing("restore_vm", FULL):
        cells = await asyncio.gather(*(notebook.run() for _ in range(20)))
        await asyncio.sleep(600)

    assert {cell.reply["ename"] for cell in cells} == {"KernelUnavailable"}
    assert world.vmm.restores == before + 1
    await assert_intact(notebook, words)


@simulated
async def test_a_vmm_that_is_dying_is_told_as_a_lost_vm_and_not_as_a_pause(world):
    notebook, words = await with_work(await world.host())
    await notebook.ask(calls.Checkpoint)
    machine = await world.machine_of(notebook)
    cell = notebook.run(seconds=60)
    await asyncio.sleep(1)

    def hang_up(step):
        if step in ("capture", "resume") and not machine.has_ended:
            asyncio.get_running_loop().call_later(0.5, machine.end)
            raise ConnectionResetError

    world.before_step = hang_up
    with pytest.raises(SpaceKernelsError):
        await notebook.ask(calls.Checkpoint)

    assert (await cell).reply["ename"] == "KernelRewound"
    assert (await notebook.run()).words == words


def test_urgent_work_never_waits_for_a_thread(tmp_path):
    async def main():
        Daemon(Paths.under(tmp_path), lambda *_: None)
        done = threading.Event()
        bulk = [asyncio.create_task(asyncio.to_thread(done.wait, 60)) for _ in range(100)]
        await asyncio.sleep(0)
        await asyncio.to_thread(done.set)
        return await asyncio.gather(*bulk)

    assert all(asyncio.run(main()))


@simulated
async def test_a_users_folder_and_a_vms_disk_are_never_touched_on_the_event_loop(world):
    host = await world.host(QUIET.replace('"none"', '"rw"'))
    (folder := world.folder / "project").mkdir()
    touched = {True: set(), False: set()}

    def watch(module, name, place):
        def watched(path, *arguments, **options):
            if str(path).startswith(str(place)):
                touched[bool(jobs_under_way)].add(name)
            return real(path, *arguments, **options)

        real = getattr(module, name)
        setattr(module, name, watched)

    for name in ("stat", "lstat", "open", "scandir", "readlink"):
        watch(os, name, folder)
    watch(shutil, "rmtree", host.paths.vms)
    notebook = await host.start(cwd=str(folder))
    for call, *arguments in [calls.Suspend], [calls.Resume], [calls.Restart, LAUNCH], [calls.Stop]:
        await notebook.ask(call, *arguments)

    assert touched[False] == set()
    assert touched[True] >= {"open", "rmtree"}


@simulated
async def test_a_folder_that_hangs_fails_its_own_start_and_no_other_kernels_cell(world):
    host = await world.host(QUIET + '[profiles.shared]\nmemory = "256m"\npool = 0')
    notebook, words = await with_work(host)
    world.before_step = lambda step: 86400 if step == "locate" else None

    start = asyncio.create_task(host.start(profile="shared", cwd=str(world.folder)))
    await asyncio.sleep(1)
    await assert_intact(notebook, words)

    assert not start.done()
    with pytest.raises(SpaceKernelsError, match=f"The folder {world.folder} did not answer"):
        await start


@simulated
async def test_sockets_go_to_the_caller_when_one_user_has_two_uids(world):
    host = await on_a_hub(world)
    notebooks = {uid: host.notebook(token="ada", uid=uid) for uid in (1001, 1002)}

    await asyncio.gather(*(each.start() for each in notebooks.values()))

    for uid, notebook in notebooks.items():
        assert (notebook.sockets_folder / "shell").stat().st_uid == uid


@simulated
async def test_a_damaged_record_sets_its_kernel_aside_and_keeps_its_snapshots(world):
    host = await world.host()
    (damaged, lost_words), (sound, words) = await with_work(host), await with_work(host)
    await host.terminate_daemon()
    with contextlib.closing(sqlite3.connect(host.paths.records)) as db, db:
        db.execute("UPDATE kernels SET record = x'c1' WHERE id = ?", [damaged.id])

    await host.start_daemon()

    await assert_intact(sound, words)
    assert list(await host.listed()) == [sound.id]
    assert f"Kernel {damaged.id} is set aside" in world.logged()
    with pytest.raises(SpaceKernelsError, match="is set aside"):
        await damaged.ask(calls.Resume)
    (snapshot,) = await host.ask(calls.Snapshots(damaged.id))
    (fork,) = await damaged.ask(calls.Fork, snapshot.id)
    await assert_intact(await host.notebook(fork).attach(), lost_words)
    await damaged.ask(calls.Stop)
    await check_nothing_leaks(world, [host])


@simulated
async def test_records_that_cannot_be_read_are_read_again_and_no_client_is_sent_away(world):
    host = await world.host()
    notebook, words = await with_work(host)
    await host.terminate_daemon()

    with world.failing(KernelTable.read.__name__, FULL):
        await host.start_daemon()
        await asyncio.sleep(10)
        with pytest.raises(Unreachable, match="Suspended kernels are not listed"):
            await notebook.state()
    await asyncio.sleep(60)

    await assert_intact(notebook, words)


@simulated
async def test_a_vm_that_is_suspended_before_its_adoption_ends_can_be_resumed(world):
    host = await world.host()
    notebook, words = await with_work(host)
    await notebook.ask(calls.Pause)
    host.kill_daemon()

    with world.failing("is_paused", FULL):
        await host.start_daemon()
        await asyncio.sleep(60)

    assert await notebook.state() == "suspended"
    await assert_intact(notebook, words)


@simulated
async def test_a_flood_of_calls_is_refused_at_once_and_costs_no_other_user_nor_an_interrupt(world):
    rations.AT_A_STRETCH = 50
    host = await on_a_hub(world)
    notebook = await host.notebook(token="ada").start()
    cell, began = notebook.run(seconds=600), world.loop.time()

    with pytest.raises(NotPermitted, match="500 calls a second"):
        for _ in range(100):
            await notebook.state()
    await notebook.ask(calls.Signal, 2, False)
    assert await SimulatedClient(host.paths, token="bob").async_ask(calls.List()) == []

    assert (await cell).reply["ename"] == "KeyboardInterrupt"
    assert world.loop.time() < began + 1
    await asyncio.sleep(1)
    assert await notebook.state() == "running"
