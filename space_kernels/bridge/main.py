"""Stands for a kernel's process: `main.py PROFILE CONNECTION_FILE`. It runs no code of a cell's.

It drives the provisioner, as a Jupyter server would. So however it ends, its attachment closes,
and the daemon ends the VM.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from jupyter_client.session import Session
from traitlets.config import LoggingConfigurable

from space_kernels.base.text import printable
from space_kernels.bridge.connection_file import Connection, read_connection
from space_kernels.bridge.forwarding import Forwarder, listening
from space_kernels.client.daemon import log
from space_kernels.errors import BadInput, SpaceKernelsError
from space_kernels.protocol.calls import BRIDGED
from space_kernels.provisioner import SpaceProvisioner

_POLL_SECONDS = 3  # as Jupyter's. A poll also brings back a file server that was killed.


class _Manager(LoggingConfigurable):
    """What the provisioner needs of a kernel manager."""

    def __init__(self, key: str) -> None:
        super().__init__(log=log)
        self.session = Session(key=key.encode())


class Bridge:
    def __init__(self, profile: str, connection: Connection) -> None:
        self._connection = connection
        self._provisioner = SpaceProvisioner(
            parent=_Manager(connection.key), kernel_id=str(uuid.uuid4()), profile=profile
        )
        self._interrupts: set[asyncio.Task[None]] = set()

    async def run(self) -> int:
        """Gives the kernel's exit code, which is negative for a signal."""
        loop, forwarder = asyncio.get_running_loop(), Forwarder()
        with listening(self._connection) as listeners:
            _when_client_exits(lambda: life.cancel())
            life = asyncio.create_task(self._live(forwarder, listeners))
            loop.add_signal_handler(signal.SIGINT, self._on_interrupt)
            loop.add_signal_handler(signal.SIGTERM, life.cancel)
            await asyncio.wait([life])
            await self._provisioner.cleanup()
            await forwarder.finish()
        return -signal.SIGTERM if life.cancelled() else life.result()

    async def _live(self, forwarder: Forwarder, listeners: Mapping[str, socket.socket]) -> int:
        provisioner, options = self._provisioner, {"labels": {BRIDGED: "1"}}
        relay = dict(await provisioner.launch_kernel([], env=os.environ, space=options))
        for channel, listener in listeners.items():
            forwarder.forward(listener, f"{relay['ip']}-{relay[f'{channel}_port']}")
        exited = asyncio.create_task(provisioner.wait())
        try:
            while (code := await provisioner.poll()) is None:
                await asyncio.wait([exited], timeout=_POLL_SECONDS)
                if exited.done():
                    return exited.result() or 0
            return code
        finally:
            exited.cancel()

    def _on_interrupt(self) -> None:
        self._interrupts.add(task := asyncio.create_task(self._interrupt()))
        task.add_done_callback(self._interrupts.discard)

    async def _interrupt(self) -> None:
        try:
            await self._provisioner.send_signal(signal.SIGINT)
        except SpaceKernelsError as error:
            log.warning("The kernel was not interrupted. %s", printable(str(error)))


def _when_client_exits(action: Callable[[], object]) -> None:
    """Jupyter names itself, since a wrapper may stand between it and this process."""
    named = os.environ.get("JPY_PARENT_PID", "")
    if not (pid := int(named) if named.isdecimal() else os.getppid()):
        return  # it is outside this container
    try:
        client = os.pidfd_open(pid)
    except ProcessLookupError:
        raise SpaceKernelsError(
            f"The client, process {pid}, has gone.", "If it has not, unset JPY_PARENT_PID."
        ) from None
    loop = asyncio.get_running_loop()

    def on_exit() -> None:
        loop.remove_reader(client)
        action()

    loop.add_reader(client, on_exit)


def main(arguments: list[str]) -> int:
    """Further arguments are meant for ipykernel, and are ignored as the provisioner does."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        if len(arguments) < 2:
            raise BadInput("No connection file was given.", "Give its path as the first argument.")
        code = asyncio.run(Bridge(arguments[0], read_connection(Path(arguments[1]))).run())
    except SpaceKernelsError as error:
        log.error("Error: %s", printable(str(error)))
        return 1
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
