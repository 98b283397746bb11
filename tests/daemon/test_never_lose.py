from space_kernels.protocol import calls
from tests.simulation.world import simulated


@simulated
async def test_smoke(world):
    host = await world.host()
    notebook = await host.start()
    first = await notebook.run()
    await notebook.ask(calls.Suspend)
    assert await notebook.state() == "suspended"
    assert (await notebook.run()).words == [first.word]
    host.kill_daemon()
    await host.start_daemon()
    assert len((await notebook.run()).words) == 2
