"""Running cells through the Python interface."""

import asyncio
import contextlib
import inspect
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import space_kernels
from space_kernels import BadInput, SpaceKernelsError
from space_kernels.sdk import execution
from space_kernels.sdk.remote import Remote
from tests.support.notebook import PATIENCE

pytestmark = pytest.mark.slow("qemu", "firecracker")

SPIN = "print('spinning', flush=True)\nwhile True: pass"
UNTIL_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """However slow the machine, a cell that obeys an interrupt is not given up on."""
    monkeypatch.setattr(execution, "GRACE_SECONDS", PATIENCE)


def test_importing_the_package_loads_nothing_until_a_name_is_used():
    code = "import sys, space_kernels; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not loaded & {"asyncio", "zmq", "jupyter_client", "space_kernels.sdk"}
    assert all(getattr(space_kernels, name).__name__ == name for name in space_kernels.__all__)


def test_the_twins_have_the_same_methods():
    def methods(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(m).parameters for name, m in members if name[0] != "_"}

    assert methods(space_kernels.Kernel) == methods(space_kernels.AsyncKernel)


def test_a_result_holds_outputs_text_and_the_error(shared):
    good, bad = shared.run("x = 41; print('é'); x + 1"), shared.run("print(x); 1 / 0")

    assert (good.text, good.error, good.truncated) == ("é\n42", None, False)
    assert good.outputs[1].data == {"text/plain": "42"}
    assert str(bad.error) == "ZeroDivisionError: division by zero"
    assert bad.text.startswith("41\n") and bad.error.traceback in bad.text
    assert bad.execution_count == good.execution_count + 1
    assert shared.run("input()").error.name == "StdinNotImplementedError"
    assert shared.run("").outputs == []


def test_displays_are_updated_and_cleared(shared):
    shared.run("from IPython.display import clear_output")
    code = "print(1); clear_output(); display(2, display_id=True).update(3)"

    assert shared.run(code).text == "3"


def test_output_is_streamed_while_the_cell_runs_and_it_can_be_interrupted(shared):
    result = shared.run(SPIN, on_output=lambda out: "text" in out and shared.interrupt())

    assert result.error.name == "KeyboardInterrupt"


def test_a_timeout_interrupts_and_keeps_the_state(shared):
    def interrupted_in_its_loop(timeout):
        result = shared.run("kept = 7\nwhile True: pass", timeout=timeout)
        assert result.error.name == "Timeout" and "was interrupted" in result.error.message
        return shared.run("kept").text == "7"

    assert any(interrupted_in_its_loop(timeout) for timeout in (0.3, 3, 30))


def test_endless_output_is_capped_and_does_not_put_off_the_timeout(shared):
    code = "import time\nwhile True: print('x' * 9999, flush=True); time.sleep(0.001)"

    assert shared.run(code, timeout=0.5, max_output=50).error.name == "Timeout"
    result = shared.run("print('x' * 10**6); 1 / 0", max_output=50)
    assert (result.outputs[0].text, result.truncated) == ("x" * 50, True)
    assert result.outputs[-1].ename == "ZeroDivisionError"


def test_a_cell_that_ignores_the_interrupt_is_given_up_on(kernel, tmp_path, monkeypatch):
    async def then_lose_patience(remote):
        await interrupt(remote)
        monkeypatch.setattr(execution, "GRACE_SECONDS", 0.2)

    interrupt = Remote.interrupt
    monkeypatch.setattr(Remote, "interrupt", then_lose_patience)
    kernel.run("import signal, ipykernel.kernelbase as k; k.default_int_handler = signal.SIG_IGN")
    stuck = kernel.run(UNTIL_GO, timeout=0)
    unsent = kernel.run("sent = True", timeout=0)
    (tmp_path / "go").touch()

    assert "still running" in stuck.error.message and stuck.truncated
    assert "not sent" in unsent.error.message
    assert kernel.run("'sent' in dir()").text == "False"


def test_a_cell_is_interrupted_when_its_caller_gives_up(shared):
    async def cancelled():
        spinning = asyncio.Event()
        async with space_kernels.async_attach(shared.id) as kernel:
            task = asyncio.create_task(kernel.run(SPIN, on_output=lambda output: spinning.set()))
            await spinning.wait()
            task.cancel()
            await task

    def press_ctrl_c(output):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def blocking_in_a_loop():
        shared.run(SPIN, on_output=press_ctrl_c)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    with pytest.raises(ZeroDivisionError):
        shared.run(SPIN, on_output=lambda output: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        shared.run(SPIN, on_output=press_ctrl_c)
    with pytest.raises(KeyboardInterrupt), contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(blocking_in_a_loop())
    assert shared.run("'free'").text == "'free'"


def test_one_handle_serves_threads_and_a_running_loop(shared):
    async def in_a_loop():
        return shared.run("print('loop')").text

    with ThreadPoolExecutor(4) as threads:
        texts = list(threads.map(lambda n: shared.run(f"{n} * 2").text, range(12)))

    assert texts == [str(n * 2) for n in range(12)]
    assert asyncio.run(in_a_loop()) == "loop\n"


def test_async_cells_run_in_order_and_one_that_is_cancelled_while_it_waits_never_runs(shared):
    kernel, seen = asyncio.run(space_kernels.async_attach(shared.id[:8])), []

    async def note(output):
        seen.append(output.data["text/plain"])

    async def main():
        cells = ["order = []", *(f"order.append({n})" for n in range(4)), "order"]
        tasks = [asyncio.create_task(kernel.run(cell, on_output=note)) for cell in cells]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())

    assert seen == ["[0, 2, 3]"]


def test_a_kernel_that_dies_gives_errors(kernel):
    assert kernel.run("import os; os._exit(3)").error.name == "KernelDied"
    with pytest.raises(SpaceKernelsError, match="has exited"):
        kernel.run("1")


def test_a_cell_ends_when_another_client_restarts_or_stops_its_kernel(notebook):
    def at_first_output(action):
        return lambda output: "text" in output and action()

    deaf = f"import signal; signal.signal(2, signal.SIG_IGN)\n{SPIN}"
    with space_kernels.attach(notebook.id) as kernel:
        restart = at_first_output(lambda: notebook.manager.restart_kernel(now=True))
        assert kernel.run(deaf, on_output=restart).error.name == "KernelDied"
        stop = at_first_output(space_kernels.attach(notebook.id).stop)
        assert kernel.run(deaf, on_output=stop).error.name == "KernelDied"


@pytest.mark.parametrize(
    "arguments", [{"code": b"1"}, {"timeout": -1}, {"timeout": "5"}, {"max_output": float("nan")}]
)
def test_bad_arguments_are_refused(shared, arguments):
    with pytest.raises(BadInput):
        shared.run(**{"code": "1"} | arguments)
