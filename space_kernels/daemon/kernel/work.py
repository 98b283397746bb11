"""Passes a client's request to the worker in a kernel's VM: a command, or a call on files."""

from typing import Any

from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import Event, State
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.errors import BadInput, NotPermitted, SpaceKernelsError
from space_kernels.link.streams import MessageTooLargeError

Answer = tuple[dict[str, Any], bytes]
_LOST: Answer = {"lost": True}, b""
_ONLY_READ = ("read", "stat", "list", "usage")


def require_worker(kernel: Kernel, feature: str) -> None:
    if kernel.record.spec.agent < 2:
        raise NotPermitted(
            f"An earlier release started this kernel, so it has no {feature}.",
            "Start a new kernel.",
        )


def _if_running(kernel: Kernel) -> Sandbox | None:
    sandbox = kernel.machine.sandbox
    return sandbox if kernel.state is State.RUNNING and sandbox and not sandbox.failure else None


async def _woken(kernel: Kernel) -> Sandbox:
    async with kernel.awake() as sandbox:
        return sandbox


async def _ask(sandbox: Sandbox, request: dict[str, Any], data: bytes) -> Answer | None:
    """None if the kernel was suspended meanwhile. Any request can then be made again."""
    try:
        return await sandbox.work(request, data)
    except MessageTooLargeError:
        raise BadInput("The request is over 1 MiB.", "Send its data in pieces.") from None
    except SpaceKernelsError:
        if not sandbox.failure:
            raise
    return None if sandbox.was_stored else _LOST


async def work(kernel: Kernel, request: dict[str, Any], data: bytes, step: str) -> Answer:
    """It wakes the kernel, and counts as work. With a `step`, it can be undone like a cell."""
    require_worker(kernel, "exec, spawn, shell, files or usage")
    with kernel.working():
        sandbox = _if_running(kernel) or await _woken(kernel)
        if step and kernel.undo.needs_point:
            await kernel.save_unasked(Event.POINT)
        if step:
            kernel.undo.step_began(step)
        try:
            while not (answer := await _ask(sandbox, request, data)):
                sandbox = await _woken(kernel)
            return answer
        finally:
            if request.get("op") not in _ONLY_READ:
                kernel.undo.moved_on()


async def watch(kernel: Kernel, request: dict[str, Any]) -> Answer:
    """For an open terminal, which lets its kernel sleep. An empty answer means that it does."""
    if kernel.exit_code is not None and not kernel.machine.sandbox:
        return _LOST
    sandbox = None if kernel.machine.is_frozen else kernel.machine.sandbox
    if not sandbox or sandbox.failure or kernel.state is State.ADOPTING:
        return {}, b""
    try:
        answer = await _ask(sandbox, request, b"") or ({}, b"")
    except SpaceKernelsError:
        if not kernel.machine.is_frozen:
            raise
        return {}, b""
    if answer[1]:
        kernel.undo.moved_on()
        kernel.worked()
    return answer


def notices(kernel: Kernel, answer: dict[str, Any]) -> list[str]:
    """What a cell would be told, had it done the same."""
    has_ended = "pieces" not in answer or "exit_code" in answer
    has_failed = bool(answer.get("exit_code") or answer.get("errno"))
    return kernel.clients.take_for_request(has_ended=has_ended, has_failed=has_failed)
