"""When a pool refills."""

import asyncio
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

from space_kernels.daemon.templates import pool as pools

HOUR = 3600


@pytest.fixture
def made(monkeypatch):
    """The clones, each of which seems to take an hour."""
    made = []

    async def clone(template, *, rehearse):
        made.append(mock.Mock(failure=None, exit_code=None))
        return made[-1]

    monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=lambda: HOUR * len(made)))
    monkeypatch.setattr(pools, "fresh_clone", clone)
    return made


async def emptied_pool():
    pool = pools.Pool(object(), 1)
    await pool.fill()
    await pool.take()
    return pool


@pytest.mark.parametrize(("free_cpus", "waits"), [(1, 1), (0.1, 4)])
def test_a_refill_waits_as_long_as_a_clone_took_and_longer_on_a_busy_host(
    made, monkeypatch, free_cpus, waits
):
    delays, timeout = [], asyncio.timeout

    async def main():
        pool = await emptied_pool()
        monkeypatch.setattr(asyncio, "timeout", lambda delay: delays.append(delay) or timeout(0))
        idle = itertools.count(0, free_cpus * HOUR)
        monkeypatch.setattr(pools.host, "idle_seconds", lambda: next(idle))
        while not pool.ready:
            await asyncio.sleep(0)

    asyncio.run(main())

    assert (delays, len(made)) == ([HOUR] * waits, 2)


def test_a_refill_that_someone_waits_for_begins_at_once(made):
    async def main():
        pool = await emptied_pool()
        await pool.fill()
        return list(pool.ready)

    assert asyncio.run(main()) == [made[1]]
