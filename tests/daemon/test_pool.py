"""When a pool refills."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from space_kernels.daemon import pool as pools

HOUR = 3600


def test_a_refill_waits_as_long_as_a_clone_took_unless_someone_waits_for_it(monkeypatch):
    clock, delays = SimpleNamespace(monotonic=lambda: HOUR * len(made)), []
    made, timeout = [], asyncio.timeout

    async def slow_clone(template, *, rehearse):
        made.append(mock.Mock(failure=None, exit=None))
        return made[-1]

    monkeypatch.setattr(pools, "time", clock)
    monkeypatch.setattr(pools, "fresh_clone", slow_clone)
    monkeypatch.setattr(asyncio, "timeout", lambda delay: delays.append(delay) or timeout(delay))

    async def main():
        pool = pools.Pool(object(), 1)
        await pool.fill()
        assert await pool.take() is made[0]
        await asyncio.sleep(0)
        assert (delays[-1], len(made)) == (HOUR, 1)
        await pool.fill()
        assert list(pool.ready) == [made[1]]

    asyncio.run(main())
