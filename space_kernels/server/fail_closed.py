"""Jupyter carries on without an extension that fails. With a compulsory sandbox it must not."""

import contextlib
from collections.abc import Iterator

from jupyter_server.serverapp import ServerApp
from traitlets.config import Application


@contextlib.contextmanager
def fatal_if_compulsory(*apps: Application) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        configs = [app.config for app in apps]
        configs += [ServerApp.instance().config] if ServerApp.initialized() else []
        # The raw values, since the failure may be that one of them is no boolean.
        values = {str(each.SpaceKernels.get("compulsory", False)).lower() for each in configs}
        if values <= {"false", "0"}:
            raise
        raise SystemExit(f"The sandbox is compulsory, and cannot be enforced. {error}") from error
