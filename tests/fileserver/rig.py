"""The daemon's side of one user's file servers, between real ones and a guest's end of the link."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from space_kernels.config.settings import Config, Profile
from space_kernels.daemon.link.connection import Connection
from space_kernels.daemon.link.offsets import Offsets
from space_kernels.daemon.users.folders import FolderPlanner
from space_kernels.daemon.workspace.remote import RemoteWorkspaces
from space_kernels.link.endpoint import GuestEndpoint, HostEndpoint
from space_kernels.link.streams import Stream
from space_kernels.protocol.calls import Launch
from space_kernels.workspace import calls
from tests.support.cache import REPOSITORY

PROFILE = Profile("p", "P")
NAME = "/first"


class Guest:
    """Its calls reach the host's end of the link at once, with no socket between."""

    def __init__(self, folder):
        self.files, self.root, self.notices = None, None, []
        self._end, self._changed = GuestEndpoint(), asyncio.Event()
        host = HostEndpoint()
        self.marks = Offsets(folder, host)
        self.connection = Connection(host, self.marks, lambda: None, lambda error: None)
        self.connection.flush = self._changed.set
        self.connection.endpoint.greet()
        self._exchange()

    def _exchange(self):
        host = self.connection.endpoint
        while (down := host.data_to_send(), up := self._end.data_to_send()) != (b"", b""):
            self._end.receive(down)
            host.receive(up)

    def send(self, call):
        if self.root and len(call) == 3:  # as version 2 of the agent says it
            call = [call[0], self.root + call[1], call[2], b""]
        self._end.send(Stream.FILES, call)
        self._exchange()
        self.files.pump()

    async def reply(self):
        while True:
            self._exchange()
            self.files.pump()
            if (reply := self._end.next_message(Stream.FILES)) is not None:
                return reply
            self._changed.clear()
            await self._changed.wait()

    async def call(self, *arguments, **options):
        self.send(calls.pack(*arguments, **options))
        return await self.reply()


class Rig(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.workspaces = RemoteWorkspaces()
        self.callback(self.workspaces.close)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.folder.chmod(0o755)
        self.home = self.folder / "home"
        self.home.mkdir()
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(self.folder / "socket"))
        (self.folder / "socket").chmod(0o666)
        self._listener.listen()
        self._listener.setblocking(False)

    async def start_server(self, name=NAME, *, uid=None, linger=600, held=False):
        with socket.socket(socket.AF_UNIX) as own:
            own.bind("")
            own.listen()
            arguments = [self.folder / "socket", linger, *([uid, self.home] if uid else [])]
            command = [sys.executable, "-m", "tests.fileserver.stand_in", *map(str, arguments)]
            server = self.enter_context(subprocess.Popen(command, cwd=REPOSITORY, stdin=own))
            self.callback(server.kill)
            if held:
                server.holder = self.enter_context(socket.socket(socket.AF_UNIX))
                server.holder.connect(own.getsockname())
        await self.admit(name)
        return server

    async def admit(self, name=NAME):
        self.workspaces.add(name, (await asyncio.get_running_loop().sock_accept(self._listener))[0])

    def impostor(self, name=NAME):
        """The file server's end of its connection, for a test to play the file server."""
        ours, theirs = socket.socketpair()
        self.workspaces.add(name, ours)
        theirs.sendall(b".")
        return self.enter_context(theirs)

    async def plan(self, profile=PROFILE, cwd=None, name=NAME, private=()):
        launch = Launch(str(cwd or self.home), {}, [], [], name)
        planner = FolderPlanner(self.workspaces, private, shared=True)
        return await planner.workspace(Config(), profile, launch)

    async def guest(self, share, guest=None, agent=2):
        guest = guest or Guest(self.folder)
        self.callback(guest.marks.close)
        guest.root = os.fsencode(share.root) if agent == 2 else None
        tell = guest.notices.append
        guest.files = await self.workspaces.serve([share], agent, guest.connection, tell)
        self.callback(guest.files.close)
        return guest
