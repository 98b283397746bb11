"""Each operation is struck at each of its awaits in turn."""

import asyncio
import contextlib
import itertools

import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.protocol import calls
from tests.simulation import checks
from tests.simulation.notebook import LAUNCH
from tests.simulation.world import Injected, simulated


async def replace_daemon(notebook):
    await notebook.host.terminate_daemon()
    await notebook.host.start_daemon()


async def adopt(notebook):
    notebook.host.kill_daemon()
    await notebook.host.start_daemon()


async def wake(notebook):
    await asyncio.wait([asyncio.ensure_future(notebook.run())], timeout=1)


OPERATIONS = {
    "start": lambda notebook: notebook.host.start(),
    "pause": lambda notebook: notebook.ask(calls.Pause),
    "checkpoint": lambda notebook: notebook.ask(calls.Checkpoint),
    "suspend": lambda notebook: notebook.ask(calls.Suspend),
    "wake": wake,
    "rollback": lambda notebook: notebook.ask(calls.Rollback, "first"),
    "fork": lambda notebook: notebook.ask(calls.Fork),
    "restart": lambda notebook: notebook.ask(calls.Restart, LAUNCH),
    "stop": lambda notebook: notebook.ask(calls.Stop),
    "replace_daemon": replace_daemon,
    "adopt": adopt,
}


@contextlib.contextmanager
def striking(world, host, history, fault, at):
    """Gives a list that is true once the fault has struck."""
    struck, points = [], itertools.count()

    def strike(step):
        if step == "rmtree" or next(points) != at:  # that one is told to ignore errors
            return
        struck.append(step)
        if fault == "error":
            raise Injected("injected")
        if fault == "daemon killed":
            host.kill_daemon()
        for machine in list(host.machines) if fault.endswith("crashed") else ():
            history.crash(machine, only_its_kernel=fault == "kernel crashed")

    # Only a thread or a VMM can raise. Anything else can happen before any of the daemon's turns.
    owner, hook = (world, "before_step") if fault == "error" else (world.loop, "before_callback")
    setattr(owner, hook, strike)
    yield struck
    setattr(owner, hook, lambda _: None)


@pytest.mark.parametrize("fault", ["error", "daemon killed", "VM crashed", "kernel crashed"])
@pytest.mark.parametrize("operation", OPERATIONS)
@simulated
async def test_a_fault_at_any_await_loses_nothing_in_silence_and_leaks_nothing(
    world, operation, fault
):
    host, history = await world.host(), checks.History(world)
    for at in itertools.count():
        notebook = await host.start()
        saved = await notebook.run()
        await notebook.ask(calls.Checkpoint, "first")
        history.saved.append((world.loop.time(), saved))
        await notebook.run()
        if operation == "wake":
            await notebook.ask(calls.Suspend)
        else:
            notebook.run(seconds=0.5)
        await asyncio.sleep(0.1)
        if operation in ("rollback", "restart", "stop"):
            history.begin(history.asked, notebook.id)

        strike = striking(world, host, history, fault, at)
        with strike as struck, contextlib.suppress(SpaceKernelsError):
            await OPERATIONS[operation](notebook)
        print("Struck at", at, struck)
        assert host.daemon or await host.start_daemon()
        await asyncio.sleep(60)
        await checks.check_states(host)
        last = await notebook.run()

        checks.check_answers(notebook)
        history.check([notebook])
        if not (notebook.is_gone and operation == "stop") and notebook.exit_code is None:
            assert last.reply["status"] == "ok"
        while world.notebooks:
            world.notebooks.pop().close()
        for kernel in await host.listed():
            await host.ask(calls.Release(kernel))
        if not struck:
            break
    assert at > 0 or (operation, fault) == ("restart", "error")
    await checks.check_nothing_leaks(world, [host])
