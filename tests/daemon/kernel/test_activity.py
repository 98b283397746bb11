"""A kernel whose background job uses the CPU is not idle."""

import asyncio

import pytest

from space_kernels.errors import NotPermitted, SpaceKernelsError
from space_kernels.protocol import calls
from tests.simulation.world import PROFILE, QUIET, simulated


async def with_job(world, host, seconds, *, busy=10, **options):
    """The job is at work for `busy` seconds in every ten."""
    notebook = await host.start(**options)
    await notebook.run()
    now = world.loop.time()
    spans = [(now + at, now + at + busy) for at in range(0, seconds, 10)]
    (await world.machine_of(notebook)).jobs = spans
    return notebook


@pytest.mark.parametrize(("busy", "state"), [(10, "running"), (3, "running"), (0.2, "suspended")])
@simulated
async def test_the_idle_time_starts_again_while_a_job_works(world, busy, state):
    host = await world.host(PROFILE + 'pool = 0\nidle_suspend = "5m"')
    notebook = await with_job(world, host, 1000, busy=busy)

    await asyncio.sleep(1000)
    assert await notebook.state() == state
    await asyncio.sleep(301)
    assert await notebook.state() == "suspended"


@simulated
async def test_a_kernel_that_is_left_finishes_its_job_and_then_suspends(world):
    host = await world.host()
    notebook = await with_job(world, host, 1000, busy=8, lasting=True)

    notebook.close()

    await asyncio.sleep(1000)
    assert await notebook.state() == "running"
    await asyncio.sleep(121)
    assert await notebook.state() == "suspended"


@simulated
async def test_a_culler_spares_a_job_and_its_user_need_not(world):
    host = await world.host()
    working, quiet = await with_job(world, host, 1000), await with_job(world, host, 0)

    with pytest.raises(SpaceKernelsError, match="background job"):
        await working.ask(calls.Suspend, spare_jobs=True)
    await quiet.ask(calls.Suspend, spare_jobs=True)

    assert (await working.state(), await quiet.state()) == ("running", "suspended")
    await working.ask(calls.Suspend)
    assert await working.state() == "suspended"


@simulated
async def test_a_full_host_passes_over_a_kernel_with_a_job(world):
    host = await world.host('system.memory = "512m"\n' + QUIET, system=True)
    oldest, quiet = await with_job(world, host, 1000), await with_job(world, host, 0)

    await with_job(world, host, 1000)

    assert (await oldest.state(), await quiet.state()) == ("running", "suspended")
    with pytest.raises(NotPermitted, match="busy kernels hold 512MiB"):
        await host.start()
