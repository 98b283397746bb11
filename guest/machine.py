"""What the agent needs from the computer under it."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from guest.loop import Loop


class Workspace(Protocol):
    def on_reply(self, parts: list[bytes]) -> None: ...

    def resend(self) -> None: ...


class Machine(Protocol):
    # Both have the same path for the agent and for the kernel.
    run_folder: Path
    launcher: Path

    def spawn(
        self, argv: list[str], env: dict[str, str], output: int, keep: int
    ) -> subprocess.Popen[bytes]:
        """Start the kernel as a group leader, with `output` as its stdout and stderr."""

    def end_strays(self) -> None:
        """End whatever the last kernel left running."""

    def watch_memory(self, loop: Loop, on_kill: Callable[[], None]) -> None:
        """Call `on_kill` when a process is killed for want of memory."""

    def open_workspace(self, loop: Loop, send: Callable[[list[bytes]], None]) -> Workspace:
        """Make the host's folder ready to be shown. `send` passes a call to the host."""

    def show_workspace(self, path: str) -> None: ...

    def hide_workspace(self, path: str) -> None: ...

    def join_network(self, address: str, netmask: str, gateway: str, certificate: str) -> None:
        """The gateway is the resolver too, and `certificate` is that of its authority."""

    def set_clock(self, now: float) -> None: ...

    def add_entropy(self, entropy: bytes) -> None: ...

    def flush_disk(self) -> None: ...
