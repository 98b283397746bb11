"""The page that frames a guest's port, and the two ways from that frame to the proxy."""

import contextlib
import functools
import logging
import re
import secrets
import socket
from pathlib import Path
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import JupyterHandler
from tornado import routing, template, web

from space_kernels.client.daemon import Client
from space_kernels.protocol import calls
from space_kernels.server.ports.crossing import SANDBOX
from space_kernels.server.ports.grants import KEY, Grants
from space_kernels.server.ports.proxy import Dial, Proxy

FRAME = r"/space-kernels/ports/([\w-]+)/([0-9]{1,5})/?"
_PAGE = template.Template(Path(__file__).with_name("frame.html").read_text(), whitespace="all")


class Frame(JupyterHandler):
    """It holds nothing of the guest's. Its script asks the REST API for the key."""

    auth_resource = "kernels"

    @web.authenticated
    @authorized
    def get(self, kernel_id: str, port: str) -> None:
        nonce = secrets.token_hex(16)
        own = f"'self' {self.request.protocol}://*.localhost:*"
        self.set_header(
            "Content-Security-Policy",
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
            f"connect-src {own}; frame-src {own}; frame-ancestors 'self'",
        )
        self.set_header("Cache-Control", "no-store")
        api = f"{self.base_url}space-kernels/api/kernels/{kernel_id}/"
        values = {"api": api, "port": int(port), "xsrf": self.xsrf_token, "sandbox": SANDBOX}
        self.finish(_PAGE.generate(nonce=nonce, **values))


class _Probe(web.RequestHandler):
    """Tells the frame that this browser finds the server under a name of the guest's own."""

    def get(self) -> None:
        self.set_header("Access-Control-Allow-Origin", "*")
        self.set_status(204)


def dialer(client: Client) -> Dial:
    return functools.partial(_dial, client)


async def _dial(client: Client, kernel: str, port: int) -> socket.socket:
    with contextlib.closing(await client.async_open(calls.Dial(kernel, port))) as response:
        await response.async_result()
        return response.take_over()


def install(
    app: web.Application, base_url: str, grants: Grants, dial: Dial, log: logging.Logger
) -> None:
    """Ahead of all other routes, so that none of Jupyter's is ever on a guest's origin."""
    parts = {"grants": grants, "dial": dial, "log": log}
    on_own_host: list[Any] = [(r"/\.space-kernels", _Probe), (".*", Proxy, parts)]
    under_prefix = rf"{re.escape(base_url)}space-kernels/pages/(?P<key>{KEY})/.*"
    app.add_handlers(rf"{KEY}\.localhost\.?", on_own_host)
    app.add_handlers(".*", [(under_prefix, Proxy, parts)])
    rules: list[routing.Rule] = app.default_router.rules  # each was put just before the last
    rules[:] = [*rules[-3:-1], *rules[:-3], rules[-1]]
