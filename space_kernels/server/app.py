"""Wires the extension into a Jupyter server."""

import functools
import os
from pathlib import Path
from typing import get_args

from jupyter_server.extension.application import ExtensionApp
from jupyter_server.gateway.managers import GatewayMappingKernelManager
from jupyter_server.serverapp import ServerApp
from traitlets import Bool

from space_kernels.client.daemon import Client, log
from space_kernels.protocol.calls import State
from space_kernels.server import commands, compulsory, metrics
from space_kernels.server.events import Events
from space_kernels.server.fail_closed import fatal_if_compulsory
from space_kernels.server.forks import Forks
from space_kernels.server.handlers import ROUTES
from space_kernels.server.kernels import Kernels
from space_kernels.server.labels import Place
from space_kernels.server.mixins import extend, subclass
from space_kernels.server.ports import routes as ports
from space_kernels.server.ports.grants import Grants
from space_kernels.server.renames import Contents
from space_kernels.server.server_lock import ServerLock
from space_kernels.server.session_sync import SessionSync
from space_kernels.server.sessions import Sessions
from space_kernels.server.specs import Offer, OfferedSpecs
from space_kernels.server.websocket import NoDelayConnection

_CONNECTION = "kernel_websocket_connection_class"


class SpaceKernels(ExtensionApp):
    name = "space_kernels"

    compulsory = Bool(
        False,
        config=True,
        help="Run kernels only in microVMs, and offer no terminals on the host. "
        "The server refuses to start if that cannot be enforced.",
    )

    _sessions: Sessions | None = None

    def _link_jupyter_server_extension(self, serverapp: ServerApp) -> None:
        with fatal_if_compulsory(self):
            super()._link_jupyter_server_extension(serverapp)
            if self.compulsory:
                compulsory.before_loading(serverapp)

    def initialize(self) -> None:  # type: ignore[override]
        with fatal_if_compulsory(self):
            super().initialize()

    def initialize_handlers(self) -> None:
        server = self.serverapp
        assert server and server.event_logger
        if self.compulsory:
            compulsory.enforce(server)
        if isinstance(server.kernel_manager, GatewayMappingKernelManager):
            return  # its kernels are another machine's
        settings = server.web_app.settings
        settings[_CONNECTION] = subclass(settings[_CONNECTION], NoDelayConnection)

        log.parent = server.log  # so that all that the package logs is in the server's log
        client = Client()
        events = Events(client, server.event_logger)
        kernels = extend(server.kernel_manager, Kernels)
        kernels.set_up_space(client, events)
        for state in get_args(State):
            metrics.KERNELS.labels(state).set_function(functools.partial(_count, kernels, state))

        root = os.path.realpath(kernels.root_dir)
        place = Place(root, os.environ.get("JUPYTERHUB_SERVER_NAME", ""))
        lock = ServerLock(Path(server.runtime_dir))
        sync = SessionSync(client, kernels, server.session_manager, events, place, lock)
        sessions = self._sessions = extend(server.session_manager, Sessions)
        sessions.sync = sync
        extend(server.contents_manager, Contents).set_up_space(client, kernels, sessions)
        sessions.offer = self._prepare_kernelspecs(server, client)

        forks = Forks(client, kernels, sync, server.contents_manager)
        grants = Grants()
        ports.install(server.web_app, server.base_url, grants, ports.dialer(client), server.log)
        self.handlers.append((ports.FRAME, ports.Frame))
        parts: dict[str, object] = {"client": client, "kernels": kernels}
        self.handlers.append((commands.TERMINAL, commands.Terminal, parts))
        parts = parts | {"forks": forks, "grants": grants}
        self.handlers += [(f"/space-kernels/api/{p}", route, parts) for p, route in ROUTES.items()]

    def _prepare_kernelspecs(self, server: ServerApp, client: Client) -> Offer | None:
        configured = server.kernel_manager.default_kernel_name

        def choose_default() -> None:
            if self.compulsory:
                compulsory.choose_default(server, configured)

        choose_default()
        if not client.shared:
            return None
        specs = extend(server.kernel_spec_manager, OfferedSpecs)
        specs.offer = Offer(client, on_installed=choose_default)
        return specs.offer

    async def _start_jupyter_server_extension(self, serverapp: ServerApp) -> None:
        if sessions := self._sessions:
            await sessions.catch_up()

    async def stop_extension(self) -> None:
        """Jupyter calls this before it shuts down the kernels that it still has."""
        if self._sessions:
            await self._sessions.sync.close()


def _count(kernels: Kernels, state: str) -> int:
    return len(kernels.in_state(state))
