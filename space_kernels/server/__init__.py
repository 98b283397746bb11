"""The Jupyter Server extension. Only a server imports what is in this package."""

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    from space_kernels.server.fail_closed import fatal_if_compulsory

    with fatal_if_compulsory():
        from space_kernels.server.app import SpaceKernels

    return [{"module": "space_kernels.server.app", "app": SpaceKernels}]
