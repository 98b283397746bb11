"""All that a kernel knows of other hosts. On one host there is nothing to know."""

import contextlib
import enum

from space_kernels.vmm.process import Process


class Need(enum.IntEnum):
    NOTHING = 0
    RECORD = 1  # to change its record or copy its snapshot, which can be done in an outage
    RUN = 2


class Ownership:
    paused_it = False  # and so will resume it

    @property
    def elsewhere(self) -> tuple[str, str] | None:
        """The other host that holds the kernel, and its state there."""
        return None

    def holding(self, need: Need) -> contextlib.AbstractAsyncContextManager[None]:
        """The kernel stays here during the block. Never enter it within a kernel's turn."""
        return contextlib.nullcontext()

    def confirm(self, need: Need) -> None:
        """At the start of a turn, which may have been long in coming."""

    async def for_a_client(self) -> None:
        """Takes the kernel if the store can say whose it is. Otherwise its next cell will."""

    async def fetch(self) -> None:
        """Takes the kernel if it is not this host's."""

    async def regain(self, vm: str) -> None:
        """Waits until a VM of the last daemon may be continued. If it never may, it is killed."""

    def vm_started(self, process: Process) -> None:
        """Called before the VM serves anyone."""

    def changed(self) -> None:
        """The kernel's record, state or client has."""

    def saved(self) -> None:
        """The kernel has a new snapshot."""
