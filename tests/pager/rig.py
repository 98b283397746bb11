"""A real page server, with the daemon's side of it, in front of a stand-in for Firecracker."""

import asyncio
import contextlib
import hashlib
import os
import sys
from pathlib import Path

from space_kernels.daemon.vm.pager import Pager, PageServers
from space_kernels.pager import protocol
from space_kernels.snapshots.layout import PAGE
from space_kernels.vmm.base import FAULTS_SOCKET
from tests.support.events import wait_in_folder
from tests.support.pager import kill_server


class Guest:
    def __init__(self, store, snapshot, folder, memory):
        """`memory` is what it should see."""
        self.store, self.snapshot, self.folder = store, snapshot, folder
        self.memory, self.pages = bytearray(memory), len(memory) // PAGE
        self.warnings, self.servers, self.process = asyncio.Queue(), PageServers(), None
        self.pager = self.new_pager()

    def new_pager(self):
        return Pager(self.servers, lambda: self.store, self.snapshot, self.warnings.put_nowait)

    async def start(self, template):
        self.folder.mkdir()
        self.store.begin(self.snapshot)
        layout = self.store.open_on_demand(self.snapshot, "memory")
        places = os.fsencode(self.store.objects.path), os.fsencode(template)
        job = protocol.Job(protocol.FORMAT, self.store.sealer().key, *places, layout, [])
        command = [sys.executable, Path(__file__).with_name("stand_in.py"), FAULTS_SOCKET]
        async with self.pager.starting(self.folder, job):
            self.process = await asyncio.create_subprocess_exec(
                *command, str(len(self.memory)), cwd=self.folder, stdin=-1, stdout=-1
            )

    async def does(self, verb, page, count):
        """Whether it then sees what it should."""
        span = slice(page * PAGE, (page + count) * PAGE)
        if verb != "read":
            self.memory[span] = {"write": b"w", "remove": b"\0"}[verb] * count * PAGE
        self.process.stdin.write(f"{verb} {page} {count}\n".encode())
        seen = (await self.process.stdout.readline()).decode().strip()
        return seen == hashlib.sha256(self.memory[span]).hexdigest()

    async def sees_all(self):
        return await self.does("read", 0, self.pages)

    async def kill_server(self):
        assert kill_server(self.folder)

    async def is_loaded(self):
        def has_ended():
            return not (self.folder / protocol.SOCKET).exists()

        await asyncio.to_thread(wait_in_folder, self.folder, has_ended)
        return True

    async def lose_daemon(self):
        await self.pager.close()
        self.servers.close()


@contextlib.asynccontextmanager
async def resumed(store, snapshot, folder, memory, template="/absent"):
    guest = Guest(store, snapshot, folder, memory)
    try:
        await guest.start(template)
        yield guest
    finally:
        if guest.process:
            guest.process.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                guest.process.kill()
            await guest.process.wait()
        await guest.lose_daemon()
