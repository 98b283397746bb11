"""How a kernel responds to what reaches it from outside: clients' messages, signals, its VM."""

import signal
from typing import TYPE_CHECKING

from space_kernels.daemon.kernel import notices
from space_kernels.daemon.kernel.lifecycle import Event
from space_kernels.errors import SpaceKernelsError
from space_kernels.link.streams import Stream

if TYPE_CHECKING:
    from space_kernels.daemon.kernel.kernel import Kernel


class Reactions:
    def __init__(self, kernel: "Kernel") -> None:
        self._kernel = kernel

    # From its clients.

    @property
    def asleep(self) -> bool:
        return self._kernel.asleep

    def worked(self) -> None:
        if self._kernel.exit_code is None:
            self._kernel.caretaker.worked()

    def wanted(self) -> None:
        if self._kernel.exit_code is None and not self._kernel.closing:
            self._kernel.in_background(self._wake())

    def shut_down_asleep(self) -> None:
        self._kernel.ended(0, "The kernel was shut down.")

    def signal(self, number: int, *, leaving: bool) -> None:
        """`leaving` marks the interrupt with which Jupyter begins each shutdown."""
        kernel = self._kernel
        if kernel.exit_code is not None:
            return
        if number == signal.SIGKILL or (kernel.asleep and number == signal.SIGTERM):
            kernel.relay.forget_unanswered()
            kernel.ended(-number, "")  # the outcome is certain, so nobody need wait for the guest
        if not kernel.asleep:
            self._signal_guest(number)
        elif kernel.busy and not leaving and kernel.exit_code is None:
            kernel.in_background(self._wake(then_signal=number))

    def _signal_guest(self, number: int) -> None:
        if not (sandbox := self._kernel.body.sandbox):
            return
        mode = self._kernel.record.blueprint.kernel.interrupt_mode
        if number == signal.SIGINT and mode == "message":
            sandbox.tell(Stream.CONTROL, "interrupt_request")
        else:
            sandbox.post("signal", number=number)

    async def _wake(self, then_signal: int | None = None) -> None:
        kernel = self._kernel
        try:
            await kernel.relay.clients_reconnected()
            if (then_signal or kernel.relay.has_held) and not kernel.closing:
                await kernel.apply(Event.RESUME)
        except SpaceKernelsError as error:
            kernel.relay.fail_held("KernelUnavailable", str(error))
        if then_signal and not kernel.asleep:
            self._signal_guest(then_signal)

    # From its VM and its network.

    def blocked(self, what: str, rule: str | None) -> None:
        remedy = rule if self._kernel.may_be_allowed(rule) else None
        self._kernel.relay.notify(notices.blocked(what, remedy, self._kernel.id))
        self._kernel.announce("blocked")

    def messages_arrived(self) -> None:
        self._kernel.relay.pump_soon()

    def out_of_memory(self) -> None:
        self._kernel.relay.notify(notices.out_of_memory(self._kernel.record.blueprint.profile))

    def kernel_exited(self, code: int) -> None:
        self._kernel.ended(code, f"The kernel exited with status {code}.")

    def vm_failed(self, error: SpaceKernelsError) -> None:
        self._kernel.in_background(self._kernel.recover_from(error))
