"""Kernel websockets that send each message at once."""

from typing import Any

from jupyter_server.services.kernels.connection.base import BaseKernelWebsocketConnection


class NoDelayConnection(BaseKernelWebsocketConnection):
    def connect(self) -> Any:
        # A cell's answer is several small messages, and Nagle's algorithm holds all but the first
        # until the browser's delayed acknowledgement, 40 ms later.
        if self.websocket_handler.ws_connection:
            self.websocket_handler.set_nodelay(True)
        return super().connect()
