"""Closes the server's ways of running a user's code on the host."""

import os
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager, NoSuchKernel
from jupyter_server.gateway.managers import GatewayMappingKernelManager
from jupyter_server.serverapp import ServerApp
from jupyter_server.services.kernels.kernelmanager import MappingKernelManager
from tornado import web

from space_kernels.config.kernelspecs import PROVISIONER, is_sandboxed
from space_kernels.errors import SpaceKernelsError
from space_kernels.server.mixins import extend

_USUAL = "space-python"


class SandboxedSpecs(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str, *arguments: Any, **options: Any) -> KernelSpec:
        spec = super().get_kernel_spec(kernel_name, *arguments, **options)
        if not is_sandboxed(spec.metadata):
            raise NoSuchKernel(kernel_name)
        return spec

    def get_all_specs(self) -> dict[str, Any]:
        found = super().get_all_specs().items()
        return {name: each for name, each in found if is_sandboxed(each["spec"]["metadata"])}


class SandboxedKernels(MappingKernelManager):
    def pre_start_kernel(self, kernel_name: str | None, kwargs: Any) -> Any:
        manager, kernel_name, kernel_id = super().pre_start_kernel(kernel_name, kwargs)
        try:
            spec = manager.kernel_spec  # which it keeps, so the file cannot be swapped afterwards
        except NoSuchKernel:
            spec = None
        if not (spec and is_sandboxed(spec.metadata)):
            cause = (
                f"This server runs kernels only in microVMs, and has none named {kernel_name!r}."
            )
            fix = f"Choose another, such as {self.default_kernel_name!r}."
            if kernel_name == self.default_kernel_name:
                fix = "Run `space-kernels setup`, or see the server's log."
            raise web.HTTPError(403, f"{cause} {fix}")
        return manager, kernel_name, kernel_id


def before_loading(server: ServerApp) -> None:
    """Other extensions read these when they load."""
    server.terminals_enabled = server.config.ServerApp.terminals_enabled = False
    # For extensions with kernel managers of their own: a plain kernelspec then gets a microVM.
    os.environ["JUPYTER_DEFAULT_PROVISIONER_NAME"] = PROVISIONER
    if lab := server.extension_manager.extension_points.get("lab"):
        lab.app.extension_manager = "readonly"  # the usual one runs pip on the host


def enforce(server: ServerApp) -> None:
    gateway = isinstance(server.kernel_manager, GatewayMappingKernelManager)
    conflicts = {
        "GatewayClient.url": gateway or server.gateway_config.gateway_enabled,
        "ServerApp.allow_external_kernels": server.kernel_manager.external_connection_dir,
        "ServerApp.terminals_enabled": server.web_app.settings.get("terminals_available"),
    }
    for setting, is_on in conflicts.items():
        if is_on:
            raise SpaceKernelsError(f"{setting} runs code outside it.", "Remove that setting.")
    extend(server.kernel_spec_manager, SandboxedSpecs)
    extend(server.kernel_manager, SandboxedKernels)


def choose_default(server: ServerApp, configured: str) -> None:
    assert server.kernel_spec_manager
    names = sorted(server.kernel_spec_manager.get_all_specs())
    choices = (configured, _USUAL, *names)
    expected = configured if configured.startswith("space-") else _USUAL  # none is installed yet
    server.kernel_manager.default_kernel_name = next((n for n in choices if n in names), expected)
